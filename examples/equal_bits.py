"""Show that seeded requests give the same tokens and logprobs however they are run, and time each way."""

import itertools
import statistics
import sys
import time
from dataclasses import dataclass, replace

import torch
import tyro
from torch import Tensor

from megatron_gdp import LLM, SamplingParams, models
from megatron_gdp.inference import Drafter, Drafts, History


class LeakedAnswers(Drafter):
    """Drafts from the known output, with one token in four spoiled: random weights give n-grams little to find."""

    def __init__(self, sequences: list[list[int]], vocab_size: int, device: torch.device) -> None:
        rows = [torch.tensor([*sequence, -1]) for sequence in sequences]
        answers = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        spoiled = (answers >= 0) & (torch.rand(answers.shape) < 0.25)
        self.answers = torch.where(spoiled, (answers + 1) % vocab_size, answers).to(device)

    def propose(self, history: History, slots: Tensor, count: int) -> Drafts:
        positions = history.lengths[slots, None] + torch.arange(count, device=slots.device)
        request = history.seeds[slots, None]  # request i has seed i
        return Drafts(self.answers[request, positions.clamp(max=self.answers.shape[1] - 1)])


@dataclass
class Run:
    token_ids: list[list[int]]
    logprobs: Tensor
    step_ms: float  # the median, which leaves out compiling and capturing


def run(llm: LLM, prompts: list[list[int]], params: list[SamplingParams]) -> Run:
    token_ids, logprobs = [[] for _ in prompts], [[] for _ in prompts]
    times = {0: time.perf_counter()}
    for delta in llm.stream(prompts, params):
        times.setdefault(llm.stats.steps, time.perf_counter())
        token_ids[delta.index] += delta.token_ids
        logprobs[delta.index] += delta.logprobs
    steps = [(end - start) / (j - i) for (i, start), (j, end) in itertools.pairwise(times.items())]
    return Run(token_ids, torch.tensor(logprobs), statistics.median(steps) * 1e3)


def differing(a: Tensor, b: Tensor) -> int:
    return int((a.view(torch.int32) != b.view(torch.int32)).sum())


def main(preset: str = "tiny", requests: int = 32, tokens: int = 256, attention: bool = True) -> int:
    """Compare every way of running the same requests, on random weights. Exits with 1 if any bit differs.

    Args:
        preset: The model: tiny or 800m.
        requests: How many requests.
        tokens: Tokens to generate for each.
        attention: Whether to keep the preset's attention layers.
    """
    torch.manual_seed(0)
    config = models.preset(preset)
    if not attention:
        config = replace(config, hybrid_layer_pattern=config.hybrid_layer_pattern.replace("*", ""))
    model = models.build_model(config)
    vocab_size, device = model.model_config.vocab_size, model.output_weight.device
    prompts = [torch.randint(vocab_size, (1 + index * 37 % 96,)).tolist() for index in range(requests)]
    settings = [{}, {"temperature": 0.8, "top_k": 50}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 0}]
    params = [SamplingParams(max_tokens=tokens, seed=index, **settings[index % 4]) for index in range(requests)]

    def engine(**options: object) -> LLM:
        limits = {"max_requests": requests, "max_tokens_per_step": 512, "max_context": 96 + tokens}
        return LLM(model, **(limits | options))

    print(f"{preset} on {device}: {requests} requests of {tokens} tokens", flush=True)
    print(f"{'':34}{'steps':>7}{'ms a step':>11}{'accepted':>14}{'tokens differ':>15}{'logprobs differ':>17}")
    llm = engine(max_requests=1)
    alone = run(llm, prompts, params)
    sequences = [prompt + output for prompt, output in zip(prompts, alone.token_ids, strict=True)]
    leaked = LeakedAnswers(sequences, vocab_size, device)

    def report(name: str, llm: LLM, result: Run) -> int:
        wrong_tokens = int((torch.tensor(result.token_ids) != torch.tensor(alone.token_ids)).sum())
        wrong_logprobs = differing(result.logprobs, alone.logprobs)
        accepted = f"{llm.stats.accepted_tokens}/{llm.stats.drafted_tokens}"
        print(f"{name:34}{llm.stats.steps:7}{result.step_ms:11.3f}{accepted:>14}{wrong_tokens:15}{wrong_logprobs:17}")
        sys.stdout.flush()
        return wrong_tokens + wrong_logprobs

    faults = report("alone, graphs (the baseline)", llm, alone)
    for name, options in {
        "batched, graphs": {},
        "batched, no graphs": {"cuda_graphs": False},
        "batched, n-gram drafts, graphs": {"drafter": "ngram"},
        "batched, leaked drafts, graphs": {"drafter": leaked},
        "batched, leaked drafts, no graphs": {"drafter": leaked, "cuda_graphs": False},
        "alone, leaked drafts, graphs": {"drafter": leaked, "max_requests": 1},
    }.items():
        llm = engine(**options)
        faults += report(name, llm, run(llm, prompts, params))

    scores = engine(max_requests=1, max_tokens_per_step=8192).score(sequences)
    wrong = differing(torch.stack([score.detach()[-tokens:] for score in scores]).cpu(), alone.logprobs)
    print(f"{'score, the training forward':34}{wrong:64}")
    finite = bool(alone.logprobs.isfinite().all())
    print("FAILED: some bits differ" if faults + wrong else "All bits are equal." if finite else "FAILED: not finite")
    return int(faults + wrong > 0 or not finite)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
