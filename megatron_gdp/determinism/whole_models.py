"""What the entries in cases/models.py run. Each path returns what its reference must give too."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..inference import LLM, Completion, Drafter, Drafts, History, SamplingParams
from ..models import GDPModel, build_model, load_checkpoint, preset

type Prompts = Sequence[list[int]]

NEW_TOKENS = 24
MAX_CONTEXT = 512
FILTERS: list[dict[str, Any]] = [{"temperature": 0}, {"temperature": 0.8, "top_k": 50}, {"top_p": 0.9}]


def random_model(name: str, changes: Mapping[str, Any], head: str | None) -> GDPModel:
    config = dataclasses.replace(preset(name), **changes)
    return build_model(config.with_drafter(head) if head else config)


def _engine(model: GDPModel, **options: Any) -> LLM:
    # Small fixed pools, since the workers share one GPU.
    limits: dict[str, Any] = {
        "max_requests": 4,
        "max_context": MAX_CONTEXT,
        "kv_cache_tokens": 4 * MAX_CONTEXT,
        "state_snapshots": 4,
        "max_tokens_per_step": 2 * MAX_CONTEXT,
        "adaptive_drafts": False,
    }
    return LLM(model, **(limits | options))


def _generate(llm: LLM, prompts: Prompts) -> list[Completion]:
    """Request i has the seed i."""
    params = [
        SamplingParams(max_tokens=NEW_TOKENS, seed=index, ignore_eos=True, **FILTERS[index % len(FILTERS)])
        for index in range(len(prompts))
    ]
    return llm.generate(prompts, params)


def _alone(model: GDPModel, prompts: Prompts) -> list[list[int]]:
    llm = _engine(model, max_requests=1, cuda_graphs=False, prefix_caching=False)
    return [done.token_ids for done in _generate(llm, prompts)]


def _finite(logprobs: Sequence[Tensor]) -> list[Tensor]:
    """NaN would equal NaN."""
    if not all(each.isfinite().all() for each in logprobs):
        raise FloatingPointError("the model gave logprobs that are not finite")
    return [each.detach().cpu() for each in logprobs]


def packed_with_gradients(model: GDPModel, prompts: Prompts) -> list[Tensor]:
    return _finite(_engine(model).score(prompts))


@torch.no_grad()
def scored_alone(model: GDPModel, prompts: Prompts) -> list[Tensor]:
    llm = _engine(model)
    return _finite([llm.score([prompt])[0] for prompt in prompts])


def prefilled_in_pieces(model: GDPModel, prompts: Prompts) -> list[Tensor]:
    params = SamplingParams(max_tokens=1, prompt_logprobs=True, seed=0)
    completions = _engine(model, max_tokens_per_step=37).generate(prompts, params)
    return [torch.tensor(done.prompt_logprobs) for done in completions]


class _Leaked(Drafter):
    """Knows the answers and spoils some, so that runs of every length are accepted even from random weights."""

    def __init__(self, model: GDPModel, prompts: Prompts) -> None:
        answers = torch.full((len(prompts), MAX_CONTEXT + 8), -1)
        for row, prompt, output in zip(answers, prompts, _alone(model, prompts), strict=True):
            row[: len(prompt) + len(output)] = torch.tensor(prompt + output)
        self._answers = (answers ^ (torch.rand(answers.shape) < 0.3)).to(model.output_weight.device)

    def propose(self, history: History, slots: Tensor, count: int) -> Drafts:
        positions = history.lengths[slots, None] + torch.arange(count, device=slots.device)
        return Drafts(self._answers[history.seeds[slots, None], positions])


def decoded(model: GDPModel, prompts: Prompts, drafter: str | None, **options: Any) -> dict[str, Any]:
    """All requests at once, from CUDA graphs."""
    llm = _engine(model, drafter=_Leaked(model, prompts) if drafter == "scripted" else drafter, **options)
    completions, stats = _generate(llm, prompts), llm.stats
    if drafter and not stats.drafted_tokens > stats.accepted_tokens >= (drafter == "scripted"):
        raise RuntimeError(
            f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts were accepted, which tests little"
        )
    return {
        "tokens": torch.tensor([done.token_ids for done in completions]),
        "logprobs": torch.tensor([done.logprobs for done in completions]),
    }


def decoded_alone_and_scored(model: GDPModel, prompts: Prompts) -> dict[str, Any]:
    """The tokens of each request by itself without graphs, and their logprobs from the training forward."""
    outputs = _alone(model, prompts)
    scores = packed_with_gradients(model, [prompt + output for prompt, output in zip(prompts, outputs, strict=True)])
    return {"tokens": torch.tensor(outputs), "logprobs": torch.stack([score[-NEW_TOKENS:] for score in scores])}


def trained(letters: Tensor, flags: Sequence[str]) -> dict[str, Tensor]:
    """The weights after a run of the trainer in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        text, out = Path(folder, "text.txt"), Path(folder, "run")
        text.write_bytes(bytes(letters.tolist()))
        command = [sys.executable, "-m", "megatron_gdp.training", "--data", str(text), "--out", str(out), *flags]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if (done := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"the trainer ended with status {done.returncode}: {done.stderr[-2000:]}")
        return dict(load_checkpoint(out)[0].named_parameters())
