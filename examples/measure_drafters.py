"""Measure each drafter of a checkpoint on held-out prompts: tokens a round, speed-up, and that nothing changes."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.models import load_checkpoint

DRAFTERS = {
    "n-gram": ("ngram", 1),
    "MTP": ("mtp", 1),
    "EAGLE chain": ("eagle", 1),
    "EAGLE tree": ("eagle", 2),
    "DSpark": ("dspark", 1),
}
GRAM = 4
COLUMNS = "drafts", "tokens a round", "in fresh half", "tokens/s", "speed-up", "tokens differ", "logprobs differ"


@dataclass
class Run:
    token_ids: torch.Tensor
    logprobs: torch.Tensor
    rounds: torch.Tensor  # of each sample, after the step that ended its prompt
    seconds: float


def run(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> Run:
    token_ids, logprobs, rounds = [[] for _ in prompts], [[] for _ in prompts], [-1] * len(prompts)
    began = time.perf_counter()
    for delta in llm.stream(prompts, params):
        token_ids[delta.index] += delta.token_ids
        logprobs[delta.index] += delta.logprobs
        rounds[delta.index] += 1
    seconds = time.perf_counter() - began
    return Run(torch.tensor(token_ids), torch.tensor(logprobs), torch.tensor(rounds), seconds)


def repeated_share(tokens: list[int]) -> float:
    grams = [tuple(tokens[start : start + GRAM]) for start in range(len(tokens) - GRAM + 1)]
    return 1 - len(set(grams)) / len(grams)


def main(
    checkpoint: Path = Path("runs/drafters/drafters"),
    prompts: Path = Path("runs/drafters/prompts.jsonl"),
    batches: tuple[int, ...] = (1, 32),
    drafts: tuple[int, ...] = (7,),
    adaptive: bool = True,
    tokens: int = 128,
    fewest_prompts: int = 16,
    runs: int = 3,
    temperature: float = 0,
) -> int:
    """Compare every drafter with plain decoding. Exits with 1 if a token or a logprob differs.

    Args:
        checkpoint: A model with draft heads, as train_drafters.py writes it. Those that it lacks are left out.
        prompts: One {"text": ...} on each line.
        batches: Requests that run at once.
        drafts: Values of num_speculative_tokens.
        adaptive: Whether the engine may verify fewer drafts.
        tokens: Tokens to generate for each prompt.
        fewest_prompts: A smaller batch takes this many prompts in turn.
        runs: The fastest counts, prefill included. The first also compiles and captures.
        temperature: 0 is greedy.
    """
    model, tokenizer = load_checkpoint(checkpoint)
    if tokenizer is None or tokens < GRAM:
        sys.exit(f"expected a checkpoint with a tokenizer, and at least {GRAM} tokens")
    encoded = [tokenizer.encode(json.loads(line)["text"]) for line in prompts.read_text("utf-8").splitlines()]
    params = SamplingParams(max_tokens=tokens, temperature=temperature, seed=0, ignore_eos=True)
    limits = {"max_context": max(map(len, encoded)) + tokens, "prefix_caching": False, "adaptive_drafts": adaptive}
    available, device, faults = ("ngram", *model.model_config.drafters), model.output_weight.device, 0

    def best_run(batch: int, **options: object) -> Run:
        llm = LLM(model, tokenizer=tokenizer, max_requests=batch, **limits, **options)
        chosen = encoded[: max(batch, fewest_prompts)]
        return min((run(llm, chosen, params) for _ in range(runs)), key=lambda one: one.seconds)

    for batch in batches:
        plain = best_run(batch)
        shares = torch.tensor([repeated_share(sample) for sample in plain.token_ids.tolist()])
        fresh, count = shares.argsort(stable=True)[: -(-len(shares) // 2)], plain.token_ids.numel()
        print(f"\nBatch {min(batch, len(shares))} on {device}: {len(shares)} samples of {tokens} tokens")
        print(f"Without drafts: {count / plain.seconds:.0f} tokens/s")
        print(f"{GRAM}-grams that are repeats: {shares.mean():.0%}; in the fresh half {shares[fresh].mean():.0%}")
        print(f"{'':12}" + "".join(f"{column:>17}" for column in COLUMNS))
        for name, (drafter, topk) in DRAFTERS.items():
            for most in drafts if drafter in available else ():
                got = best_run(batch, drafter=drafter, draft_topk=topk, num_speculative_tokens=most)
                wrong_tokens = int((got.token_ids != plain.token_ids).sum())
                wrong_logprobs = int((got.logprobs.view(torch.int32) != plain.logprobs.view(torch.int32)).sum())
                per_round = (
                    f"{(tokens - 1) / rounds.float().mean():.2f}" for rounds in (got.rounds, got.rounds[fresh])
                )
                speed = f"{count / got.seconds:.0f}", f"{plain.seconds / got.seconds:.2f}"
                cells = f"up to {most}" if adaptive else most, *per_round, *speed, wrong_tokens, wrong_logprobs
                print(f"{name:12}" + "".join(f"{cell:>17}" for cell in cells), flush=True)
                faults += wrong_tokens + wrong_logprobs
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
