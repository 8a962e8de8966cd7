"""Stopping, seeds, logprobs, refusals and recovery."""

import dataclasses
import itertools
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from megatron_gdp import SamplingParams
from megatron_gdp.inference import Drafter, Drafts, DynamicInferenceContext, NgramDrafter
from megatron_gdp.inference.context import Admission
from megatron_gdp.inference.request import Output
from megatron_gdp.inference.runner import GraphRunner
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer

EOS = 2


class TokenizerWithEos(ByteTokenizer):
    eos_ids = frozenset({EOS})


@pytest.fixture
def reciting(make_llm, bigram_model, scripted):
    """An LLM that follows token 1 with `tokens`, and whose drafts are always right."""

    def make(tokens):
        drafter = scripted()
        for length in range(1, len(tokens) - 2):
            drafter.table[:, length] = torch.tensor(tokens[length - 1 : length + 2])
        model = bigram_model({token: {successor: 0.0} for token, successor in itertools.pairwise([1, *tokens])})
        return make_llm(model, drafter=drafter, tokenizer=TokenizerWithEos())

    return make


def test_an_accepted_run_ends_at_the_stop_token_or_the_limit(reciting):
    llm = reciting([6, 7, EOS, 8, 9, 10])
    for settings, tokens, reason in [
        ({"max_tokens": 9}, [6, 7, EOS], "stop"),
        ({"max_tokens": 4}, [6, 7, EOS], "stop"),
        ({"max_tokens": 3}, [6, 7, EOS], "stop"),
        ({"max_tokens": 2}, [6, 7], "length"),
        ({"max_tokens": 4, "ignore_eos": True}, [6, 7, EOS, 8], "length"),
        ({"ignore_eos": True, "stop_token_ids": [8]}, [6, 7, EOS, 8], "stop"),
    ]:
        first, last = llm.stream([[1]], SamplingParams(seed=0, **settings))
        assert (first.token_ids + last.token_ids, first.finish_reason, last.finish_reason) == (tokens, None, reason)
        assert len(last.logprobs) == len(tokens) - 1
        assert first.text + last.text == bytes(tokens[:-1] if reason == "stop" else tokens).decode()


def test_a_stop_string_across_two_steps_is_never_shown(reciting):
    llm = reciting(list(b"abcdefghijklm"))
    deltas = list(llm.stream([[1]], SamplingParams(seed=0, stop=["defg", "aX"])))
    assert [bytes(delta.token_ids) for delta in deltas] == [b"a", b"bcde", b"fg"]
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [("", None), ("abc", None), ("", "stop")]
    [cut] = llm.generate([[1]], SamplingParams(seed=0, stop="defg", max_tokens=6))
    assert (cut.text, cut.finish_reason) == ("abcdef", "length")


def test_the_text_keeps_the_space_after_its_prompt(make_llm, bigram_model):
    tokenizer = HuggingFaceTokenizer.load(Path(__file__).parents[2] / "fixtures/tokenizer.json")
    first, second = tokenizer.encode("ab a")
    llm = make_llm(bigram_model({first: {second: 0.0}}), tokenizer=tokenizer)
    assert llm.generate("ab", SamplingParams(max_tokens=1))[0].text == " a"


def test_logprobs_are_the_models_own_unless_tempered(make_llm, bigram_model):
    llm = make_llm(bigram_model({1: {0: math.log(0.5), 1: math.log(0.3), 2: math.log(0.2)}}))
    for tempered, wanted in ((False, -0.693), (True, -0.419)):
        params = SamplingParams(max_tokens=1, temperature=0.5, top_k=1, tempered_logprobs=tempered)
        [done] = llm.generate([[1]], params)
        assert done.token_ids == [0]
        assert done.logprobs == pytest.approx([wanted], abs=0.005)  # the weights are rounded to bf16
        assert llm.score([[1, 0]], temperature=0.5 if tempered else 1)[0].tolist() == done.logprobs


def test_an_unseeded_request_reports_the_seed_that_repeats_it(make_llm, same):
    llm = make_llm()
    done = llm.generate(["same", "same"], SamplingParams(max_tokens=8))
    assert done[0].token_ids != done[1].token_ids
    same(llm.generate(["same", "same"], [SamplingParams(max_tokens=8, seed=one.seed) for one in done]), done)


def test_max_context_ends_a_request(make_llm, solo, same):
    done = make_llm(max_context=8, drafter="ngram").generate(["aaaaaaa", "aaa"], SamplingParams(seed=1))
    same(done, [solo(b"a" * (8 - count), SamplingParams(seed=1, max_tokens=count)) for count in (1, 5)])


def test_max_context_follows_the_length_that_the_weights_were_made_for(make_llm, own_model):
    assert make_llm(own_model, max_context=None).context.max_context == 8192
    own_model.model_config = dataclasses.replace(own_model.model_config, max_position_embeddings=100)
    assert make_llm(own_model, max_context=None).context.max_context == 100
    with pytest.warns(UserWarning, match="max_context is 101.*max_position_embeddings=100"):
        make_llm(own_model, max_context=101)


def test_prompts_may_be_strings_lists_arrays_or_tensors(make_llm, same):
    llm, params = make_llm(), SamplingParams(max_tokens=2, seed=np.int64(3), top_k=2**40)
    [wanted] = llm.generate("hi", params)
    same(llm.generate([[104, 105], np.array([104, 105]), torch.tensor([104, 105])], params), [wanted] * 3)
    assert llm.generate([]) == llm.score([]) == []


def test_score_is_differentiable_and_packs_do_not_matter(make_llm, own_model):
    sequences = ["a", "some text", "a longer text than fits in a step"]
    scores = make_llm(own_model, max_tokens_per_step=12).score(sequences)
    assert [(score.dtype, len(score)) for score in scores] == [(torch.float32, len(text) - 1) for text in sequences]
    assert all(map(torch.equal, scores, make_llm(own_model).score(sequences)))
    torch.cat(scores).sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in own_model.parameters())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [0, 1.5, True, None]),
        ("temperature", [-1, math.nan, math.inf, "1"]),
        ("top_k", [-1, 2.0]),
        ("top_p", [0, 1.01, math.nan]),
        ("seed", [-1, 2**63, "7"]),
        ("stop", ["", [3], 7]),
        ("stop_token_ids", [3, [-1], "ab"]),
        ("ignore_eos", ["no"]),
    ],
)
def test_a_bad_sampling_value_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name}.* is .*; expected"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("bad", "params", "message"),
    [
        ([1, 256], None, r"token id prompts\[1\]\[1\] is 256; expected an integer from 0 to 255"),
        ([-1], None, r"prompts\[1\]\[0\] is -1"),
        ([1.0], None, r"prompts\[1\]\[0\] is 1.0"),
        (5, None, r"prompts\[1\] is 5"),
        ("", None, r"prompts\[1\] is empty"),
        ("\ud800", None, r"prompts\[1\].*Unicode"),
        ("x" * 256, None, r"prompts\[1\] has 256 tokens.*max_context=256"),
        ("x", [SamplingParams()], "params has 1 items"),
        ("x", {"seed": 1}, "params is"),
        ("x", SamplingParams(stop_token_ids=[256]), r"stop_token_ids\[0\] is 256"),
    ],
)
def test_a_bad_request_refuses_the_whole_call(make_llm, bad, params, message):
    llm = make_llm()
    for call in (llm.generate, llm.stream):
        with pytest.raises(ValueError, match=message):
            call(["fine", bad], params)
    llm.generate([])
    assert llm.stats.steps == 0 and not llm.context.history.any()


def test_score_names_what_is_wrong(make_llm):
    llm = make_llm()
    for sequences, temperature, message in [
        ([[1, 999]], 1, r"sequences\[0\]\[1\] is 999"),
        ([[]], 1, r"sequences\[0\] is empty"),
        (["ab"], -1, "temperature is -1"),
        (["ab"], [1, 1], "temperature has 2 items"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.score(sequences, temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("drafter", "mtp"),
        ("drafter", "medusa"),
        ("adaptive_drafts", 1),
        ("drafter", NgramDrafter),
        ("draft_topk", 2),
        ("num_speculative_tokens", 8),
        ("max_requests", 0),
        ("max_tokens_per_step", 3),
        ("max_context", 1),
        ("cuda_graphs", "no"),
        ("prefix_caching", None),
        ("memory_fraction", 30),
        ("kv_cache_tokens", 0),
        ("state_snapshots", -1),
        ("tokenizer", "gpt2"),
        ("tokenizer", ByteTokenizer),
        ("model", torch.nn.Identity()),
    ],
)
def test_a_bad_option_is_named(make_llm, name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*; expected"):
        make_llm(**({"drafter": "ngram"} | {name: value}))


@pytest.mark.parametrize(
    ("slot", "prompt", "limit", "position", "message"),
    [
        (-1, [1], 2, 0, "slot is -1"),
        (0, [1, 256], 3, 0, "token id is 256"),
        (0, [], 1, 0, "length is 0"),
        (0, [1], 9, 0, "limit is 9"),
        (0, [1], 2, 1, "position is 1"),
    ],
)
def test_the_context_names_a_bad_admission(model, slot, prompt, limit, position, message):
    context = DynamicInferenceContext(model, max_requests=1, max_context=8)
    with pytest.raises(ValueError, match=message):
        context.admit([Admission(slot, np.array(prompt), SamplingParams(), len(prompt), limit, position, 0, 0)])
    assert not context.history.any() and not context.fields.any()


def test_an_llm_made_in_inference_mode_works_outside_it(make_llm, solo, same):
    params = SamplingParams(max_tokens=3, seed=0)
    with torch.inference_mode():
        llm = make_llm()
        inside = llm.generate("a", params)
    same(inside + llm.generate("a", params), [solo(b"a", params)] * 2)


def test_a_drafter_with_the_wrong_shape_is_named(make_llm):
    class Short(Drafter):
        def propose(self, history, slots, count):
            return Drafts(slots[:, None])

    with pytest.raises(ValueError, match=r"Short.propose\(\).tokens has shape"):
        make_llm(drafter=Short()).generate("a")


@pytest.mark.parametrize(
    ("owner", "method"), [(DynamicInferenceContext, "admit"), (GraphRunner, "launch"), (Output, "receive")]
)
def test_an_interrupt_leaves_the_engine_usable(make_llm, solo, same, owner, method):
    llm, params = make_llm(max_requests=2, drafter="ngram"), SamplingParams(max_tokens=4, seed=0)
    prompts, original, calls = [b"one", b"three", b"2"], getattr(owner, method), itertools.count(1)
    bystander = llm.stream("other", SamplingParams(max_tokens=100))
    next(bystander)

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == 2:
            raise KeyboardInterrupt
        return result

    with patch.object(owner, method, interrupted), pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, params)
    with pytest.raises(RuntimeError, match="dropped"):
        list(bystander)
    same(llm.generate(prompts, params), [solo(prompt, params) for prompt in prompts])
