"""Cases for the kernels that only Transformer Engine's layers use: GELU and LayerNorm."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.gelu.kernel import gelu_kernel, launch_gelu
from ...ops.gelu.reference import gelu_reference
from ...ops.layer_norm import kernels, reference
from ..entry import Batching, Case, Entry

type Arguments = tuple[Any, ...]


def _inputs(rows: int, channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """x, a view inside NaN whose first row is constant and whose second is large; then dy and two vectors."""
    x = torch.full((rows, channels + 16), math.nan, dtype=dtype, device=device)[:, :channels]
    x.copy_(2 * torch.randn(x.shape, device=device) + 1)
    x[0] = 3.0
    x[1] *= 60.0
    return x, *(torch.randn(shape, device=device).to(dtype) for shape in (x.shape, channels, channels))


def _gelu(plain: bool, x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    return x, None if plain else bias, None


def _gelu_gradient(plain: bool, x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    return x, None if plain else bias, dy


def _norm(plain: bool, x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    return x, weight, None if plain else bias, 1e-5, not plain


def _norm_gradient(plain: bool, x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    return dy, x, weight.float(), 1e-5, not plain


def _cases(choose: Callable[..., Arguments]) -> list[Case]:
    def arguments(plain: bool, rows: int, channels: int, dtype: torch.dtype, device: torch.device) -> Arguments:
        return choose(plain, *_inputs(rows, channels, dtype, device))

    return [
        Case("plain", partial(arguments, True, 19, 48, torch.float16)),
        Case("odd width", partial(arguments, False, 19, 1101, torch.float32)),
        Case("large", partial(arguments, False, 1031, 4096, torch.bfloat16), gpu_only=True),
    ]


ENTRIES = [
    Entry(
        "gelu.forward",
        [gelu_kernel],
        launch_gelu,
        gelu_reference,
        _cases(_gelu),
        batch=Batching(["arguments[0]", "result"]),
    ),
    Entry(
        "gelu.backward",
        [gelu_kernel],
        launch_gelu,
        gelu_reference,
        _cases(_gelu_gradient),
        batch=Batching(["arguments[0]", "arguments[2]", "result"]),
    ),
    Entry(
        "layer_norm.forward",
        [kernels.layer_norm_forward_kernel],
        kernels.launch_layer_norm_forward,
        reference.layer_norm_forward_reference,
        _cases(_norm),
        batch=Batching(["arguments[0]", "result"]),
    ),
    Entry(
        "layer_norm.backward",
        [kernels.layer_norm_backward_kernel],
        kernels.launch_layer_norm_backward,
        reference.layer_norm_backward_reference,
        _cases(_norm_gradient),
        batch=Batching(["arguments[0]", "arguments[1]", "result[0]"]),
    ),
]
