"""Checked entry points for the hyper-connections. Streams are [rows, n, width], in bf16 or fp16."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks import FLOATS, HALF, check_table, check_tensor
from ..norm.op import MAX_GROUP_SIZE
from . import twins
from .autograd import Expand, Head, Mean, Post, Pre
from .layout import STREAM_COUNTS, InputNorm, Mixing

_COUNTS = " or ".join(map(str, STREAM_COUNTS))


def _check_streams(streams: Tensor) -> tuple[int, int]:
    check_tensor("streams", streams, ("rows", "n", "width"), HALF)
    _, count, width = streams.shape
    if count not in STREAM_COUNTS or not 1 <= width <= MAX_GROUP_SIZE:
        raise ValueError(
            f"streams has shape {list(streams.shape)}; expected {_COUNTS} streams of 1 to {MAX_GROUP_SIZE} channels"
        )
    return count, width


def _check_eps(name: str, eps: float) -> float:
    if not isinstance(eps, int | float) or not 0 < eps < math.inf:
        raise ValueError(f"{name} is {eps!r}; expected a positive finite number, such as 1e-6")
    return float(eps)


def _check_mixing(mixing: Mixing, streams: Tensor, logits: int, scales: int) -> Mixing:
    _, count, width = streams.shape
    check_table("mixing.weight", mixing.weight, (logits, count * width), torch.float32, streams.device)
    check_table("mixing.bias", mixing.bias, (logits,), torch.float32, streams.device)
    if len(mixing.scales) != scales:
        raise ValueError(f"mixing.scales has {len(mixing.scales)} tensors; expected {scales}")
    for scale in mixing.scales:
        check_tensor("each of mixing.scales", scale, (1,), (torch.float32,), streams.device)
    return Mixing(mixing.weight, mixing.bias, tuple(mixing.scales), _check_eps("mixing.eps", mixing.eps))


def hyper_connect(
    streams: Tensor,
    sublayer: Callable[[Tensor], Tensor],
    mixing: Mixing,
    norm: InputNorm,
    *,
    sinkhorn_iterations: int = 20,
    overwrite: bool = False,
) -> Tensor:
    """The next streams: X'_j = post_j · sublayer(RMSNorm(Σ_i pre_i X_i)) + Σ_i C_ij X_i.

    `sublayer` maps [rows, width] to the same shape. `overwrite` gives `streams` up: while autograd is off, the result
    takes their memory.
    """
    count, width = _check_streams(streams)
    mixing = _check_mixing(mixing, streams, count * (count + 2), 3)
    check_tensor("norm.weight", norm.weight, (width,), FLOATS, streams.device)
    norm = InputNorm(norm.weight.contiguous(), _check_eps("norm.eps", norm.eps), bool(norm.zero_centered))
    if type(sinkhorn_iterations) is not int or sinkhorn_iterations < 1:
        raise ValueError(f"sinkhorn_iterations is {sinkhorn_iterations!r}; expected a positive integer, such as 20")
    streams, differentiable = streams.contiguous(), torch.is_grad_enabled()
    if differentiable:
        options = (mixing.eps, norm.eps, norm.zero_centered, sinkhorn_iterations)
        normed, mix, streams = Pre.apply(options, norm.weight, streams, mixing.weight, mixing.bias, *mixing.scales)
    else:
        normed, mix, _, _ = twins.pre(streams, mixing, norm, sinkhorn_iterations, False)
    update = sublayer(normed)
    check_tensor("the sublayer's result", update, normed.shape, (streams.dtype,), streams.device)
    if differentiable:
        return Post.apply(streams, update.contiguous(), mix)
    out = streams if overwrite else torch.empty_like(streams)
    twins.post(streams, update.contiguous(), mix, out)
    return out


def hyper_head(streams: Tensor, mixing: Mixing) -> Tensor:
    """hc_head: Σ_i w_i X_i, [rows, width], with w = σ(s · W x / rms(x) + b) + ε. On a GPU it is one kernel."""
    count, _ = _check_streams(streams)
    mixing = _check_mixing(mixing, streams, count, 1)
    return Head.apply(mixing.eps, streams.contiguous(), mixing.weight, mixing.bias, *mixing.scales)


def expand_streams(x: Tensor, count: int) -> Tensor:
    """[rows, width] -> `count` copies of each row, in new memory."""
    check_tensor("x", x, ("rows", "width"), HALF)
    if type(count) is not int or count not in STREAM_COUNTS:
        raise ValueError(f"count is {count!r}; expected {_COUNTS}")
    return Expand.apply(x, count)


def mean_of_streams(streams: Tensor) -> Tensor:
    """[rows, width], summed in fp32 and rounded once."""
    _check_streams(streams)
    return Mean.apply(streams.contiguous())
