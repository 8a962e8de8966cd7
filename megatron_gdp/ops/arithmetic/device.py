"""Primitives for kernels, on fp32 values. Each has a twin of the same name in eager.py.

Besides these, a kernel may use +, -, *, comparisons, selection, casts, integer arithmetic, tl.div_rn and tl.dot.
It may not use /, tl.exp or a float tl.sum, which eager code cannot reproduce, nor `tl.dot(a, b) + c`, which the
compiler rewrites to `tl.dot(a, b, c)`.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import eager

LOG2_E = tl.constexpr(eager.LOG2_E)
SOFTPLUS_LINEAR_ABOVE = tl.constexpr(eager.SOFTPLUS_LINEAR_ABOVE)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rsqrt.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = rsqrt(1.0 + exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    gate = sigmoid(x)
    return gate * (1.0 + x * (1.0 - gate))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > SOFTPLUS_LINEAR_ABOVE, x, log1p(exp(x)))


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """[rows, n] -> [rows], by a tree of adjacent pairs, which no register layout can change."""
    for _ in tl.static_range(16):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x, 1)


@triton.jit
def column_sum(x: tl.tensor) -> tl.tensor:
    """[n, columns] -> [columns], by the same tree."""
    for _ in tl.static_range(16):
        if x.shape[0] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), 1)
    return tl.sum(x, 0)
