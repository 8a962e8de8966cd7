"""Requests arrive while others run. With each drafter, every one gets the tokens and logprobs that it gets alone."""

import random
import statistics
import sys
from collections import defaultdict

import tyro

from megatron_gdp import LLM, SamplingParams, models

DRAFTERS = [(None, 1), ("ngram", 1), ("mtp", 1), ("eagle", 1), ("eagle", 2), ("dspark", 1)]  # with their draft_topk
TEXT = "def mean(values):\n    return sum(values) / len(values)\n\n\ndef median(values):\n    values = sorted(values)\n"


def serve(llm: LLM, arrivals: list[tuple[int, str, SamplingParams]]) -> tuple[list[list], list[int]]:
    """Add each request before its step. Returns their tokens with logprobs, and the steps that each took."""
    due, outputs, ends, step = list(arrivals), defaultdict(list), {}, 0
    while due or llm.has_unfinished():
        while due and due[0][0] <= step:
            llm.add_request(*due.pop(0)[1:])
        for delta in llm.step():
            outputs[delta.index] += zip(delta.token_ids, delta.logprobs, strict=True)
            ends[delta.index] = step
        step += 1
    return [outputs[index] for index in sorted(outputs)], [ends[i] - one[0] for i, one in enumerate(arrivals)]


def main(checkpoint: str | None = None, requests: int = 12, tokens: int = 48, slots: int = 4) -> int:
    """Serve the same arrivals with each drafter. Exits with 1 if any request differs from its run alone.

    Args:
        checkpoint: A model, whose own heads draft. Default: tiny, with random weights and random heads.
        requests: Each has its own prompt, length, temperature and seed.
        tokens: The most tokens that one generates.
        slots: How many run at once. The others wait.
    """
    config = models.preset("tiny").with_drafter("mtp").with_drafter("eagle").with_drafter("dspark")
    model, tokenizer = models.load_checkpoint(checkpoint) if checkpoint else (models.build_model(config), None)
    draw, options = random.Random(0), {"tokenizer": tokenizer, "max_context": len(TEXT) + tokens}
    arrivals = [
        (
            step,
            TEXT[: draw.randint(1, len(TEXT))],
            SamplingParams(max_tokens=draw.randint(-(-tokens // 2), tokens), temperature=0.7 * (seed % 2), seed=seed),
        )
        for seed, step in enumerate(sorted(draw.choices(range(requests * tokens // (2 * slots) + 1), k=requests)))
    ]
    plain = LLM(model, max_requests=1, prefix_caching=False, **options)
    alone = [plain.generate([prompt], params)[0] for _, prompt, params in arrivals]
    wanted, faults = [list(zip(done.token_ids, done.logprobs, strict=True)) for done in alone], 0

    print(
        f"{'drafter':10}{'top-k':>6}{'steps':>8}{'steps a request':>18}{'drafts accepted':>18}{'requests differ':>18}"
    )
    for drafter, topk in DRAFTERS:
        if drafter in (None, "ngram", *model.model_config.drafters):
            llm = LLM(model, drafter=drafter, draft_topk=topk, max_requests=slots, max_tokens_per_step=64, **options)
            outputs, waits = serve(llm, arrivals)
            differing = sum(got != one for got, one in zip(outputs, wanted, strict=True))
            accepted, wait = f"{llm.stats.accepted_tokens} of {llm.stats.drafted_tokens}", statistics.fmean(waits)
            print(f"{drafter or 'none':10}{topk:6}{llm.stats.steps:8}{wait:18.1f}{accepted:>18}{differing:18}")
            faults += differing
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
