"""The chunk arithmetic as device functions, shared by training, prefill and decode. reference.py has the formulas.

Whatever has a value channel has it first, so that each product feeds the next from registers.
"""

import triton
import triton.language as tl

from ..arithmetic import device
from ..arithmetic.launch import laid_out_like
from . import layout

DECAY_LIMIT = tl.constexpr(layout.DECAY_LIMIT)
DECAY_ONE = tl.constexpr(2.0**layout.DECAY_FRACTION_BITS)
LOW_RANGE = tl.constexpr(1 << 23)
LARGEST_ROUNDED_GAIN = tl.constexpr(2.0 + 2.0 * layout.ROUNDED_KEY_SLACK)
BLOCK_ROWS = tl.constexpr(layout.BLOCK_ROWS)
VALUE_TILE = tl.constexpr(layout.VALUE_TILE)


@triton.jit
def vectors_at(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, channels: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers and mask of [rows, channels], with `x` at one head of a [rows, HEADS, WIDTH] tensor."""
    return x + rows[:, None] * (HEADS * WIDTH) + channels[None, :], live[:, None] & (channels[None, :] < WIDTH)


@triton.jit
def load_vectors(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, channels: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointers, mask = vectors_at(x, rows, live, channels, HEADS, WIDTH)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_gates(
    g: tl.tensor, beta: tl.tensor, rows: tl.tensor, tokens: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """One head's g by row, g by token and beta, for a chunk of `count` tokens."""
    live = tl.arange(0, S.chunk_rows) < count * S.householder
    return (
        tl.load(g + rows // S.householder * S.heads, mask=live, other=0.0),
        tl.load(g + tokens * S.heads, mask=tl.arange(0, S.query_tile) < count, other=0.0),
        tl.load(beta + rows * S.heads, mask=live, other=0.0),
    )


@triton.jit
def fixed_point(g: tl.tensor) -> tl.tensor:
    return (tl.minimum(tl.maximum(g * device.LOG2_E, -DECAY_LIMIT), DECAY_LIMIT) * DECAY_ONE).to(tl.int64)


@triton.jit
def halves(decay: tl.tensor) -> tl.tuple:
    """A fixed-point decay as two floats whose differences are exact, so that adding those rounds just once."""
    high, low = (decay >> 23).to(tl.int32), decay.to(tl.int32) & (LOW_RANGE - 1)
    return high.to(tl.float32) * (LOW_RANGE / DECAY_ONE), low.to(tl.float32) * (1.0 / DECAY_ONE)


@triton.jit
def fade(decay: tl.tuple) -> tl.tensor:
    return device.exp2(decay[0] + decay[1])


@triton.jit
def fade_between(later: tl.tuple, earlier: tl.tuple) -> tl.tensor:
    return device.exp2((later[0] - earlier[0]) + (later[1] - earlier[1]))


@triton.jit
def down(decay: tl.tuple, matrix: tl.tensor) -> tl.tuple:
    return laid_out_like(decay[0][:, None], matrix), laid_out_like(decay[1][:, None], matrix)


@triton.jit
def across(decay: tl.tuple, matrix: tl.tensor) -> tl.tuple:
    return laid_out_like(decay[0][None, :], matrix), laid_out_like(decay[1][None, :], matrix)


@triton.jit
def terms(x: tl.tensor, dtype: tl.constexpr, PRECISE: tl.constexpr) -> tl.tuple:
    """x as one 16-bit term, or as two, the small one first."""
    high = x.to(dtype)
    if PRECISE:
        return (x - high.to(tl.float32)).to(dtype), high
    else:
        return (high,)


@triton.jit
def transposed(x: tl.tuple) -> tl.tuple:
    if len(x) == 2:
        return tl.trans(x[0]), tl.trans(x[1])
    else:
        return (tl.trans(x[0]),)


@triton.jit
def product(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    if len(a) == 2:
        total = tl.dot(a[0], b[len(b) - 1], total)
    if len(b) == 2:
        total = tl.dot(a[len(a) - 1], b[0], total)
    return tl.dot(a[len(a) - 1], b[len(b) - 1], total)


@triton.jit
def couple(left: tl.tensor, corner: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """total + left @ corner @ right"""
    reach = product(terms(left, tl.float16, PRECISE), terms(corner, tl.float16, PRECISE), tl.zeros_like(total))
    return product(terms(reach, tl.float16, PRECISE), terms(right, tl.float16, PRECISE), total)


@triton.jit
def invert_half(minus_lower: tl.tensor, live: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    row = tl.arange(0, 16)
    apart = row[:, None] ^ row[None, :]
    inverse = tl.where(apart == 0, (row[:, None] < live).to(tl.float32), tl.where(apart == 1, minus_lower, 0.0))
    for level in tl.static_range(1, 4):
        inverse = couple(inverse, tl.where(apart >> level == 1, minus_lower, 0.0), inverse, inverse, PRECISE)
    return inverse


@triton.jit
def invert(lower: tl.tensor, live: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 on the first `live` of 32 rows, by block doubling. Tiles of zeros add nothing, and are skipped."""
    left, right = tl.split(tl.permute(tl.reshape(-lower, (2, 16, 2, 16)), (1, 3, 0, 2)))
    first, corner = tl.split(left)
    first, second = invert_half(first, live, PRECISE), invert_half(tl.split(right)[1], live - 16, PRECISE)
    zeros = tl.zeros_like(corner)
    tiles = tl.join(tl.join(first, couple(second, corner, first, zeros, PRECISE)), tl.join(zeros, second))
    return tl.reshape(tl.permute(tiles, (2, 0, 3, 1)), (32, 32))


@triton.jit
def within_gain(beta: tl.tensor, length: tl.tensor) -> tl.tensor:
    gain = beta * length
    return tl.where((gain > 2.0) & (gain <= LARGEST_ROUNDED_GAIN), tl.div_rn(2.0, length), beta)


@triton.jit
def mix(
    key_products: tl.tensor,
    query_products: tl.tensor,
    gates: tl.tuple,
    count: tl.tensor,
    scale: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:
    """All of a chunk that does not depend on the state, from k.k [rows, rows] and q.k [tokens, rows].

    Returns (solve, scores, read, write, token_fade, total_fade), the beta it used and the fixed-point decay by row.
    """
    row, token = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile)
    row_g, token_g, beta = gates
    beta = tl.where(row_g != row_g, row_g, beta)
    if S.precise:
        beta = within_gain(beta, tl.sum(tl.where(row[:, None] == row[None, :], key_products, 0.0), 1))
    running = tl.cumsum(fixed_point(tl.where(row % S.householder == 0, row_g, 0.0)), 0)
    by_token = fixed_point(token_g)
    row_decay, token_decay, total = halves(running), halves(tl.cumsum(by_token, 0)), halves(tl.sum(by_token, 0))
    links = key_products * fade_between(down(row_decay, key_products), across(row_decay, key_products))
    scores = query_products * fade_between(down(token_decay, query_products), across(row_decay, query_products))
    if BACKWARD:
        links, scores = links * beta[:, None], scores * scale
        read, write = fade_between(total, row_decay), -(fade(row_decay) * beta)
    else:
        links, scores = links * beta[None, :], scores * (beta * scale)[None, :]
        read, write = fade(row_decay), fade_between(total, row_decay) * beta
    inverse = invert(tl.where(row[:, None] > row[None, :], links, 0.0), count * S.householder, S.precise)
    scores = tl.where(row[None, :] // S.householder <= token[:, None], scores, 0.0).to(dtype)
    token_fade = tl.where(token < count, fade(token_decay) * scale, 0.0)
    return (terms(inverse, dtype, S.precise), scores, read, write, token_fade, fade(total)), beta, running


@triton.jit
def read_out(rounded: tl.tensor, keys: tl.tensor, queries: tl.tensor, values: tl.tensor, mixing: tl.tuple) -> tl.tuple:
    """The residuals [channels, rows] and outputs [channels, tokens] of a chunk, from its rounded start state."""
    solve, scores, read, _, token_fade, _ = mixing
    predicted = tl.dot(rounded, tl.trans(keys))
    recalled = tl.dot(rounded, tl.trans(queries))
    errors = tl.trans(values).to(tl.float32) - predicted * read[None, :]
    residuals = product((errors.to(keys.dtype),), transposed(solve), tl.zeros_like(errors))
    return residuals, tl.dot(residuals.to(keys.dtype), tl.trans(scores), recalled * token_fade[None, :])


@triton.jit
def advance(faded: tl.tensor, residuals: tl.tensor, keys: tl.tensor, mixing: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Add a chunk's updates to a state that has already decayed through it."""
    return product(terms(residuals * mixing[3][None, :], keys.dtype, S.precise), (keys,), faded)


@triton.jit
def state_at(channels: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Offsets and mask of some value channels of one head's [V, K] state."""
    key = tl.arange(0, S.key_tile)[None, :]
    return channels[:, None] * S.key_dim + key, (channels[:, None] < S.value_dim) & (key < S.key_dim)


@triton.jit
def store_outputs(
    out: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, live: tl.tensor, channels: tl.tensor, S: tl.constexpr
) -> None:
    pointers, mask = vectors_at(out, tokens, live, channels, S.heads, S.value_dim)
    tl.store(pointers, tl.trans(outputs.to(out.dtype.element_ty)), mask=mask)
