"""Device functions that turn a block of logits [rows, columns] into gates."""

import triton
import triton.language as tl

from ..arithmetic import device
from . import layout

GATE_EPS = tl.constexpr(layout.GATE_EPS)


@triton.jit
def pick(block: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """One column, [rows, 1]. A lone row gives a scalar, which lends no register layout to the tile that it scales."""
    bits = tl.where(tl.arange(0, block.shape[1])[None, :] == COLUMN, block.to(tl.int32, bitcast=True), 0)
    picked = tl.sum(bits) if block.shape[0] == 1 else tl.sum(bits, 1, keep_dims=True)
    return picked.to(tl.float32, bitcast=True)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return device.rsqrt(squares * (1.0 / LENGTH) + eps)


@triton.jit
def scaled_logits(logits: tl.tensor, bias: tl.tensor, scales: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """s · m + b."""
    column, scale = tl.arange(0, logits.shape[1])[None, :], tl.load(scales[0])
    for group in tl.static_range(1, len(scales)):
        scale = tl.where(column < group * COUNT, scale, tl.load(scales[group]))
    return logits * scale + tl.load(bias + column, column < (COUNT if len(scales) == 1 else COUNT * (COUNT + 2)), 0.0)


@triton.jit
def pre_gates(scaled: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    gates = device.sigmoid(scaled) + GATE_EPS
    found: tl.tuple = ()
    for column in tl.static_range(COUNT):
        found += (pick(gates, column),)
    return found
