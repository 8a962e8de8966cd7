"""On-policy reinforcement learning: teach random weights to count on from a digit, by reward alone."""

import dataclasses
import statistics
import sys
from itertools import pairwise

import torch
import tyro

from megatron_gdp import LLM, SamplingParams, models
from megatron_gdp.inference import Completion


def reward(sample: Completion, base: int) -> float:
    """The share of its digits that follow the one before them."""
    pairs = pairwise(sample.prompt_token_ids + sample.token_ids)
    return statistics.fmean(digit == (last + 1) % base for last, digit in pairs)


def main(steps: int = 40, base: int = 10, digits: int = 4, group: int = 8, learning_rate: float = 1e-3) -> int:
    """Generate, reward, score and step. Exits with 1 if any token's importance ratio is not exactly 1.

    Args:
        steps: Optimizer steps.
        base: How many digits there are. Each is a token, and a prompt in every step.
        digits: Digits to generate after each prompt.
        group: Samples of each prompt, whose mean reward is their baseline.
        learning_rate: Adam's.
    """
    model = models.build_model(dataclasses.replace(models.preset("tiny"), vocab_size=base), seed=0)
    # The LLM runs the optimizer's own parameters, so there is nothing to copy after a step.
    llm = LLM(model, drafter="ngram", max_requests=base * group, max_context=1 + digits)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    prompts, faults = [[digit] for digit in range(base)], 0

    for step in range(steps):
        params = [SamplingParams(max_tokens=digits, n=group, seed=step * base + index) for index in range(base)]
        samples = llm.generate(prompts, params)

        rewards = torch.tensor([reward(sample, base) for sample in samples]).view(base, group)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)

        scores = torch.stack(llm.score([sample.prompt_token_ids + sample.token_ids for sample in samples]))
        ratios = (scores - scores.new_tensor([sample.logprobs for sample in samples])).exp()

        optimizer.zero_grad()
        (-ratios * advantages.to(ratios.device)).mean().backward()
        optimizer.step()

        exact = int((ratios == 1).sum())
        faults += ratios.numel() - exact
        print(f"step {step:3}  reward {rewards.mean():.3f}  ratio exactly 1 for {exact} of {ratios.numel()} tokens")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
