"""Checked entry point and autograd for SwiGLU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..arithmetic.backend import Twins
from ..rows import as_rows, check_rows
from .kernels import launch_swiglu_backward, launch_swiglu_forward
from .reference import swiglu_backward_reference, swiglu_forward_reference

swiglu_forward = Twins(launch_swiglu_forward, swiglu_forward_reference)
swiglu_backward = Twins(launch_swiglu_backward, swiglu_backward_reference)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return swiglu_forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return swiglu_backward(dy, *ctx.saved_tensors)


def swiglu(x: Tensor) -> Tensor:
    """x[..., 2f] -> silu(x[..., :f]) * x[..., f:], in fp32 and rounded once to x's dtype."""
    check_rows("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected an even last axis: the gates, then as many values")
    y = _SwiGLU.apply(as_rows(x))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])
