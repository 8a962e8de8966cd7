"""Cases for the SwiGLU kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.swiglu import kernels, reference
from ..entry import ROW_BY_ROW, Case, Entry


def _forward(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor]:
    """A view inside NaN whose first row saturates the gate on both sides."""
    x = torch.full((rows, 2 * width + 16), math.nan, dtype=dtype, device=device)[:, : 2 * width]
    x.copy_(3 * torch.randn(x.shape, device=device))
    x[0] *= 30
    return (x,)


def _backward(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, width, device=device).to(dtype), *_forward(rows, width, dtype, device)


def _cases(arguments: Callable[..., tuple[Any, ...]]) -> list[Case]:
    return [
        Case("small", partial(arguments, 3, 48, torch.float16)),
        Case("odd width", partial(arguments, 5, 1101, torch.float32)),
        Case("800m", partial(arguments, 1031, 4096, torch.bfloat16), gpu_only=True),
    ]


ENTRIES = [
    Entry(
        "swiglu.forward",
        [kernels.swiglu_forward_kernel],
        kernels.launch_swiglu_forward,
        reference.swiglu_forward_reference,
        _cases(_forward),
        batch=ROW_BY_ROW,
    ),
    Entry(
        "swiglu.backward",
        [kernels.swiglu_backward_kernel],
        kernels.launch_swiglu_backward,
        reference.swiglu_backward_reference,
        _cases(_backward),
        batch=ROW_BY_ROW,
    ),
]
