"""Cases for the sampler's kernels, which together answer to one reference that sorts."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.sampling import Draw, argmax, reference, stages
from ...ops.sampling.choose import choose_kernel
from ...ops.sampling.count import count_kernel
from ...ops.sampling.cut import cut_kernel
from ...ops.sampling.draw import draw_kernel
from ...ops.sampling.perturb import perturb_kernel
from ...ops.sampling.survey import survey_kernel
from ..entry import ROW_BY_ROW, Case, Entry

Settings = tuple[float, int, float, float]  # temperature, top-k, top-p, min-p

USUAL: list[Settings] = [(0, 0, 1, 0), (1, 0, 1, 0), (0.8, 50, 1, 0), (1.3, 0, 0.9, 0), (0.7, 40, 0.95, 0)]
EXTREME: list[Settings] = [(1, 1, 1, 0), (1, 0, 0, 0), (1e-40, 0, 0.5, 0), (1e30, 2000, 0.999, 0), (5, 1 << 30, 0.3, 0)]
MIN_P: list[Settings] = [(2, 0, 1, 0.5), (3, 0, 1, 1), (1, 0, 1, 1e-40), (4, 200, 0.9, 0.7), (4, 3, 1, 0.01)]
INVALID: list[Settings] = [(-1, 0, 1, 0), (math.nan, 0, 1, 0), (1, -1, 1, 0), (1, 0, 1.5, 0), (1, 5, 1, 2)]


def _arguments(logits: Tensor, settings: list[Settings], tempered: bool) -> tuple[Any, ...]:
    rows, device = len(logits), logits.device
    temperature, top_k, top_p, min_p = zip(*itertools.islice(itertools.cycle(settings), rows), strict=True)
    floats = partial(torch.tensor, dtype=torch.float32, device=device)
    return (
        logits,
        floats(temperature),
        torch.tensor(top_k, dtype=torch.int32, device=device),
        floats(top_p),
        floats(min_p),
        torch.randint(-(2**63), 2**63 - 1, (rows,), device=device),
        torch.randint(2**31 - 1, (rows,), dtype=torch.int32, device=device),
        torch.randint(2**31 - 1, (rows,), dtype=torch.int32, device=device),
        floats(temperature) if tempered else None,
    )


def _plain(rows: int, vocab_size: int, device: torch.device) -> tuple[Any, ...]:
    spread = 0.5 + 4 * torch.rand(rows, 1, device=device)
    return _arguments(
        (spread * torch.randn(rows, vocab_size, device=device)).bfloat16(), USUAL + MIN_P + EXTREME, False
    )


def _awkward(device: torch.device) -> tuple[Any, ...]:
    """Ragged fp16 rows inside NaN, full of ties, signed zeros and infinities."""
    settings, vocab_size = USUAL + EXTREME + MIN_P + INVALID + 3 * [(1, 5, 0.9, 0.1)], 2301
    logits = torch.full((len(settings), 2304), math.nan, dtype=torch.float16, device=device)[:, :vocab_size]
    logits.copy_(torch.randn(logits.shape).round())
    logits[4].clamp_(max=0.0)
    logits[8, 700:] = -math.inf
    logits[-3, 2300] = math.inf
    logits[-2] = -math.inf
    logits[-1, 1500:] = math.nan
    return _arguments(logits, settings, True)


def _without_logprobs(build: Callable[..., tuple[Any, ...]], noisy: bool, device: torch.device) -> tuple[Any, ...]:
    logits, *settings, _ = build(device)
    return (logits, Draw(*settings)) if noisy else (logits,)


def _draft_cases(noisy: bool) -> list[Case]:
    return [
        Case("small", partial(_without_logprobs, partial(_plain, 10, 256), noisy)),
        Case("awkward", partial(_without_logprobs, _awkward, noisy)),
        Case("800m", partial(_without_logprobs, partial(_plain, 15 if noisy else 2, 131072), noisy), gpu_only=noisy),
    ]


STAGES = [survey_kernel, count_kernel, cut_kernel, draw_kernel]

ENTRIES: list[Entry] = [
    Entry(
        "sampling.sample",
        [*STAGES, choose_kernel],
        stages.sample,
        reference.sample,
        [
            Case("small", partial(_plain, 10, 256)),
            Case("awkward", _awkward),
            Case("800m", partial(_plain, 100, 131072), gpu_only=True),
        ],
        batch=ROW_BY_ROW,
    ),
    Entry("sampling.pick", [*STAGES, choose_kernel], stages.pick, reference.pick, _draft_cases(True), batch=ROW_BY_ROW),
    Entry(
        "sampling.perturb",
        [*STAGES, perturb_kernel],
        stages.perturb,
        reference.perturb,
        _draft_cases(True),
        batch=ROW_BY_ROW,
    ),
    Entry(
        "sampling.argmax",
        [argmax.argmax_kernel, argmax.best_key_kernel],
        argmax.argmax,
        reference.argmax,
        _draft_cases(False),
        batch=ROW_BY_ROW,
    ),
]
