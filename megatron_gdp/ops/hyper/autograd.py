"""Autograd for the hyper-connections."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gemm import matmul
from ..norm import gated_norm_backward
from ..partial_sums import sum_partials
from . import twins
from .layout import InputNorm, Mixing
from .reference import head_reference


def _collapse_backward(
    streams: Tensor,
    logits: Tensor,
    dcollapsed: Tensor,
    mixing: Mixing,
    iterations: int = 0,
    mix: Tensor | None = None,
    dmix: Tensor | None = None,
    dnext: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of the streams, the weight, the bias and each scale. An hc_head gives no further argument."""
    size = len(mixing.weight)
    dpre, _ = twins.overlaps(streams, dcollapsed, None, None)
    dproducts, factors, terms = twins.gates_backward(logits, dpre, dmix, mixing, iterations, streams.dtype)
    dstreams = twins.streams_backward(streams, dcollapsed, dproducts, factors, mixing.weight, dnext, mix)
    dweight = matmul(dproducts.t(), streams.flatten(1), out_dtype=torch.float32)[:size]
    return dstreams, dweight, *sum_partials(terms, torch.float32).split([size, *(1 for _ in mixing.scales)])


class Pre(torch.autograd.Function):
    """Returns the normed input, mix, and the streams again, which only `Post` may read.

    For those, `Post` hands back the gradient of its result as it came. C is applied to it here, so that the streams'
    gradient is written, and rounded, once.
    """

    @staticmethod
    def forward(
        ctx: Any, options: tuple[float, float, bool, int], gain: Tensor, streams: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        eps, norm_eps, zero_centered, iterations = ctx.options = options
        mixing, norm = _mixing(parameters, eps), InputNorm(gain, norm_eps, zero_centered)
        normed, mix, logits, collapsed = twins.pre(streams, mixing, norm, iterations, True)
        ctx.save_for_backward(gain, streams, mix, logits, collapsed, *parameters)
        return normed, mix, streams

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dnormed: Tensor, dmix: Tensor, dnext: Tensor) -> tuple[Tensor | None, ...]:
        gain, streams, mix, logits, collapsed, *parameters = ctx.saved_tensors
        eps, norm_eps, zero_centered, iterations = ctx.options
        dcollapsed, dgain = gated_norm_backward(
            dnormed, collapsed, None, gain, None, len(gain), norm_eps, False, zero_centered
        )
        mixing = _mixing(tuple(parameters), eps)
        return None, dgain, *_collapse_backward(streams, logits, dcollapsed, mixing, iterations, mix, dmix, dnext)


class Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
        ctx.save_for_backward(streams, update, mix)
        out = torch.empty_like(streams)
        twins.post(streams, update, mix, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dnext: Tensor) -> tuple[Tensor | None, ...]:
        streams, update, mix = ctx.saved_tensors
        dnext = dnext.contiguous()
        dmix, dupdate = twins.overlaps(dnext, update, streams, mix)
        return dnext, dupdate, dmix


class Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, streams: Tensor, *parameters: Tensor) -> Tensor:
        collapsed, logits = (twins.head if len(streams) else head_reference)(streams, _mixing(parameters, eps))
        ctx.save_for_backward(streams, logits, *parameters)
        ctx.eps = eps
        return collapsed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dcollapsed: Tensor) -> tuple[Tensor | None, ...]:
        streams, logits, *parameters = ctx.saved_tensors
        return None, *_collapse_backward(streams, logits, dcollapsed.contiguous(), _mixing(tuple(parameters), ctx.eps))


class Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> Tensor:
        return _copies(x, count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return twins.total(gradient.contiguous(), 1.0), None


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor) -> Tensor:
        ctx.count = streams.shape[1]
        return twins.total(streams, 1.0 / ctx.count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _copies(gradient * (1.0 / ctx.count), ctx.count)


def _copies(x: Tensor, count: int) -> Tensor:
    return x.new_empty(len(x), count, x.shape[1]).copy_(x[:, None])


def _mixing(parameters: tuple[Tensor, ...], eps: float) -> Mixing:
    return Mixing(parameters[0], parameters[1], parameters[2:], eps)
