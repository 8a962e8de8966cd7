import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer

# Llama's kind: a space belongs to the next token, other characters fall back to bytes. It asks to truncate at 4.
FILE = Path(__file__).parents[2] / "fixtures/tokenizer.json"
TOKENIZERS = [ByteTokenizer(), HuggingFaceTokenizer.load(FILE, "</s>")]


def streamed(tokenizer, ids, after=()):
    stream = tokenizer.stream(after)
    return [stream.step(token) for token in ids] + [stream.flush()]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@given(text=st.text("abc \né€😀"))
def test_text_survives_decoding_whole_and_streamed(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert "".join(streamed(tokenizer, ids)) == text


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("before", ["ab", "a€", "😀", "a ", "a\n"])
@pytest.mark.parametrize("rest", [" a b", "é a"])
def test_a_stream_continues_the_text_before_it(tokenizer, before, rest):
    after, ids = tokenizer.encode(before), tokenizer.encode(before + rest)
    assert ids[: len(after)] == after
    assert "".join(streamed(tokenizer, ids[len(after) :], after)) == rest


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_character_is_held_until_it_is_whole(tokenizer):
    ids = tokenizer.encode("a€")
    assert streamed(tokenizer, ids) == ["a", "", "", "€", ""]
    *pieces, rest = streamed(tokenizer, ids[:-1])
    assert pieces == ["a", "", ""] and set(rest) == {"\ufffd"}


@given(ids=st.lists(st.integers(0, 300)))
def test_any_ids_stream_as_they_decode(ids):
    assert "".join(streamed(ByteTokenizer(), ids)) == ByteTokenizer().decode(ids)


def test_special_and_unknown_ids_have_no_text():
    tokenizer = TOKENIZERS[1]
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.encode("ab a")) == (265, 1, [8, 6])
    assert "".join(streamed(tokenizer, [8, 1, 9999, 6])) == tokenizer.decode([8, 1, 9999, 6]) == "ab a"


@pytest.mark.parametrize("named", ["</s>", {"content": "</s>"}])
def test_the_end_token_comes_from_the_configuration_beside_the_file(tmp_path, named):
    shutil.copy(FILE, tmp_path)
    assert HuggingFaceTokenizer.load(tmp_path).eos_id is None
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    assert HuggingFaceTokenizer.load(tmp_path).eos_id == 1


def test_bad_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="tokenizer.json: No such file"):
        HuggingFaceTokenizer.load(tmp_path)
    with pytest.raises(ValueError, match="'<end>' is not in the vocabulary"):
        HuggingFaceTokenizer.load(FILE, "<end>")
    for text in ("{}", "[]", "words"):
        (tmp_path / "tokenizer.json").write_text(text)
        with pytest.raises(ValueError, match="not a Hugging Face tokenizer.json"):
            HuggingFaceTokenizer.load(tmp_path)
