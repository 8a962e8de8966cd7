"""The arithmetic that every forward kernel shares. A state is (top, mass, total); see reference.Softmax."""

import triton
import triton.language as tl

from ..arithmetic import device
from . import layout
from .tiles import load_heads, store_heads

LOWEST_TOP = tl.constexpr(layout.LOWEST_TOP)
MASS_LANES = tl.constexpr(layout.MASS_LANES)
SPLIT_PAGES = tl.constexpr(layout.SPLIT_PAGES)


@triton.jit
def begin(ROWS: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    D: tl.constexpr = S.head_tile
    top = tl.full((ROWS,), LOWEST_TOP, tl.float32)
    return top, tl.zeros((ROWS, MASS_LANES), tl.float32), tl.zeros((ROWS, D), tl.float32)


@triton.jit
def causal_scores(a: tl.tensor, b: tl.tensor, visible: tl.tensor | None) -> tl.tensor:
    scores = tl.dot(a, tl.trans(b))
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Add a page to a split's state. `scale` includes log2(e)."""
    earlier, mass, total = state
    top = tl.maximum(earlier, tl.max(scores, 1) * scale)
    fade = device.exp2(earlier - top)[:, None]
    weights = device.exp2(device.fma(scores, scale, top[:, None] * -1.0))
    folded = weights
    for _ in tl.static_range(8):
        if folded.shape[1] > MASS_LANES:
            folded = tl.sum(tl.reshape(folded, (folded.shape[0], 2, folded.shape[1] // 2)), 1)
    return top, mass * fade + folded, tl.dot(weights.to(values.dtype), values, total * fade)


@triton.jit
def close(state: tl.tuple) -> tl.tuple:
    """A split's state with one mass for each row, as `merge` takes it."""
    return state[0], device.row_sum(state[1]), state[2]


@triton.jit
def merge(merged: tl.tuple, part: tl.tuple) -> tl.tuple:
    top = tl.maximum(merged[0], part[0])
    earlier, later = device.exp2(merged[0] - top), device.exp2(part[0] - top)
    return top, merged[1] * earlier + part[1] * later, merged[2] * earlier[:, None] + part[2] * later[:, None]


@triton.jit
def finish(
    merged: tl.tuple,
    gate: tl.tuple | None,
    out: tl.tuple,
    own: tl.tuple,
    group: tl.tensor,
    member: tl.tensor,
    S: tl.constexpr,
) -> None:
    result = merged[2] * tl.div_rn(tl.full(merged[1].shape, 1.0, tl.float32), merged[1])[:, None]
    if gate is not None:
        result *= device.sigmoid(load_heads(gate, own, group, member, S).to(tl.float32))
    store_heads(out, own, group, member, result, S)
