import dataclasses
import math
from collections import Counter

import pytest
import torch

from megatron_gdp import SamplingParams
from megatron_gdp.inference import scoring, step
from megatron_gdp.inference.request import Output
from megatron_gdp.inference.results import Picks
from megatron_gdp.models import ByteTokenizer

PROMPT = list(b"abracadabra, abracadabra")
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": -1.5, "frequency_penalty": 0.7}
MIXED = [
    SamplingParams(max_tokens=12, seed=0, temperature=0.5, top_k=4, top_logprobs=3, **PENALTIES),
    SamplingParams(max_tokens=12, seed=1, temperature=0.9, top_p=0.9),
    SamplingParams(max_tokens=12, seed=2, temperature=0, presence_penalty=-2, frequency_penalty=0.6),
    SamplingParams(max_tokens=12, seed=3, min_p=0.3, top_logprobs=20, prompt_logprobs=True),
]


def bits(values):
    return torch.as_tensor(values, dtype=torch.float32).view(torch.int32).tolist()


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.output_weight.device))[0].double().cpu()


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"repetition_penalty": 2}, [2, 3, 1, 1, 1, 1]),  # the prompt's token counts
        ({"presence_penalty": 1.25}, [1, 2, 3, 1, 1, 1]),
        ({"frequency_penalty": 0.375}, [1, 1, 2, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_each_penalty_counts_what_it_should(make_llm, bigram_model, options, wanted, drafter):
    model = bigram_model({token: {1: 4.0, 2: 3.5, 3: 3.0} for token in (1, 2, 3)})
    [done] = make_llm(model, drafter=drafter).generate([[1, 1]], SamplingParams(max_tokens=6, temperature=0, **options))
    assert done.token_ids == wanted
    own = torch.tensor([4.0, 3.5, 3.0]).log_softmax(0)
    assert done.logprobs == pytest.approx([own[token - 1].item() for token in wanted], abs=0.02)


def test_greedy_decoding_follows_the_penalties_in_float64(model, solo):
    prompt = [*range(0, 256, 4), *PROMPT]  # enough tokens that the penalties matter with any random weights
    done = solo(prompt, SamplingParams(max_tokens=24, temperature=0, seed=0, **PENALTIES))
    rows = logits_of(model, prompt + done.token_ids)[len(prompt) - 1 : -1]
    assert done.token_ids != rows.argmax(1).tolist()
    for length, (row, token) in enumerate(zip(rows, done.token_ids, strict=True)):
        for seen in {*prompt, *done.token_ids[:length]}:
            row[seen] *= 1 / 1.5 if row[seen] > 0 else 1.5
        for seen, count in Counter(done.token_ids[:length]).items():
            row[seen] -= 0.7 * count - 1.5
        assert row[token] > row.max() - 1e-6


@pytest.mark.parametrize("drafts", [None, (3, 0), (1, 2)])
def test_no_draft_cut_or_neighbour_changes_a_bit(make_llm, solo, scripted, same, drafts):
    wanted, drafter = [solo(PROMPT, params) for params in MIXED], drafts and scripted()
    for done in wanted if drafts else []:
        for generated in range(1, 12):
            drafter.script(done, generated, *drafts)
    llm = make_llm(drafter=drafter, max_tokens_per_step=19)
    same(llm.generate([PROMPT] * len(MIXED), MIXED), wanted)
    assert (llm.stats.accepted_tokens > 12) == bool(drafts)


def test_penalties_survive_preemption_and_cache_hits(make_llm, solo, same, prompt):
    tokens, each = prompt(120), [dataclasses.replace(params, max_tokens=20) for params in MIXED]
    llm = make_llm(drafter="ngram", kv_cache_tokens=320)
    same(llm.generate([tokens] * len(each), each), [solo(tokens, params) for params in each])
    assert llm.stats.preemptions and llm.stats.cache_hits


def test_min_p_drops_unlikely_tokens_but_not_from_the_logprobs(make_llm, bigram_model):
    model = bigram_model({token: {1: math.log(5), 2: math.log(3), 3: math.log(2)} for token in (1, 2, 3)})
    [done] = make_llm(model).generate([[1]], SamplingParams(max_tokens=40, min_p=0.5, seed=0))
    assert dict(zip(done.token_ids, done.logprobs, strict=True)) == pytest.approx({1: -0.693, 2: -1.204}, abs=0.01)


def test_samples_differ_and_the_first_is_the_lone_one(make_llm, solo, same):
    samples = make_llm().generate([PROMPT], dataclasses.replace(MIXED[3], n=3))
    assert [done.sample_index for done in samples] == [0, 1, 2]
    assert len({tuple(done.token_ids) for done in samples}) == 3
    assert all(done.prompt_logprobs == samples[0].prompt_logprobs for done in samples)
    same(samples[:1], [solo(PROMPT, MIXED[3])])


@pytest.mark.parametrize("tempered", [False, True])
def test_reported_logprobs_are_those_of_score(make_llm, model, monkeypatch, tempered):
    monkeypatch.setattr(scoring, "MAX_LOGITS", 3 * 256)
    llm, temperature = make_llm(max_tokens_per_step=10, drafter="ngram"), 0.5 if tempered else 1
    params = dataclasses.replace(MIXED[0], top_logprobs=20, prompt_logprobs=True, tempered_logprobs=tempered)
    [done] = llm.generate([PROMPT], params)
    tokens, logprobs = PROMPT + done.token_ids, done.prompt_logprobs + done.logprobs
    assert bits(logprobs) == bits(llm.score([tokens], temperature)[0].detach())

    tops = done.prompt_top_logprobs + done.top_logprobs
    for row, top in zip((logits_of(model, tokens)[:-1] / temperature).log_softmax(1).tolist(), tops, strict=True):
        assert list(top) == sorted(range(256), key=lambda token: (-row[token], token))[:20]
        assert top == pytest.approx({token: row[token] for token in top}, abs=1e-5)
    listed = [(top[token], value) for top, token, value in zip(tops, tokens[1:], logprobs, strict=True) if token in top]
    assert len(listed) > 4 and all(bits(first) == bits(second) for first, second in listed)


def test_a_stream_reports_the_prompt_once_and_each_token_once(make_llm, solo):
    first, *rest = deltas = list(make_llm(drafter="ngram").stream([PROMPT], MIXED[3]))
    done = solo(PROMPT, MIXED[3])
    assert (first.prompt_logprobs, first.prompt_top_logprobs) == (done.prompt_logprobs, done.prompt_top_logprobs)
    assert all(delta.prompt_logprobs is delta.prompt_top_logprobs is None for delta in rest)
    assert [top for delta in deltas for top in delta.top_logprobs] == done.top_logprobs


def test_a_prompt_of_one_token_has_no_logprobs_to_report(solo):
    done = solo([7], MIXED[3])
    assert done.prompt_logprobs == done.prompt_top_logprobs == []


def test_a_step_does_no_work_that_nobody_asked_for(make_llm, monkeypatch):
    llm = make_llm()
    monkeypatch.delattr(step, "penalize_step")
    llm.generate([PROMPT], dataclasses.replace(MIXED[3], max_tokens=2))
    monkeypatch.delattr(step, "rank_logits")
    [done] = llm.generate([PROMPT], SamplingParams(max_tokens=2, min_p=0.1))
    assert done.top_logprobs is done.prompt_logprobs is done.prompt_top_logprobs is None


@pytest.mark.parametrize(("ignore_eos", "wanted"), [(False, ("stop", "a")), (True, ("length", "acb"))])
def test_any_end_of_turn_token_stops_an_output(ignore_eos, wanted):
    class Chatty(ByteTokenizer):
        eos_ids = frozenset(b"bc")

    output = Output(0, [0], SamplingParams(ignore_eos=ignore_eos), Chatty(), seed=0, max_tokens=3)
    delta = output.receive(Picks(list(b"acb"), [-1.0] * 3, 2))
    assert (delta.finish_reason, delta.text) == wanted


def test_an_aborted_output_gives_up_the_text_that_it_held_back():
    output = Output(0, [0], SamplingParams(stop="bc"), ByteTokenizer(), seed=0, max_tokens=9)
    assert output.receive(Picks(list(b"ab"), [-1.0] * 2, 1)).text == "a"
    assert output.abort().text == "b"
    assert (output.completion().text, output.completion().finish_reason) == ("ab", "abort")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", [0, 1.0, True, 2**16 + 1]),
        ("min_p", [-0.1, 1.1, math.nan, None]),
        ("repetition_penalty", [0, -1, math.inf, "1"]),
        ("presence_penalty", [-2.1, 2.1, math.nan]),
        ("frequency_penalty", [-2.1, 2.1, math.nan]),
        ("top_logprobs", [-1, 21, True, None]),
        ("prompt_logprobs", [5, None]),
    ],
)
def test_a_bad_value_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} is {value!r}; expected"):
            SamplingParams(**{name: value})
