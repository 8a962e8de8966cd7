"""An exact eager model of fp32 products, which no tensor core takes."""

import torch
from torch import Tensor


def fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """fp32 `a * b + c`, rounded once.

    The product is exact in float64. The sum is rounded to odd there, so that rounding it again to fp32 is harmless.
    """
    product, c = a.double() * b.double(), c.double()
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    inexact = error.abs() > 0  # false for the NaN that an infinity leaves
    overshot = inexact & ((error < 0) != (total < 0))
    return ((total.view(torch.int64) - overshot.long()) | inexact.long()).view(torch.float64).float()


def fma_dot(a: Tensor, b: Tensor, accumulator: Tensor | None = None) -> Tensor:
    """`accumulator + a @ b` as one chain of fused multiply-adds per element: the twin of tl.dot on fp32 operands."""
    total = a.new_zeros(a.shape[0], b.shape[1]) if accumulator is None else accumulator
    for k in range(a.shape[1]):
        total = fused_multiply_add(a[:, k, None], b[k], total)
    return total
