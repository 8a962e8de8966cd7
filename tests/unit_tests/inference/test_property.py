"""Everything at once, at random: each sample equals its solo run and `score`, byte for byte."""

import random
from collections import Counter, defaultdict

import pytest
import torch

from megatron_gdp import SamplingParams

MAX_CONTEXT = 256


def bits(values):
    return torch.as_tensor(values, dtype=torch.float32).view(torch.int32).tolist()


def random_request(rng, stems, seed):
    # Many prompts end just before a page does, so that their first few tokens need another.
    length = rng.choice([1, 4, 17, 62, 63, 64, 65, 126, 127, 128, 129, 191])
    shared = rng.choice([0, 64, 100, 128, 190])
    prompt = (rng.choice(stems)[:shared] + rng.choices(range(256), k=length))[:length]
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    return prompt, SamplingParams(
        max_tokens=rng.randint(1, 12),
        n=rng.choice([1, 1, 1, 2, 3]),
        temperature=rng.choice([0, 0.7, 1.3]),
        top_k=rng.choice([0, 20]),
        top_p=rng.choice([1, 0.8]),
        min_p=rng.choice([0, 0.05]),
        stop_token_ids=rng.sample(range(256), 6),
        tempered_logprobs=rng.random() < 0.5,
        top_logprobs=rng.choice([0, 0, 0, 3]),
        prompt_logprobs=rng.random() < 0.25,
        seed=seed,
        **(penalties if rng.random() < 0.2 else {}),
    )


def serve(llm, requests, rng):
    """Add the requests over time, abort some and release the pools once. Returns the Deltas of each sample."""
    deltas, added = defaultdict(list), 0
    while added < len(requests) or llm.has_unfinished():
        for _ in range(min(rng.choice([0, 0, 0, 0, 1, 1, 4]), len(requests) - added) * (llm.stats.waiting < 4)):
            assert llm.add_request(*requests[added]) == added
            added += 1
            if added == len(requests) * 9 // 10:
                llm.release()
        if added and rng.random() < 0.05:
            llm.abort(rng.randrange(max(0, added - 6), added))
        for delta in llm.step():
            deltas[delta.index, delta.sample_index].append(delta)
    return deltas


def joined(deltas, name):
    return [item for delta in deltas for item in getattr(delta, name) or []]


@pytest.mark.parametrize("pattern", [None, "M-", "*-"], ids=["hybrid", "recurrent", "attention"])
def test_every_sample_equals_its_solo_run_and_its_score(make_llm, model, model_with, scripted, device, pattern):
    count = {"cuda": (2000, 200), "cpu": (80, 40)}[device.type][pattern is not None]
    rng, model = random.Random(0), model if pattern is None else model_with(pattern)
    stems = [rng.choices(range(256), k=190) for _ in range(3)]
    requests = [random_request(rng, stems, seed) for seed in range(count)]
    alone = make_llm(model, max_requests=1, max_tokens_per_step=MAX_CONTEXT, prefix_caching=False)
    wanted = [alone.generate([prompt], params) for prompt, params in requests]
    assert alone.stats.forks == alone.stats.cache_hits == alone.stats.preemptions == 0

    drafter = scripted(seeds=count)
    for first, *_ in wanted:
        for generated in range(1, len(first.token_ids)):
            right = rng.randint(0, 3)
            drafter.script(first, generated, right, rng.randint(0, 3 - right))
    llm = make_llm(model, drafter=drafter, max_tokens_per_step=96, kv_cache_tokens=6 * 64, state_snapshots=5)
    deltas = serve(llm, requests, rng)

    samples = [(index, done) for index, group in enumerate(wanted) for done in group]
    with torch.no_grad():
        scores = make_llm(model, max_requests=1, prefix_caching=False).score(
            [done.prompt_token_ids + done.token_ids for _, done in samples],
            [requests[index][1].logprob_temperature for index, _ in samples],
        )
    scores, seen = torch.cat(scores).cpu().split([len(score) for score in scores]), Counter()
    for (index, done), score in zip(samples, scores, strict=True):
        got, prompt_rows = deltas[index, done.sample_index], len(done.prompt_token_ids) - 1
        assert [delta.finish_reason for delta in got[:-1]] == [None] * (len(got) - 1)
        aborted = got[-1].finish_reason == "abort"
        kept = len(joined(got, "token_ids")) if aborted else None
        assert joined(got, "token_ids") == done.token_ids[:kept]
        assert bits(done.logprobs) == bits(score[prompt_rows:])
        assert bits(joined(got, "logprobs")) == bits(done.logprobs[:kept])
        assert joined(got, "top_logprobs") == (done.top_logprobs or [])[:kept]
        if not aborted:
            assert ("".join(delta.text for delta in got), got[-1].finish_reason) == (done.text, done.finish_reason)
        if done.prompt_logprobs and kept != 0:
            assert bits(got[0].prompt_logprobs) == bits(done.prompt_logprobs) == bits(score[:prompt_rows])
            assert got[0].prompt_top_logprobs == done.prompt_top_logprobs
            seen["prompt logprobs"] += 1
        seen[got[-1].finish_reason] += 1
        seen["top logprobs"] += bool(done.top_logprobs)
        seen["penalties"] += requests[index][1].repetition_penalty != 1
        seen["cut by the budget"] += prompt_rows - got[0].cached_tokens > 96 and not aborted

    stats = llm.stats
    seen.update({name: getattr(stats, name) for name in ("accepted_tokens", "cache_hits", "forks", "queued_steps")})
    seen["rejected drafts"] = stats.drafted_tokens - stats.accepted_tokens
    if llm.context.paged:
        seen["preemptions"] = stats.preemptions
    print(f"\n{count} requests, {len(samples)} samples, {stats.steps} steps on {device}: {dict(seen)}")
    assert seen.keys() >= {"stop", "length", "abort", "prompt logprobs"} and all(seen.values())
    assert stats.slots_in_use == stats.pages_in_use == stats.waiting == 0
