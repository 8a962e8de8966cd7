"""What the two scans share: one program follows one sequence, head and tile of value channels through its chunks."""

import triton
import triton.language as tl
from torch import Tensor

from .chunk import BLOCK_ROWS, VALUE_TILE
from .layout import Geometry
from .prepare import load_factors


def grid(segments: Tensor, shape: Geometry) -> tuple[int]:
    return (len(segments) * shape.heads * shape.value_tiles,)


@triton.jit
def locate(S: tl.constexpr) -> tl.tuple:
    """This program's segment, head and first value channel."""
    program = tl.program_id(0)
    lane = program // S.value_tiles
    return lane // S.heads, lane % S.heads, program % S.value_tiles * VALUE_TILE


@triton.jit
def head_rows(
    x: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor_descriptor:
    """One head's rows of a sequence. The copy engine gives zeros past its end, so no foreign row is ever read."""
    base = x + (first * HEADS + head) * WIDTH
    return tl.make_tensor_descriptor(base, [tl.maximum(count, 1), WIDTH], [HEADS * WIDTH, 1], [ROWS, TILE])


@triton.jit
def own_rows(
    x: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    PER_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor_descriptor:
    """The sequence's blocks in a [blocks, PER_BLOCK, WIDTH] buffer of ours."""
    shape = [tl.maximum(blocks, 1) * PER_BLOCK, WIDTH]
    return tl.make_tensor_descriptor(x + block * (PER_BLOCK * WIDTH), shape, [WIDTH, 1], [ROWS, TILE])


@triton.jit
def open_inputs(
    q: tl.tensor, k: tl.tensor, start: tl.tensor, count: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    group, M = head // S.group_heads, S.householder
    return (
        head_rows(q, start, count, group, S.groups, S.key_dim, S.key_tile, S.query_tile),
        head_rows(k, start * M, count * M, group, S.groups, S.key_dim, S.key_tile, S.chunk_rows),
    )


@triton.jit
def open_prepared(
    solves: tl.tensor, scores: tl.tensor, factors: tl.tensor, block: tl.tensor, blocks: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    R: tl.constexpr = S.chunk_rows
    return (
        own_rows(solves, block, blocks, S.terms * BLOCK_ROWS, R, R, R),
        own_rows(scores, block, blocks, S.block_chunks * S.query_tile, R, S.query_tile, R),
        factors + block * (4 * BLOCK_ROWS),
    )


@triton.jit
def open_saved(
    states: tl.tensor, residuals: tl.tensor, block: tl.tensor, blocks: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    CHANNELS: tl.constexpr = S.value_tiles * VALUE_TILE
    return (
        own_rows(states, block, blocks, CHANNELS, S.key_tile, VALUE_TILE, S.key_tile),
        own_rows(residuals, block, blocks, BLOCK_ROWS, CHANNELS, S.chunk_rows, VALUE_TILE),
    )


@triton.jit
def load_matrices(prepared: tl.tuple, index: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The solve and the scores of chunk `index`."""
    R: tl.constexpr = S.chunk_rows
    solves, scores, _ = prepared
    solve: tl.tuple = (solves.load([index * S.terms * R, 0]),)
    if S.precise:
        solve += (solves.load([(index * S.terms + 1) * R, 0]),)
    return solve, scores.load([index * S.query_tile, 0])


@triton.jit
def fetch_factors(prepared: tl.tuple, index: tl.tensor, chunks: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The rest of the mixing of chunk `index`, or of the nearest one that exists.

    A scan that stores by descriptor fetches these a chunk ahead itself. The compiler would make them asynchronous
    copies, and the fence before each store would wait for them.
    """
    return load_factors(prepared[2] + tl.maximum(tl.minimum(index, chunks - 1), 0) * (4 * S.chunk_rows), S)
