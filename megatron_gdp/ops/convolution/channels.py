"""What both directions share: a program slides a window along one span of tokens, for one tile of head vectors."""

import functools

import triton
import triton.language as tl

from ..arithmetic import device
from ..gdp import layout
from ..gdp.layout import Geometry
from .layout import Front

L2_EPS = tl.constexpr(layout.L2_EPS)


@functools.cache
def tile_counts(shape: Geometry, at: Front, tile: int) -> tuple[int, int, int]:
    """How many tiles of `tile` channels v, k and q take."""
    return (
        triton.cdiv(shape.householder * shape.heads * at.value_tile, tile),
        triton.cdiv(shape.householder * shape.groups * shape.key_tile, tile),
        triton.cdiv(shape.groups * shape.key_tile, tile),
    )


@triton.jit
def tile_channels(
    tile: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Channels and mask, [vectors, PADDED], of one tile of a section made of vectors of WIDTH."""
    vector = tile * (TILE // PADDED) + tl.arange(0, TILE // PADDED)[:, None]
    within = tl.arange(0, PADDED)[None, :]
    return vector * WIDTH + within, (vector < CHANNELS // WIDTH) & (within < WIDTH)


@triton.jit
def load_taps(weight: tl.tensor, channels: tl.tensor, inside: tl.tensor) -> tl.tuple:
    taps = tl.load(weight + channels[:, :, None] * 4 + tl.arange(0, 4), mask=inside[:, :, None], other=0.0)
    even, odd = tl.split(tl.reshape(taps, (channels.shape[0], channels.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first.to(tl.float32), second.to(tl.float32), third.to(tl.float32), fourth.to(tl.float32)


@triton.jit
def load_window(x: tl.tensor, known: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """The three rows before `x`, oldest first, of which `known` exist."""
    return (
        tl.load(x - 3 * STRIDE, mask=inside & (known >= 3), other=0.0).to(tl.float32),
        tl.load(x - 2 * STRIDE, mask=inside & (known >= 2), other=0.0).to(tl.float32),
        tl.load(x - STRIDE, mask=inside & (known >= 1), other=0.0).to(tl.float32),
    )


@triton.jit
def load_ahead(
    x: tl.tensor, first: tl.tensor, end: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr, AHEAD: tl.constexpr
) -> tl.tuple:
    """AHEAD rows from `first`, zero from `end` on. The compiler does not pipeline a loop that shifts a window."""
    rows: tl.tuple = ()
    for ahead in tl.static_range(AHEAD):
        rows += (tl.load(x + (first + ahead) * STRIDE, mask=inside & (first + ahead < end), other=0.0),)
    return rows


@triton.jit
def convolve(window: tl.tuple, newest: tl.tensor, taps: tl.tuple) -> tl.tensor:
    """Products of two 16-bit values are exact, so fusing them into the sum changes nothing."""
    return tl.fma(newest, taps[3], tl.fma(window[2], taps[2], tl.fma(window[1], taps[1], window[0] * taps[0])))


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    return device.rsqrt(device.row_sum(x * x) + L2_EPS)[:, None]


@triton.jit
def load_decay(a_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """-exp(A_log) and dt_bias: g is their first times softplus(a + their second)."""
    rate = device.exp(tl.load(a_log + head, mask=head < HEADS, other=0.0)) * -1.0
    return rate, tl.load(dt_bias + head, mask=head < HEADS, other=0.0)
