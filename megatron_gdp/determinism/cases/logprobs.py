"""Cases for the kernels of token_logprobs and rank_logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.logprobs import reference
from ...ops.logprobs.differentiate import differentiate, differentiate_kernel
from ...ops.logprobs.normalize import normalize, normalize_kernel
from ...ops.logprobs.rank import rank, rank_kernel
from ...ops.logprobs.reference import BLOCK, IGNORED_TARGET
from ...ops.logprobs.summarize import summarize, summarize_kernel
from ..entry import ROW_BY_ROW, Case, Entry

Slice = tuple[Tensor, int, Tensor, Tensor | None]  # logits, the first token, targets, temperatures


def _plain(rows: int, width: int, first_token: int, dtype: torch.dtype, device: torch.device) -> Slice:
    logits = (4 * torch.randn(rows, width, device=device)).to(dtype)
    return logits, first_token, torch.randint(first_token, first_token + width, (rows,), device=device), None


def _awkward(device: torch.device) -> Slice:
    """A ragged fp16 slice inside NaN, with rows that have no distribution, no target or no valid temperature."""
    rows, width, first_token = 12, 4301, 256
    logits = torch.full((rows, 4352), math.nan, dtype=torch.float16, device=device)[:, :width]
    logits.copy_(30 * torch.randn(rows, width))
    logits[1, 100:4200] = -math.inf
    logits[2] = -0.0
    logits[2, 1::7] = 0.0
    logits[3] = -math.inf
    logits[4, 9] = math.nan
    logits[5, 4300] = math.inf
    targets = [256, 400, 4556, 300, 300, 300, IGNORED_TARGET, 4557, (1 << 32) + 300, 4352, 4351, 300]
    temperature = [0.7, 0.0, 1.0, 1.0, 1.0, 1.0, 2.0, 1.0, 1.0, 1e-40, 50.0, -1.0]
    return logits, first_token, torch.tensor(targets, device=device), torch.tensor(temperature, device=device)


def _to_summarize(logits: Tensor, first_token: int, targets: Tensor, temperature: Tensor | None) -> tuple[Any, ...]:
    shape = len(logits), math.ceil((first_token + logits.shape[1]) / BLOCK)
    maxima = torch.full(shape, -math.inf, device=logits.device)
    target_logits = torch.full(shape[:1], math.nan, device=logits.device)
    return logits, first_token, targets, temperature, maxima, torch.zeros_like(maxima), target_logits


def _to_normalize(logits: Tensor, first_token: int, targets: Tensor, temperature: Tensor | None) -> tuple[Any, ...]:
    arguments = _to_summarize(logits, first_token, targets, temperature)
    reference.summarize(*arguments)
    return *arguments[4:], targets, temperature


def _to_differentiate(logits: Tensor, first_token: int, targets: Tensor, temperature: Tensor | None) -> tuple[Any, ...]:
    _, top, log_mass = reference.normalize(*_to_normalize(logits, first_token, targets, temperature))
    return logits, first_token, targets, temperature, top, log_mass, torch.randn_like(top)


def _to_rank(logits: Tensor, first_token: int, targets: Tensor, temperature: Tensor | None) -> tuple[Any, ...]:
    summaries = _to_normalize(logits.round_(), 0, targets - first_token, temperature)  # rounded, to make ties
    _, top, log_mass = reference.normalize(*summaries)
    return logits, 20, temperature, summaries[0], top, log_mass


def _cases(prepare: Callable[..., tuple[Any, ...]]) -> list[Case]:
    def case(name: str, build: Callable[[torch.device], Slice], gpu_only: bool = False) -> Case:
        return Case(name, lambda device: prepare(*build(device)), gpu_only)

    return [
        case("small", partial(_plain, 5, 256, 0, torch.bfloat16)),
        case("awkward", _awkward),
        case("800m", partial(_plain, 256, 131072, 0, torch.bfloat16), gpu_only=True),
    ]


ENTRIES: list[Entry] = [
    Entry(
        "logprobs.summarize",
        [summarize_kernel],
        summarize,
        reference.summarize,
        _cases(_to_summarize),
        batch=ROW_BY_ROW,
    ),
    Entry(
        "logprobs.normalize",
        [normalize_kernel],
        normalize,
        reference.normalize,
        _cases(_to_normalize),
        batch=ROW_BY_ROW,
    ),
    Entry("logprobs.rank", [rank_kernel], rank, reference.rank, _cases(_to_rank), batch=ROW_BY_ROW),
    Entry(
        "logprobs.differentiate",
        [differentiate_kernel],
        differentiate,
        reference.differentiate,
        _cases(_to_differentiate),
        batch=ROW_BY_ROW,
    ),
]
