"""The eager twins of the hyper-connections' forward kernels. Streams are contiguous, [rows, n, width]."""

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from ..arithmetic import eager
from ..norm.reference import norm_forward_reference
from .layout import GATE_EPS, HEAD_LANES, REMAINDER_SCALE, SPLIT, SQUARE_LANES, InputNorm, Mixing


def in_turn(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _blocks(x: Tensor, size: int) -> Tensor:
    """[..., length] -> [..., blocks, size], padded with zeros."""
    return F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-(-x.shape[-1] // size), size))


def lane_sum(terms: Tensor, lanes: int) -> Tensor:
    # Lanes start at +0 and so never hold -0: leaving out the ones that stay empty changes no bit.
    lanes = min(lanes, triton.next_power_of_2(terms.shape[-1]))
    return eager.row_sum(in_turn(_blocks(terms, lanes).unbind(-2)) + 0.0)


def weighted_sum(streams: Tensor, gates: Tensor) -> Tensor:
    """fp32 Σ_i gates[..., i] · streams[..., i, :]."""
    return in_turn((gates[..., None] * streams).unbind(-2))


def reciprocal(x: Tensor) -> Tensor:
    root = eager.rsqrt(x)
    return root * root


def softmax(x: Tensor) -> Tensor:
    powers = eager.exp(x - x.amax(-1, keepdim=True))
    return powers * reciprocal(eager.row_sum(powers)[..., None])


def normalize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over its sum plus ε, and the factor that took."""
    factor = reciprocal(eager.row_sum(matrix)[..., None] + GATE_EPS)
    return matrix * factor, factor


def sinkhorn_steps(weights: Tensor, iterations: int) -> list[tuple[Tensor, Tensor]]:
    """Each normalisation of a softmax [rows, n, n]. Every other one is of the columns, and is held transposed."""
    steps = [normalize((weights + GATE_EPS).mT)]
    for _ in range(2 * iterations - 2):
        steps.append(normalize(steps[-1][0].mT))
    return steps


def scaled_logits(logits: Tensor, mixing: Mixing, count: int) -> list[Tensor]:
    """s · m + b for each of the scales."""
    sizes = [count, count, count * count][: len(mixing.scales)]
    groups = zip(logits[:, :-1].split(sizes, 1), mixing.scales, mixing.bias.split(sizes), strict=True)
    return [values * scale + bias for values, scale, bias in groups]


def _logits(products: Tensor, squares: Tensor, mixing: Mixing) -> Tensor:
    inverse_rms = eager.rsqrt(squares * (1.0 / mixing.weight.shape[1]) + mixing.eps)
    return torch.cat([products * inverse_rms, inverse_rms], 1)


def _project(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """W x and Σx². A tensor core takes W as its rounding to x's dtype plus the rounded remainder."""
    pieces, weights = _blocks(x, SPLIT).transpose(0, 1), _blocks(weight, SPLIT).permute(1, 2, 0)
    rounded = weights.to(x.dtype)
    remainder = ((weights - rounded) * REMAINDER_SCALE).to(x.dtype)
    products = eager.dot(pieces, rounded) + eager.dot(pieces, remainder) * (1.0 / REMAINDER_SCALE)
    values = pieces.float()
    squares = lane_sum(values * values, SQUARE_LANES)
    return in_turn(products) + 0.0, in_turn(squares)[:, None]


def pre_reference(
    streams: Tensor, mixing: Mixing, norm: InputNorm, iterations: int, keep_collapsed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The sublayer's normed input, mix, logits and, for the backward, that input before its norm."""
    _, count, width = streams.shape
    logits = _logits(*_project(streams.flatten(1), mixing.weight), mixing)
    pre, post, residual = scaled_logits(logits, mixing, count)
    collapsed = weighted_sum(streams, eager.sigmoid(pre) + GATE_EPS).to(streams.dtype)
    normed = norm_forward_reference(collapsed, None, norm.weight, width, norm.eps, False, norm.zero_centered)
    matrix = sinkhorn_steps(softmax(residual.unflatten(1, (count, count))), iterations)[-1][0].mT
    mix = torch.cat([eager.sigmoid(post) * 2.0, matrix.flatten(1)], 1)
    return normed, mix, logits, collapsed if keep_collapsed else None


def post_reference(streams: Tensor, update: Tensor, mix: Tensor, out: Tensor) -> None:
    """out_j <- Σ_i C_ij streams_i + post_j · update. `out` may be `streams`."""
    count = streams.shape[1]
    post, matrix = mix[:, :count], mix[:, count:].unflatten(1, (count, count))
    out.copy_(weighted_sum(streams[:, None], matrix.mT) + post[..., None] * update[:, None])


def head_reference(streams: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor]:
    """The collapsed rows, and logits."""
    x = streams.flatten(1).float()[:, None]
    logits = _logits(lane_sum(x * mixing.weight, HEAD_LANES), lane_sum(x * x, HEAD_LANES), mixing)
    [gates] = scaled_logits(logits, mixing, streams.shape[1])
    return weighted_sum(streams, eager.sigmoid(gates) + GATE_EPS).to(streams.dtype), logits


def total_reference(streams: Tensor, factor: float) -> Tensor:
    """factor · Σ_i streams_i."""
    return (in_turn(streams.float().unbind(1)) * factor).to(streams.dtype)
