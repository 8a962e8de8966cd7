"""Primitives for references, on fp32 tensors. On a GPU each gives the bits of its twin in device.py.

On a CPU they use only functions that round alike in a vector's body and tail, so that a value does not depend on its
place in a tensor. Never divide by a Python number in a reference: CUDA multiplies by its reciprocal instead.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import backend
from .fma import fma_dot, fused_multiply_add
from .tensor_core import tensor_core_dot

LOG2_E = math.log2(math.e)
SOFTPLUS_LINEAR_ABOVE = 20.0
SMALLEST_NORMAL = 2.0**-126


def exp2(x: Tensor) -> Tensor:
    """2**x, with subnormal results flushed to zero."""
    power = torch.exp2(x) if x.is_cuda else torch.exp(x.clamp(min=-126.0) * math.log(2))
    return power.masked_fill(x < -126.0, 0.0)


def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x), with subnormal inputs flushed to zero."""
    return torch.rsqrt(torch.where(x.abs() < SMALLEST_NORMAL, x * 0.0, x))


def log(x: Tensor) -> Tensor:
    return torch.log(x)


def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c without rounding the product. The CPU back end rounds the sum through float64."""
    return fused_multiply_add(a, b, c) if backend.uses_kernels(a) else (a.double() * b + c).float()


def exp(x: Tensor) -> Tensor:
    return exp2(x * LOG2_E)


def sigmoid(x: Tensor) -> Tensor:
    # A squared rsqrt is within 4 ulps of a division and takes two instructions, not ten. Its input is never subnormal.
    root = torch.rsqrt(1.0 + exp2(x * -LOG2_E))
    return root * root


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def silu_slope(x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate * (1.0 + x * (1.0 - gate))


def softplus(x: Tensor) -> Tensor:
    return torch.where(x > SOFTPLUS_LINEAR_ABOVE, x, log1p(exp(x)))


def row_sum(x: Tensor) -> Tensor:
    """Sum the last axis, padded with zeros to a power of two, by a tree of adjacent pairs."""
    width = x.shape[-1]
    x = F.pad(x, (0, (1 << max(width - 1, 0).bit_length()) - width))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x[..., 0]


def column_sum(x: Tensor) -> Tensor:
    """Sum the axis before the last by the same tree."""
    return row_sum(x.mT)


def dot(a: Tensor, b: Tensor, accumulator: Tensor | None = None) -> Tensor:
    """fp32 `accumulator + a @ b` for operands [..., m, k] and [..., k, n]: the twin of tl.dot.

    The CPU back end rounds the float64 result once, which is far cheaper than modelling the hardware.
    """
    if backend.uses_kernels(a):
        return (fma_dot if a.dtype == torch.float32 else tensor_core_dot)(a, b, accumulator)
    product = a.double() @ b.double()
    # Adding zero makes every zero positive, however many masked terms there were.
    return product.add_(0.0 if accumulator is None else accumulator).float()
