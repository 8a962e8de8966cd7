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
def weigh(earlier: tl.tensor, scores: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The top after a page, how far it fades the sums, and the page's weights, whole and folded."""
    top = tl.maximum(earlier, tl.max(scores, 1) * scale)
    fade = device.exp2(earlier - top)
    weights = device.exp2(device.fma(scores, scale, top[:, None] * -1.0))
    folded = weights
    for _ in tl.static_range(8):
        if folded.shape[1] > MASS_LANES:
            folded = tl.sum(tl.reshape(folded, (folded.shape[0], 2, folded.shape[1] // 2)), 1)
    return top, fade, weights, folded


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Add a page to a split's state. `scale` includes log2(e)."""
    earlier, mass, total = state
    top, fade, weights, folded = weigh(earlier, scores, scale)
    return top, mass * fade[:, None] + folded, tl.dot(weights.to(values.dtype), values, total * fade[:, None])


@triton.jit
def close(state: tl.tuple) -> tl.tuple:
    """A split's state with one mass for each row, as `merge` takes it."""
    return state[0], device.row_sum(state[1]), state[2]


@triton.jit
def scaled(total: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A total has a row of channels for each factor, or just one channel."""
    return total * (factor if len(total.shape) == 1 else factor[:, None])


@triton.jit
def merge(merged: tl.tuple, part: tl.tuple) -> tl.tuple:
    top = tl.maximum(merged[0], part[0])
    earlier, later = device.exp2(merged[0] - top), device.exp2(part[0] - top)
    return top, merged[1] * earlier + part[1] * later, scaled(merged[2], earlier) + scaled(part[2], later)


@triton.jit
def normalize(mass: tl.tensor, total: tl.tensor) -> tl.tensor:
    return scaled(total, tl.div_rn(1.0, mass))


@triton.jit
def logarithm(merged: tl.tuple) -> tl.tensor:
    """Of the whole mass, in base 2."""
    return merged[0] + device.log(merged[1]) * device.LOG2_E


@triton.jit
def finish(
    result: tl.tensor,
    gate: tl.tuple | None,
    out: tl.tuple,
    own: tl.tuple,
    group: tl.tensor,
    member: tl.tensor,
    S: tl.constexpr,
) -> None:
    if gate is not None:
        result *= device.sigmoid(load_heads(gate, own, group, member, S).to(tl.float32))
    store_heads(out, own, group, member, result, S)
