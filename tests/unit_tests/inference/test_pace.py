"""The number of drafts, as load and acceptance change."""

import itertools

import numpy as np
import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.inference.pace import Cost, Pace, widths

# A model that is bound by its weights up to some hundred rows, with a drafter that costs a tenth of it for each draft.
COSTS = {width: Cost(1000 + 100 * (width - 1), 2 + 4 * width) for width in widths(8)}


def run(pace, samples, acceptance, steps):
    """The width of each step, and the tokens for a unit of cost over those of plain decoding."""
    rng, used, tokens = np.random.default_rng(0), [], 0
    for _ in range(steps):
        used.append(width := pace.width)
        emitted = 1 + (rng.random((samples, width - 1)) < acceptance).cumprod(1).sum(1)
        pace.observe(width, emitted)
        tokens += emitted.mean()
    time = [fixed + samples * per_sample for fixed, per_sample in map(COSTS.get, [1, *used])]
    return used, tokens * time[0] / sum(time[1:])


def test_the_widths_are_few():
    assert [widths(most) for most in (2, 3, 4, 6, 8)] == [[1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 4, 6], [1, 2, 4, 8]]


@pytest.mark.parametrize("samples", [1, 32, 256])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.8, 1])
def test_it_comes_close_to_the_best_fixed_width_without_flapping(samples, acceptance):
    best = max(run(Pace({width: cost}), samples, acceptance, 2000)[1] for width, cost in COSTS.items())
    used, speed = run(Pace(COSTS), samples, acceptance, 2000)
    assert speed > 0.96 * best
    assert sum(a != b for a, b in itertools.pairwise(used)) < len(used) / 40


@pytest.mark.parametrize("samples", [1, 256])
def test_it_recovers_when_acceptance_rises(samples):
    pace = Pace(COSTS)
    assert np.median(run(pace, samples, 0, 1000)[0]) == 1
    assert run(pace, samples, 1, 400)[0][-100:] == [8] * 100


def test_the_slowest_samples_decide_when_none_waits():
    def usual_width(waiting):
        pace, left, used = Pace(COSTS), np.full(32, 10_000), []
        for _ in range(600):
            used.append(width := pace.width)
            emitted = np.where(np.arange(32) % 4, width, 1)  # a quarter of the samples accept nothing
            pace.observe(width, emitted, None if waiting else left)
            left -= emitted
        return np.median(used)

    assert (usual_width(waiting=True), usual_width(waiting=False)) == (8, 1)


def test_load_alone_narrows_it():
    pace = Pace(COSTS)
    assert [np.median(run(pace, samples, 0.6, 600)[0]) for samples in (1, 2048, 1)] == [4, 2, 4]


def test_an_engine_stops_drafting_and_starts_again(make_llm, model_with, scripted, same):
    model, params = model_with("*-"), SamplingParams(max_tokens=320, seed=0)
    wanted, drafter = make_llm(model, max_context=384).generate([[1]], params), scripted(length=384)
    for generated in range(60, 317):
        drafter.script(wanted[0], generated, 3)
    llm, budgets, tokens = make_llm(model, drafter=drafter, max_context=384), [], []
    for delta in llm.stream([[1]], params):
        budgets.append(llm.stats.draft_budget)
        tokens += delta.token_ids
    assert tokens == wanted[0].token_ids
    assert budgets[0] == budgets[-1] == 3 and 0 in budgets

    llm = make_llm(model, drafter=drafter, adaptive_drafts=False)
    assert {llm.stats.draft_budget for _ in llm.stream([[1]], SamplingParams(max_tokens=50, seed=0))} == {3}
