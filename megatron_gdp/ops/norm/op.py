"""Checked entry points and autograd for the norms."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..arithmetic.backend import Twins
from ..checks import FLOATS, check_tensor
from ..rows import as_rows, check_rows
from .backward import launch_norm_backward
from .forward import launch_norm_forward
from .reference import norm_backward_reference, norm_forward_reference

MAX_GROUP_SIZE = 65536  # one program holds a whole group

gated_norm_forward = Twins(launch_norm_forward, norm_forward_reference)
gated_norm_backward = Twins(launch_norm_backward, norm_backward_reference)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor, options: tuple[int, float, bool, bool]
    ) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.options = options
        return gated_norm_forward(x, gate, weight, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        dgate = None if gate is None else gate.new_empty(gate.shape)
        dx, dweight = gated_norm_backward(dy, x, gate, weight, dgate, *ctx.options)
        return dx, dgate, dweight, None


def _norm(
    x: Tensor, gate: Tensor | None, weight: Tensor, group_size: int, eps: float, before_gate: bool, zero_centered: bool
) -> Tensor:
    shared = isinstance(weight, Tensor) and weight.shape == (group_size,)
    check_tensor("weight", weight, None if shared else x.shape[-1:], FLOATS, x.device)
    if not isinstance(eps, int | float) or not 0 < eps < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a positive finite number, such as 1e-5")
    y = _Norm.apply(as_rows(x), gate, weight, (group_size, float(eps), before_gate, zero_centered))
    return y if x.dim() == 2 else y.view(x.shape)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False) -> Tensor:
    """x[..., channels] / sqrt(mean(x²) + eps) * weight[channels], in fp32 and rounded once to x's dtype.

    With `zero_centered` the factor is 1 + weight, also in fp32.
    """
    check_rows("x", x)
    if not 1 <= x.shape[-1] <= MAX_GROUP_SIZE:
        raise ValueError(f"x has shape {list(x.shape)}; expected 1 to {MAX_GROUP_SIZE} channels on its last axis")
    return _norm(x, None, weight, x.shape[-1], eps, False, bool(zero_centered))


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, group_size: int, eps: float, norm_before_gate: bool = False
) -> Tensor:
    """RMSNorm(x * silu(gate)), or RMSNorm(x) * silu(gate) with `norm_before_gate`.

    x and gate are [..., channels]. Each run of `group_size` channels is normalised alone. weight is [channels], or
    [group_size] for one that all groups share.
    """
    check_rows("x", x)
    check_tensor("gate", gate, x.shape, FLOATS, x.device)
    channels = x.shape[-1]
    if not isinstance(group_size, int) or not 1 <= group_size <= min(channels, MAX_GROUP_SIZE) or channels % group_size:
        raise ValueError(
            f"group_size is {group_size!r}; expected a divisor of x's {channels} channels, at most {MAX_GROUP_SIZE}"
        )
    return _norm(x, as_rows(gate), weight, group_size, eps, bool(norm_before_gate), False)
