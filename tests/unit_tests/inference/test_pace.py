"""The number of drafts, as load and acceptance change."""

import itertools

import numpy as np
import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.inference import engine
from megatron_gdp.inference.pace import LONGEST_LAPSE, REST, Cost, HostCost, Pace, widths

# A model that is bound by its weights up to some hundred rows, with a drafter that costs a tenth of it for each draft.
COSTS = {width: Cost(1000 + 100 * (width - 1), 2 + 4 * width) for width in widths(8)}
PLAIN = Cost(950, 6)  # the same without a head's cache to keep


def new_pace(costs=COSTS, host=None, slots=256, plain=None):
    return Pace(costs, host or HostCost(), slots, plain)


def step(pace, rng, slots, acceptance, left=None):
    """The step's width, and the tokens of each sample. `acceptance` broadcasts to [samples, depths]."""
    if pace.due(len(slots)):
        pace.decide(slots, [100] * len(slots) if left is None else left, left is None)
    emitted = 1 + (rng.random((len(slots), 7)) < acceptance)[:, : pace.width - 1].cumprod(1).sum(1)
    pace.observe(slots, pace.width - 1, emitted)
    return pace.width, emitted


def cost(width, samples):
    return COSTS[width].fixed + samples * COSTS[width].per_sample


def run(pace, samples, acceptance, steps):
    """While others wait: the width of each step, and the speed-up over plain decoding."""
    rng = np.random.default_rng(0)
    used, emitted = zip(*(step(pace, rng, np.arange(samples), acceptance) for _ in range(steps)), strict=True)
    return list(used), np.mean(emitted) * cost(1, samples) / np.mean([cost(width, samples) for width in used])


def finish(pace, acceptance, tokens=128):
    """The speed-up of a batch that starts together and ends with its slowest sample."""
    rng, left, time = np.random.default_rng(0), np.full(len(acceptance), tokens), 0
    while len(slots := np.flatnonzero(left > 0)):
        width, emitted = step(pace, rng, slots, acceptance[slots, None], left[slots])
        left[slots] -= emitted
        time += cost(width, len(slots))
    return tokens * cost(1, len(left)) / time


def fixed_paces():
    return [new_pace({width: cost}) for width, cost in COSTS.items()]


def test_the_widths_are_few():
    assert [widths(most) for most in (2, 3, 4, 6, 8)] == [[1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 4, 6], [1, 2, 4, 8]]


@pytest.mark.parametrize("samples", [1, 32, 256])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.8, 1, (0.95, 0.5, 0.1, 0, 0, 0, 0)])
def test_it_comes_close_to_the_best_fixed_width_without_flapping(samples, acceptance):
    best = max(run(pace, samples, acceptance, 1000)[1] for pace in fixed_paces())
    used, speed = run(new_pace(), samples, acceptance, 1000)
    assert speed > 0.96 * best
    assert sum(a != b for a, b in itertools.pairwise(used)) < len(used) / 20


@pytest.mark.parametrize("samples", [1, 32, 256])
def test_a_useless_drafter_costs_little_even_in_a_first_short_batch(samples):
    assert finish(new_pace(), np.zeros(samples)) > 0.96


@pytest.mark.parametrize("samples", [1, 256])
def test_it_recovers_when_acceptance_rises(samples):
    pace = new_pace()
    assert np.median(run(pace, samples, 0, 1000)[0]) == 1
    assert run(pace, samples, 1, 600)[0][-100:] == [8] * 100


@pytest.mark.parametrize("worst", [0, 0.3, 0.6])
def test_a_single_straggler_decides_when_none_waits(worst):
    acceptance = np.array([worst] + [0.9] * 31)
    assert finish(new_pace(), acceptance) > 0.92 * max(finish(pace, acceptance) for pace in fixed_paces())
    assert np.median(run(new_pace(), 32, acceptance[:, None], 100)[0]) == 8


def test_one_long_request_does_not_hide_the_load():
    pace, rng, left = new_pace(slots=4096), np.random.default_rng(0), [8000] + [100] * 4095
    assert [step(pace, rng, np.arange(4096), 0.3, left)[0] for _ in range(20)][-1] == 1


def test_a_new_sample_inherits_nothing_from_its_slot():
    def next_width(forgotten):
        pace, acceptance = new_pace(), np.array([0] + [0.9] * 31)
        run(pace, 32, acceptance[:, None], 50)
        pace.admit(forgotten, 100)
        pace.decide([0], [100], True)
        return pace.width

    assert next_width(forgotten=0) == 8 and next_width(forgotten=1) <= 2


@pytest.mark.parametrize("samples", [1, 32])
def test_a_useless_head_rests_and_drafts_again_only_for_samples_that_it_has_followed(samples):
    pace = new_pace(plain=PLAIN)
    run(pace, samples, 0, 50)
    assert pace.resting
    assert set(run(pace, samples, 1, REST + 50)[0]) == {1}
    for slot in range(1, samples):
        pace.admit(slot, 100)
    assert set(run(pace, samples, 1, 50)[0]) == {1}
    pace.admit(0, 100)
    assert not pace.resting and run(pace, samples, 1, 100)[0][-1] == 8


@pytest.mark.parametrize(("acceptance", "then_wrong"), [(0.4, 0), (0.9, 300)])
def test_neither_a_modest_head_nor_a_hard_passage_ends_in_a_rest(acceptance, then_wrong):
    pace, rng = new_pace(plain=PLAIN), np.random.default_rng(0)
    for chance in [acceptance] * 1000 + [0] * then_wrong:
        step(pace, rng, [0], chance)
        assert not pace.resting


def test_a_head_rests_under_a_load_at_which_it_gains_nothing():
    for samples, resting in ((1, False), (256, True)):
        run(pace := new_pace(plain=PLAIN), samples, 0.4, 300)
        assert pace.resting == resting


def test_a_long_request_keeps_the_head_awake():
    pace, rng = new_pace(plain=PLAIN), np.random.default_rng(0)
    for left, resting in ((LONGEST_LAPSE + 1, False), (LONGEST_LAPSE, True)):
        for _ in range(100):
            step(pace, rng, np.arange(32), 0, [left] + [10] * 31)
        assert pace.resting == resting
    pace.admit(32, LONGEST_LAPSE + 1)
    assert not pace.resting


def test_a_sample_that_has_yet_to_start_does_not_widen_a_rest():
    run(pace := new_pace(plain=PLAIN), 1, 0, 50)
    assert {step(pace, np.random.default_rng(0), [5], 1)[0] for _ in range(50)} == {1} and pace.resting


def test_load_alone_narrows_it():
    pace = new_pace(slots=2048)
    assert [np.median(run(pace, samples, 0.55, 600)[0]) for samples in (1, 2048, 1)] == [4, 1, 4]


def test_drafts_are_free_while_the_device_would_wait_for_the_host():
    hosts = HostCost(), HostCost(per_sample=100)
    device_bound, host_bound = (np.median(run(new_pace(host=host), 256, 0.3, 100)[0]) for host in hosts)
    assert device_bound == 1 and host_bound >= 4


def test_an_engine_stops_drafting_and_starts_again(make_llm, model_with, scripted, monkeypatch):
    monkeypatch.setattr(engine, "step_costs", lambda *model: {width: COSTS[width] for width in widths(4)})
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
