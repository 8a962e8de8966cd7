"""Measure each drafter of a checkpoint on held-out prompts: tokens a round, speed-up, and that nothing changes."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.models import GDPModel, build_model, load_checkpoint

DRAFTERS = {  # the drafter, its draft_topk, and whether its head is the checkpoint's
    "n-gram": ("ngram", 1, True),
    "MTP": ("mtp", 1, True),
    "EAGLE chain": ("eagle", 1, True),
    "EAGLE tree": ("eagle", 2, True),
    "DSpark": ("dspark", 1, True),
    "random EAGLE": ("eagle", 1, False),
    "random DSpark": ("dspark", 1, False),
}
GRAM = 4
TURNS = 4  # batches of each size, while the prompts last, since one slow sample sets the time of each
COLUMNS = "tokens a round", "in fresh half", "tokens/s", "speed-up", "tokens differ", "logprobs differ"


@dataclass
class Run:
    token_ids: torch.Tensor
    logprobs: torch.Tensor
    rounds: torch.Tensor  # of each sample, after the step that ended its prompt
    seconds: float


def run(llm: LLM, prompts: list[list[int]], batch: int, params: SamplingParams) -> Run:
    token_ids, logprobs, rounds = [[] for _ in prompts], [[] for _ in prompts], [-1] * len(prompts)
    began = time.perf_counter()
    for first in range(0, len(prompts), batch):
        for delta in llm.stream(prompts[first : first + batch], params):
            index = first + delta.index
            token_ids[index] += delta.token_ids
            logprobs[index] += delta.logprobs
            rounds[index] += 1
    seconds = time.perf_counter() - began
    return Run(torch.tensor(token_ids), torch.tensor(logprobs), torch.tensor(rounds), seconds)


def with_random_heads(model: GDPModel) -> GDPModel:
    copy, heads = build_model(model.model_config), model.model_config.drafters
    copy.load_state_dict({key: x for key, x in model.state_dict().items() if not key.startswith(heads)}, strict=False)
    return copy


def repeated_share(tokens: list[int]) -> float:
    grams = [tuple(tokens[start : start + GRAM]) for start in range(len(tokens) - GRAM + 1)]
    return 1 - len(set(grams)) / len(grams)


def report(batch: int, plain: Run, drafted: dict[str, Run]) -> int:
    """Print a table, and return how many tokens and logprobs differ."""
    shares = torch.tensor([repeated_share(sample) for sample in plain.token_ids.tolist()])
    (samples, tokens), faults = plain.token_ids.shape, 0
    fresh = shares.argsort(stable=True)[: -(-samples // 2)]
    print(f"\nBatch {min(batch, samples)}: {samples} samples of {tokens} tokens")
    print(f"Without drafts: {samples * tokens / plain.seconds:.0f} tokens/s")
    print(f"{GRAM}-grams that are repeats: {shares.mean():.0%}; in the fresh half {shares[fresh].mean():.0%}")
    print(f"{'':14}" + "".join(f"{column:>17}" for column in COLUMNS))
    for name, got in drafted.items():
        wrong_tokens = int((got.token_ids != plain.token_ids).sum())
        wrong_logprobs = int((got.logprobs.view(torch.int32) != plain.logprobs.view(torch.int32)).sum())
        per_round = (f"{(tokens - 1) / rounds.float().mean():.2f}" for rounds in (got.rounds, got.rounds[fresh]))
        speed = f"{samples * tokens / got.seconds:.0f}", f"{plain.seconds / got.seconds:.2f}"
        print(f"{name:14}" + "".join(f"{cell:>17}" for cell in (*per_round, *speed, wrong_tokens, wrong_logprobs)))
        faults += wrong_tokens + wrong_logprobs
    return faults


def main(
    checkpoint: Path = Path("runs/drafters/drafters"),
    prompts: Path = Path("runs/drafters/prompts.jsonl"),
    batches: tuple[int, ...] = (1, 32, 256),
    drafts: int = 7,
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
        batches: Requests that start together. The next ones wait for the slowest.
        drafts: The value of num_speculative_tokens.
        adaptive: Whether the engine may verify fewer drafts.
        tokens: Tokens to generate for each prompt.
        fewest_prompts: A smaller batch takes this many prompts in turn.
        runs: The fastest counts, prefill included. The first also compiles and captures.
        temperature: 0 is greedy.
    """
    model, tokenizer = load_checkpoint(checkpoint)
    if tokenizer is None or tokens < GRAM or min(runs, *batches) < 1:
        sys.exit(f"expected a checkpoint with a tokenizer, at least {GRAM} tokens, and runs and batches of at least 1")
    encoded = [tokenizer.encode(json.loads(line)["text"]) for line in prompts.read_text("utf-8").splitlines()]
    params = SamplingParams(max_tokens=tokens, temperature=temperature, seed=0, ignore_eos=True)
    limits = {"max_context": max(map(len, encoded)) + tokens, "max_requests": max(batches), "prefix_caching": False}
    untrained, device = with_random_heads(model), model.output_weight.device
    print(
        f"{'Up to ' * adaptive}{drafts} drafts on {torch.cuda.get_device_name() if device.type == 'cuda' else device}"
    )

    def best_runs(model: GDPModel, **options: object) -> dict[int, Run]:
        llm, best = LLM(model, tokenizer=tokenizer, **limits, **options), {}
        for batch in batches:
            chosen = encoded[: max(TURNS * batch, fewest_prompts)]
            best[batch] = min((run(llm, chosen, batch, params) for _ in range(runs)), key=lambda one: one.seconds)
        return best

    plain, drafting = best_runs(model), {"num_speculative_tokens": drafts, "adaptive_drafts": adaptive}
    drafted = {
        name: best_runs(model if trained else untrained, drafter=drafter, draft_topk=topk, **drafting)
        for name, (drafter, topk, trained) in DRAFTERS.items()
        if drafter in ("ngram", *model.model_config.drafters)
    }
    faults = [report(batch, plain[batch], {name: got[batch] for name, got in drafted.items()}) for batch in batches]
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
