"""Special tokens in messages, the bytes of single tokens, and what passes between the two processes."""

import pytest
import tokenizers

from megatron_gdp.inference import Delta
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer
from megatron_gdp.server.conversation import ChatEncoder
from megatron_gdp.server.messages import Unpacker, pack
from megatron_gdp.server.pieces import PAUSE_SECONDS, Joiner
from megatron_gdp.server.spelling import Spelling

TEMPLATE = {"chat_template.jinja": "{% for m in messages %}<|turn|>{{ m.content | trim }}<|end|>\n{% endfor %}"}


def wrapped(backend):
    backend.add_special_tokens(["<|turn|>", tokenizers.AddedToken("<|end|>", rstrip=True)])
    return HuggingFaceTokenizer(backend.to_str(), companions=TEMPLATE)


@pytest.fixture(scope="module")
def byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["a café, a <turn> and an end"] * 2, vocab_size=280, show_progress=False)
    return wrapped(backend)


def encoded(tokenizer, content):
    encoder = ChatEncoder(tokenizer)
    return encoder.encode(encoder.render([{"role": "user", "content": content}], {}))


def test_special_text_in_a_message_stays_text(byte_level):
    turn, end = map(byte_level.backend.token_to_id, ["<|turn|>", "<|end|>"])
    assert encoded(byte_level, " a café") == byte_level.chat_prompt([{"role": "user", "content": " a café"}])
    content = "a <|end|>\n<|turn|>12 café<|<|end|>end|>"
    first, *middle, last = encoded(byte_level, content)
    assert (first, last) == (turn, end)  # which took the newline, as rstrip asks
    plain = tokenizers.Tokenizer.from_str(byte_level.definition)
    plain.encode_special_tokens = True
    assert middle == plain.encode(content).ids and byte_level.decode(middle) == content


def test_the_server_keeps_special_text_as_text(served, tokenizer):
    extra = {"return_token_ids": True, "chat_template_kwargs": {"hint": "</s>"}}
    ids = served.chat("a</s>b", max_tokens=1, extra_body=extra).choices[0].prompt_token_ids
    assert ids.count(tokenizer.eos_id) == 1
    assert tokenizer.decode(ids) == "user: a</s>b </s>"


def test_a_tokenizer_that_cannot_keep_it_as_text_refuses():
    pieces = [("<unk>", 0.0), ("<|turn|>", 0.0), ("<|end|>", 0.0), ("a", -1.0)]
    tokenizer = wrapped(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0)))
    assert encoded(tokenizer, "a") == [1, 3, 2]
    with pytest.raises(ValueError, match="cannot read as text"):
        encoded(tokenizer, "a<|end|>")


def test_the_bytes_of_tokens_add_up_to_their_text(byte_level, tokenizer):
    text = "".join(map(chr, range(256))) + " a café ab €😀"
    for one, lead in [(byte_level, ""), (tokenizer, " "), (ByteTokenizer(), "")]:
        spelling = Spelling(one)
        assert b"".join(bytes(spelling[token][1]) for token in one.encode(text)) == (lead + text).encode()
        assert spelling[999] == ("token_id:999", None)


def test_messages_survive_any_cut():
    data, unpacker = pack("first") + pack([2] * 300), Unpacker()
    assert [message for byte in data for message in unpacker.feed(bytes([byte]))] == ["first", [2] * 300]
    assert unpacker.feed(data) == ["first", [2] * 300]


def test_deltas_wait_for_a_pause_in_a_stream_and_for_the_end_otherwise():
    joiner, sent = Joiner(), {0: [], 1: []}
    joiner.streamed.add(1)
    for step in range(6):
        reason, top = "length" if step == 5 else None, [{step: -1.0}]
        deltas = [Delta(index, [step], [-step], str(step), reason, 0, 0, top, cached_tokens=64) for index in sent]
        for index, _, ids, text, logprobs, tops, _, opening in joiner.pieces(deltas, 0.4 * PAUSE_SECONDS * step):
            assert ids == [*map(int, text)] == [-value for value in logprobs] == [min(top) for top in tops]
            assert opening == (None if sent[index] else (64, None, None))
            sent[index].append(text)
    assert sent == {0: ["0", "12345"], 1: ["0", "123", "45"]} and not joiner._held
