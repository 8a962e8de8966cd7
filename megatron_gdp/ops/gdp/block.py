"""What the two gradient kernels share: one program takes one block of chunks and one group of heads."""

import triton
import triton.language as tl

from . import chunk
from .chunk import BLOCK_ROWS, VALUE_TILE


@triton.jit
def places(count: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For each of the block's padded rows: its row of the stream, whether it is live, and its token."""
    row = tl.arange(0, BLOCK_ROWS)
    earlier, within = row // S.chunk_rows * S.chunk_tokens, row % S.chunk_rows
    token = earlier + tl.minimum(within // S.householder, S.chunk_tokens - 1)
    return earlier * S.householder + within, (within < S.chunk_tokens * S.householder) & (token < count), token


@triton.jit
def inputs_at(
    q: tl.tensor, k: tl.tensor, start: tl.tensor, count: tl.tensor, group: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Pointers and masks of the group's queries and keys, or of their gradients."""
    rows, live, _ = places(count, S)
    token, key = tl.arange(0, S.block_query_tile), tl.arange(0, S.key_tile)
    q += (start * S.groups + group) * S.key_dim
    k += (start * S.householder * S.groups + group) * S.key_dim
    return (
        chunk.vectors_at(q, token, token < count, key, S.groups, S.key_dim),
        chunk.vectors_at(k, rows, live, key, S.groups, S.key_dim),
    )


@triton.jit
def load_inputs(
    q: tl.tensor, k: tl.tensor, start: tl.tensor, count: tl.tensor, group: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    queries, keys = inputs_at(q, k, start, count, group, S)
    return tl.load(queries[0], mask=queries[1], other=0.0), tl.load(keys[0], mask=keys[1], other=0.0)


@triton.jit
def load_marks(marks: tl.tensor, at: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """beta by row, and the running decay by row, by token and in all."""
    row, token = tl.arange(0, BLOCK_ROWS), tl.minimum(tl.arange(0, S.block_query_tile), S.block_tokens - 1)
    token_row = token // S.chunk_tokens * S.chunk_rows + token % S.chunk_tokens * S.householder
    beta = marks + at * 3 * BLOCK_ROWS
    high, low = beta + BLOCK_ROWS, beta + 2 * BLOCK_ROWS
    return (
        tl.load(beta + row),
        (tl.load(high + row), tl.load(low + row)),
        (tl.load(high + token_row), tl.load(low + token_row)),
        (tl.load(high + BLOCK_ROWS - 1), tl.load(low + BLOCK_ROWS - 1)),
    )


@triton.jit
def load_rows(x: tl.tensor, at: tl.tensor, channels: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A tile of the block's residuals or update gradients."""
    WIDTH: tl.constexpr = S.value_tiles * VALUE_TILE
    return tl.load(x + at * (BLOCK_ROWS * WIDTH) + tl.arange(0, BLOCK_ROWS)[:, None] * WIDTH + channels[None, :])


@triton.jit
def load_out_grads(
    out_grad: tl.tensor, start: tl.tensor, count: tl.tensor, head: tl.tensor, channels: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    token = tl.arange(0, S.block_query_tile)
    out_grad += (start * S.heads + head) * S.value_dim
    return chunk.load_vectors(out_grad, token, token < count, channels, S.heads, S.value_dim)


@triton.jit
def pairs_at(link_grads: tl.tensor, score_grads: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Pointers to this program's gradients of k.k [rows, rows] and of k.q [rows, tokens]."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return (
        link_grads + row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :],
        score_grads + row * S.block_query_tile + tl.arange(0, S.block_query_tile)[None, :],
    )


@triton.jit
def indicator(condition: tl.tensor) -> tl.tensor:
    return tl.where(condition, 1.0, 0.0).to(tl.bfloat16)
