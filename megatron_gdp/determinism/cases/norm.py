"""Cases for the kernels of rms_norm and gated_rms_norm."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.norm import backward, forward
from ...ops.norm.backward import launch_norm_backward, norm_backward_kernel
from ...ops.norm.forward import launch_norm_forward, norm_forward_kernel
from ...ops.norm.reference import norm_backward_reference, norm_forward_reference
from ..entry import Batching, Entry, cases_for
from ..forcing import constants


@dataclass(frozen=True)
class _Shape:
    rows: int
    channels: int
    group_size: int
    dtype: torch.dtype = torch.bfloat16
    gated: bool = True
    norm_before_gate: bool = False
    zero_centered: bool = False
    shared: bool = False
    gpu_only: bool = False

    def activation(self, device: torch.device) -> Tensor:
        """Row 0 is zero, and row 1 large enough to saturate a gate."""
        values = torch.randn(self.rows, self.channels, device=device)
        values[0] = 0.0
        values[1] *= 60.0
        return values.to(self.dtype)

    def gate(self, device: torch.device) -> Tensor | None:
        """The leading columns of a wider matrix, as in the mixer."""
        if not self.gated:
            return None
        projected = torch.full((self.rows, self.channels + 48), math.nan, dtype=self.dtype, device=device)
        return projected[:, : self.channels].copy_(self.activation(device))


def _forward(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    weight = torch.randn(shape.group_size if shape.shared else shape.channels, device=device).to(shape.dtype)
    options = (shape.group_size, 1e-5, shape.norm_before_gate, shape.zero_centered)
    return shape.activation(device), shape.gate(device), weight, *options


def _backward(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    x, gate, weight, *options = _forward(shape, device)
    # An fp32 weight gets an fp32 gradient, which hides no bit of the sum.
    return torch.randn_like(x), x, gate, weight.float(), shape.gate(device), *options


_SHAPES = {
    "plain": _Shape(19, 1000, 1000, gated=False),
    "zero-centred": _Shape(19, 200, 200, gated=False, zero_centered=True),
    "gate first, ragged groups": _Shape(19, 15 * 60, 60, torch.float32),
    "norm first": _Shape(19, 256, 64, torch.float16, norm_before_gate=True),
    "shared weight": _Shape(19, 5 * 48, 48, norm_before_gate=True, shared=True),
    "800m plain": _Shape(4301, 1024, 1024, gated=False, gpu_only=True),
    "800m gated": _Shape(4301, 2048, 256, gpu_only=True),
    "wide": _Shape(35, 5120, 5120, torch.float32, gated=False, gpu_only=True),
}

ENTRIES = [
    Entry(
        "norm.forward",
        [norm_forward_kernel],
        launch_norm_forward,
        norm_forward_reference,
        cases_for(_SHAPES, _forward),
        settings=[constants(forward, ["plain", "norm first", "800m gated"], MANY_ROWS=rows) for rows in (0, math.inf)],
        batch=Batching(["arguments[0]", "arguments[1]", "result"]),
    ),
    Entry(
        "norm.backward",
        [norm_backward_kernel],
        launch_norm_backward,
        norm_backward_reference,
        cases_for(_SHAPES, _backward),
        settings=[constants(backward, ["plain", "800m gated"], WIDEST_STAGED=0)],
        batch=Batching(["arguments[0]", "arguments[1]", "arguments[2]", "arguments[4]", "result[0]"]),
    ),
]
