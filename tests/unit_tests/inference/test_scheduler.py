"""The scheduler, the page pool and the prefix cache, against a device that keeps tokens in place of numbers."""

import random
from collections import Counter, deque

import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.inference import Stats
from megatron_gdp.inference.buckets import Shape, bucket, plan_table
from megatron_gdp.inference.context import Pools
from megatron_gdp.inference.results import Picks
from megatron_gdp.inference.samples import Request
from megatron_gdp.inference.scheduler import Scheduler


class Simulation:
    """A state is the tokens that went into it, and a page is all the tokens up to its last one."""

    def __init__(self, pools, budget, width=1, caching=True, rng=None):
        self.pools, self.budget, self.width, self.rng = pools, budget, width, rng or random.Random(0)
        self.stats = Stats()
        self.scheduler = Scheduler(pools, budget, width, caching, self.stats)
        self.recurrent = pools.snapshots > 0
        self.slots, self.table, self.pages, self.states, self.under_way = {}, {}, {}, {}, []

    def add(self, prompt, **params):
        request = Request(0, list(prompt), SamplingParams(**params), 2**20, None, deque())
        self.scheduler.waiting.extend(request.samples)
        return request

    def step(self):
        self.scheduler.retire()
        step = self.scheduler.schedule()
        for one in step.admissions:
            self.slots[one.slot] = bytes(one.tokens.tolist()), one.position, one.limit
        self.table |= {(slot, index): page for slot, index, page in step.new_pages}
        assert len({(slot, index) for slot, index, _ in step.new_pages}) == len(step.new_pages)
        self.copy(self.pages, step.page_copies)
        self.copy(self.states, step.state_copies if self.recurrent else [])
        if step.entries:
            self.check_shape(step)
        before, self.written = dict(self.pages), set()
        picked = [self.run(slot, rows, before) for slot, rows in step.entries]
        self.copy(self.states, [(slot, row) for row, slot in step.snapshots.items()])
        delivered, self.under_way = self.under_way, list(zip(step.samples, picked, strict=True))
        for sample, tokens in delivered:
            if tokens and not sample.closed:
                sample.receive(Picks(list(tokens), [0.0] * len(tokens), 0))
        self.stats.steps += bool(step.entries)
        return bool(delivered or step.entries)

    def finish(self):
        for _ in range(5000):
            if not self.step():
                self.scheduler.measure()
                assert self.stats.slots_in_use == self.stats.pages_in_use == self.stats.waiting == 0
                return self.stats
        pytest.fail("livelock")

    def copy(self, rows, pairs):
        uses = Counter(row for pair in pairs for row in pair)
        assert all(uses[target] == 1 for _, target in pairs)
        rows |= {target: rows[source] for source, target in pairs}

    def check_shape(self, step):
        exact = Shape(len(step.entries), sum(rows for _, rows in step.entries), step.has_prefill)
        shape = bucket(exact, self.width, self.pools.slots, self.budget)
        table = plan_table(step.entries, shape)
        assert exact.rows <= shape.rows <= self.budget and len(table) == shape.entries <= self.pools.slots + 1
        assert len({slot for slot, _ in step.entries} & set(range(self.pools.slots))) == exact.entries
        assert step.has_prefill or all(rows == self.width for _, _, rows in table)

    def run(self, slot, rows, before):
        tokens, position, limit = self.slots[slot]
        if len(tokens) >= limit:
            return b""
        assert not (self.recurrent and position) or self.states[slot] == tokens[:position]
        for index in range(-(-position // 64)):
            end = min(position, 64 * index + 64)
            assert before[self.table[slot, index]][:end] == tokens[:end]
        end = min(position + rows, limit - 1)
        seen = tokens + self.rng.randbytes(self.width)
        for index in range(position // 64, -(-end // 64)):
            assert self.table[slot, index] not in self.written
            self.written.add(self.table[slot, index])
            self.pages[self.table[slot, index]] = seen[: min(end, 64 * index + 64)]
        kept = end if end < len(tokens) else self.rng.randint(len(tokens), end)
        self.states[slot], self.slots[slot] = seen[:kept], (seen[: max(kept + 1, len(tokens))], kept, limit)
        return seen[len(tokens) : kept + 1]


def test_any_schedule_reads_the_right_pages_and_states_and_ends():
    totals = Counter()
    for seed in range(300):
        rng = random.Random(seed)
        pools = Pools(rng.randint(1, 9), rng.choice([7, 8, 12, 20, 99]), rng.choice([0, 1, 2, 30]))
        width = rng.choice([1, 4, 8])
        simulation = Simulation(pools, pools.slots * width + rng.choice([0, 30, 500]), width, seed % 4 > 0, rng)
        requests, stems = [], [rng.randbytes(300) for _ in range(2)]
        for _ in range(12):
            prompt = rng.choice(stems)[: rng.choice([0, 64, 128, 200, 256])] + rng.randbytes(rng.choice([1, 9, 64]))
            settings = {"max_tokens": rng.choice([1, 5, 129]), "n": rng.choice([1, 1, 3])}
            requests.append(simulation.add(prompt, prompt_logprobs=rng.random() < 0.2, **settings))
            for _ in range(rng.choice([0, 0, 1, 7])):
                simulation.step()
            if rng.random() < 0.1:
                rng.choice(requests).abort()
            if rng.random() < 0.05:
                simulation.scheduler.flush_cache()
        totals.update(vars(simulation.finish()))
        assert all(request.finished for request in requests)
        cache = simulation.scheduler._memory.cache
        cache.clear()
        assert not cache._root.children and not cache.snapshots, seed
    assert min(totals[name] for name in ("preemptions", "cache_hits", "forks", "queued_steps")) > 100, totals


@pytest.mark.parametrize("suffix", [1, 30, 100, 700, 5000])
@pytest.mark.parametrize("snapshots", [0, 8])
def test_prompts_that_share_a_prefix_hit_whatever_follows_it(suffix, snapshots):
    rng, simulation = random.Random(0), Simulation(Pools(4, 400, snapshots), 8192)
    shared, cached = rng.randbytes(1500), []
    for _ in range(64):
        request = simulation.add(shared + rng.randbytes(suffix), max_tokens=1)
        simulation.finish()
        cached.append(request.outputs[0].cached_tokens)
    assert cached[0] == 0 and cached[1] >= 1024 and set(cached[2:]) == {1472}


@pytest.mark.parametrize("snapshots", [0, 64])
def test_prompts_that_arrive_together_compute_their_prefix_once(snapshots):
    rng, simulation = random.Random(0), Simulation(Pools(16, 400, snapshots), 8192)
    shared = rng.randbytes(700)
    for _ in range(16):
        simulation.add(shared + rng.randbytes(200), max_tokens=1)
    stats = simulation.finish()
    assert stats.prefilled_tokens == 640 + 16 * 260 and stats.steps <= 3


@pytest.mark.parametrize(("length", "steps"), [(64, 1), (65, 2), (1000, 2), (8000, 5), (2**17, 20)])
def test_a_prompt_that_shares_nothing_takes_few_more_steps(length, steps):
    simulation = Simulation(Pools(1, 2048, 64), 8192)
    simulation.add(bytes(length), max_tokens=1)
    assert simulation.finish().steps == steps


@pytest.mark.parametrize("snapshots", [0, 2])
def test_the_least_recently_used_prefix_goes_first(snapshots):
    simulation = Simulation(Pools(1, 99 if snapshots else 5, snapshots), 8192)
    hits = []
    for token in b"abacab":
        request = simulation.add([token] * 129, max_tokens=1)
        simulation.finish()
        hits.append(request.outputs[0].cached_tokens == 128)
    assert hits == [False, False, True, False, True, False]


def test_the_youngest_is_preempted_and_the_oldest_ends_first():
    simulation = Simulation(Pools(3, 6, 0), 64, caching=False)
    requests, ended = [simulation.add([index], max_tokens=380) for index in range(3)], []
    while simulation.step():
        ended += [request for request in requests if request.finished and request not in ended]
    assert ended == requests
    assert [request.samples[0].preempted for request in requests] == [False, True, True]
