"""Run ever longer prompts, to show how time and memory grow and that the logprobs stay those of `score`."""

import statistics
import sys
import time
from itertools import pairwise

import torch
import tyro

from megatron_gdp import LLM, SamplingParams, models


def differing(llm: LLM, sequence: list[int], logprobs: list[float]) -> int:
    """How many of the sequence's last logprobs are not finite, or lack the bits of the training forward."""
    with torch.no_grad():
        scores = llm.score([sequence])[0][-len(logprobs) :].cpu()
    return int(((scores.view(torch.int32) != torch.tensor(logprobs).view(torch.int32)) | ~scores.isfinite()).sum())


def main(preset: str = "tiny", shortest: int = 1024, longest: int = 131072, tokens: int = 32) -> int:
    """Time one request on random weights at each length, doubling it. Exits with 1 if any logprob differs.

    Args:
        preset: The model: tiny or 800m.
        shortest: Tokens in the first prompt.
        longest: The most tokens in a prompt. Without a GPU, try 4096.
        tokens: Tokens to generate after each, at least 2.
    """
    torch.manual_seed(0)
    model = models.build_model(models.preset(preset))
    device, faults, length = model.output_weight.device, 0, shortest
    print(f"{preset} on {device}: {tokens} tokens after each prompt")
    print(f"{'prompt':>8}{'first token, ms':>18}{'ms a step':>12}{'peak GiB':>11}{'logprobs differ':>22}")
    while length <= longest:
        room = length + tokens
        llm = LLM(model, max_requests=1, max_context=room, kv_cache_tokens=room, state_snapshots=8)
        first, second = torch.randint(model.model_config.vocab_size, (2, length)).tolist()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        # This one compiles and captures, and has the prompt's own logprobs checked too.
        [done] = llm.generate([first], SamplingParams(max_tokens=tokens, seed=0, prompt_logprobs=True))

        times, token_ids, logprobs = [time.perf_counter()], [], []
        for delta in llm.stream([second], SamplingParams(max_tokens=tokens, seed=0)):
            times.append(time.perf_counter())
            token_ids += delta.token_ids
            logprobs += delta.logprobs
        wait, *steps = [(end - start) * 1e3 for start, end in pairwise(times)]
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if device.type == "cuda" else "-"

        llm.release()
        wrong = differing(llm, first + done.token_ids, done.prompt_logprobs + done.logprobs)
        wrong += differing(llm, second + token_ids, logprobs)
        checked = f"{wrong} of {room - 1 + tokens}"
        print(f"{length:8}{wait:18.1f}{statistics.median(steps):12.3f}{peak:>11}{checked:>22}", flush=True)
        faults, length = faults + wrong, 2 * length
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
