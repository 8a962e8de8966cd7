"""What the official client gets is what the LLM gives."""

import json
import math

import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.server.choices import _number

IDS = {"return_token_ids": True}


def test_a_completion_is_that_of_the_llm(served, reference):
    shared = {"max_tokens": 6, "n": 2, "seed": 3, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "tempered_logprobs": True, "ignore_eos": True}
    wanted = reference.generate(["ab", "c é"], SamplingParams(**shared, **extra))
    for prompts in (["ab", "c é"], [one.prompt_token_ids for one in wanted[::2]]):
        got = served.complete(prompts, **shared, logprobs=0, extra_body=extra | IDS)
        assert [
            (one.index, one.text, one.token_ids, one.logprobs.token_logprobs, one.finish_reason, one.seed)
            for one in got.choices
        ] == [(index, one.text, one.token_ids, one.logprobs, "length", 3) for index, one in enumerate(wanted)]
        prompt_tokens = sum(len(one.prompt_token_ids) for one in wanted[::2])
        assert (got.usage.prompt_tokens, got.usage.total_tokens) == (prompt_tokens, prompt_tokens + 24)
        assert (got.object, got.model) == ("text_completion", "tiny")


def test_the_reported_seed_repeats_an_unseeded_request(served):
    first, second = served.complete(["ab", "ab"], max_tokens=6).choices
    assert first.seed != second.seed
    assert served.complete(max_tokens=6, seed=second.seed).choices[0].text == second.text


def test_a_stream_adds_up_to_the_whole_answer(served):
    options = {"prompt": ["ab é", "c"], "max_tokens": 8, "n": 2, "seed": 1, "logprobs": 2, "echo": True}
    whole = served.complete(**options)
    *chunks, last = served.complete(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for column, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, column)] == values


def test_echo_scores_the_prompt(served, reference):
    prompt = "ab</s>c é"
    [wanted] = reference.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=True, top_logprobs=2))
    got = served.complete(prompt, max_tokens=0, echo=True, logprobs=2)
    [choice] = got.choices
    assert (choice.text, choice.finish_reason, got.usage.completion_tokens) == (prompt, "length", 0)
    assert choice.logprobs.tokens == [" ab", "</s>", " ", "c", " ", r"bytes:\xc3", r"bytes:\xa9"]
    assert choice.logprobs.text_offset == [0, 2, 6, 6, 7, 8, 8]
    assert choice.logprobs.token_logprobs == [None, *wanted.prompt_logprobs]
    assert choice.logprobs.top_logprobs[0] is None
    rows = zip(choice.logprobs.top_logprobs[1:], wanted.prompt_top_logprobs, wanted.prompt_logprobs, strict=True)
    for named, top, own in rows:
        assert set(named.values()) == {*top.values(), own}

    [choice] = served.complete([8, 2, 5], max_tokens=2, echo=True, logprobs=0, seed=0).choices
    assert choice.text.startswith("ab c") and choice.logprobs.text_offset[:4] == [0, 2, 3, 4]


def test_chat_is_that_of_the_llm(served, reference):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b c"}]
    wanted = reference.chat(messages, SamplingParams(max_tokens=6, seed=2, n=2, top_logprobs=3), hint="ab")
    parts = [{"type": "text", "text": "b "}, {"type": "text", "text": "c"}]
    options = {
        "messages": [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}],
        "extra_body": IDS | {"chat_template_kwargs": {"hint": "ab"}},
    } | {"max_completion_tokens": 6, "seed": 2, "n": 2, "logprobs": True, "top_logprobs": 3}
    with served.client.chat.completions.stream(model="tiny", **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = served.chat(**options)
    assert whole.object == "chat.completion"
    assert [choice.prompt_token_ids for choice in whole.choices] == [one.prompt_token_ids for one in wanted]
    for got in (whole, streamed):
        for choice, one in zip(got.choices, wanted, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", one.text)
            assert choice.finish_reason == one.finish_reason
            assert [entry.logprob for entry in choice.logprobs.content] == one.logprobs
            tops = [[other.logprob for other in entry.top_logprobs] for entry in choice.logprobs.content]
            assert tops == [list(top.values()) for top in one.top_logprobs]


def test_an_answer_can_be_sent_back_and_hits_the_cache(served):
    question = {"role": "user", "content": "c" * 80}
    answer = served.chat(messages=[question], max_tokens=2, seed=0).choices[0].message.model_dump()
    again = served.chat(messages=[question, answer], max_tokens=1, n=2)
    assert again.usage.prompt_tokens_details.cached_tokens == 64


def test_chat_runs_to_the_end_of_the_context_by_default(served):
    got = served.chat("c" * 112, extra_body={"ignore_eos": True})
    assert (got.usage.total_tokens, got.choices[0].finish_reason) == (128, "length")


def test_a_stream_shows_no_part_of_a_stop_string_or_a_character(served, reference):
    options = {"max_tokens": 24, "seed": 4}
    [free] = reference.generate(["ab"], SamplingParams(**options, ignore_eos=True))
    stop = free.text[-5:-2]
    for stops, text, reason in [(stop, free.text.partition(stop)[0], "stop"), ([stop + "never"], free.text, "length")]:
        chunks = list(served.complete(**options, stop=stops, stream=True, extra_body={"ignore_eos": True}))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert chunks[-1].choices[0].finish_reason == reason
    ended = served.complete(**options, extra_body={"stop_token_ids": [free.token_ids[0]]})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_events_are_ascii_and_end_with_done(served):
    response = served.send("/v1/completions", {"prompt": "é\u2028", "echo": True, "max_tokens": 1, "stream": True})
    event, done, rest = response.text.split("\n\n")
    assert response.headers["Content-Type"].startswith("text/event-stream") and response.text.isascii()
    assert json.loads(event.removeprefix("data: "))["choices"][0]["text"].startswith("é\u2028")
    assert (done, rest) == ("data: [DONE]", "")


def test_logprobs_that_json_cannot_hold():
    assert [_number(value) for value in (-math.inf, math.nan, -1.5)] == [-9999.0, None, -1.5]


def test_models_and_health(served):
    [card] = served.client.models.list()
    assert (card.id, card.max_model_len) == ("tiny", 128)
    assert served.client.models.retrieve("tiny") == card
    assert served.send("/health").status == 200


def test_a_model_without_a_tokenizer_takes_token_ids(serving, reference):
    [wanted] = reference.generate([[5, 6]], SamplingParams(max_tokens=2, seed=0, ignore_eos=True))
    with serving({"tokenizer": None}) as served:
        [choice] = served.complete([5, 6], max_tokens=2, seed=0, logprobs=1, echo=True, extra_body=IDS).choices
        assert (choice.text, choice.token_ids, choice.logprobs.tokens[0]) == ("", wanted.token_ids, "token_id:5")
        for call in (served.complete, served.chat):
            with pytest.raises(Exception, match="400.*no tokenizer"):
                call()
