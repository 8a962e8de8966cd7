"""What the two gradient kernels share: one program takes one block of chunks and one group of heads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import chunk
from .chunk import BLOCK_ROWS, VALUE_TILE
from .layout import Geometry

# A block's marks, BLOCK_ROWS floats each: beta and the halves of the running decay, then the factors by which rows read
# the start state and write the end state, by which queries read the start state, and by which that fades in all.
MARKS = tl.constexpr(9)
BETA, HIGH, LOW, TOKEN_HIGH, TOKEN_LOW, READ, WRITE, ASK, TOTAL = map(tl.constexpr, range(MARKS.value))


@triton.jit
def place_of(row: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For some of the block's padded rows: the row of the stream, whether it is live, and its token."""
    earlier, within = row // S.chunk_rows * S.chunk_tokens, row % S.chunk_rows
    token = earlier + tl.minimum(within // S.householder, S.chunk_tokens - 1)
    return earlier * S.householder + within, (within < S.chunk_tokens * S.householder) & (token < count), token


@triton.jit
def inputs_at(
    q: tl.tensor, k: tl.tensor, start: tl.tensor, count: tl.tensor, group: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Pointers and masks of the group's queries and keys, or of their gradients."""
    rows, live, _ = place_of(tl.arange(0, BLOCK_ROWS), count, S)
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
def store_marks(
    marks: tl.tensor,
    at: tl.tensor,
    g: tl.tensor,
    count: tl.tensor,
    earlier: tl.tensor,
    beta: tl.tensor,
    running: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Fill the rows of chunk `at`, which follows `earlier` of the `count` tokens of its block, at `g`."""
    token, row = tl.arange(0, S.block_query_tile), tl.arange(0, S.chunk_rows)
    decays = chunk.fixed_point(tl.load(g + token * S.heads, mask=token < count, other=0.0))
    decay = chunk.halves(running + tl.sum(tl.where(token < earlier, decays, 0), 0))
    total, fade = chunk.halves(tl.sum(decays, 0)), chunk.fade(decay)
    marks += at // S.block_chunks * (MARKS * BLOCK_ROWS)
    by_row = marks + at % S.block_chunks * S.chunk_rows + row
    tl.store(by_row + BETA * BLOCK_ROWS, beta)
    tl.store(by_row + HIGH * BLOCK_ROWS, decay[0])
    tl.store(by_row + LOW * BLOCK_ROWS, decay[1])
    tl.store(by_row + READ * BLOCK_ROWS, -(fade * beta))
    tl.store(by_row + WRITE * BLOCK_ROWS, chunk.fade_between(total, decay) * beta)
    tl.store(by_row + TOTAL * BLOCK_ROWS, chunk.fade(total))
    by_token = marks + earlier + row // S.householder
    leads = (row % S.householder == 0) & (row < S.chunk_tokens * S.householder)
    tl.store(by_token + TOKEN_HIGH * BLOCK_ROWS, decay[0], mask=leads)
    tl.store(by_token + TOKEN_LOW * BLOCK_ROWS, decay[1], mask=leads)
    tl.store(by_token + ASK * BLOCK_ROWS, fade * scale, mask=leads)


@triton.jit
def row_mark(marks: tl.tensor, at: tl.tensor, MARK: tl.constexpr) -> tl.tensor:
    return tl.load(marks + (at.to(tl.int64) * MARKS + MARK) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))


@triton.jit
def token_mark(marks: tl.tensor, at: tl.tensor, MARK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, S.block_query_tile)
    return tl.load(
        marks + (at.to(tl.int64) * MARKS + MARK) * BLOCK_ROWS + token, mask=token < S.block_tokens, other=0.0
    )


def describe(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Tiles of a buffer of ours, with its leading axes as one."""
    return TensorDescriptor.from_tensor(x.flatten(0, -2), [rows, columns])


def describe_out_grad(out_grad: Tensor, shape: Geometry) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(out_grad, [shape.block_query_tile, 1, VALUE_TILE.value])


@triton.jit
def load_out_grads(out_grad: tl.tensor_descriptor, start: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """[channels, tokens]. Tokens past the block's last are foreign, and the caller selects them away."""
    grads = out_grad.load([start.to(tl.int32), head, tile * VALUE_TILE])
    return tl.trans(tl.reshape(grads, (grads.shape[0], VALUE_TILE)))


@triton.jit
def decay_grads_at(g_grad: tl.tensor, start: tl.tensor, count: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Pointers and mask of the block's gradients of g, as the first of the 16 equal rows of `add_rows`."""
    row, token = tl.arange(0, 16)[:, None], tl.arange(0, S.block_query_tile)[None, :]
    return g_grad + start * S.heads + head + token * S.heads + row * 0, (row == 0) & (token < count)


@triton.jit
def add_rows(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + the sum of x's rows. A product by ones crosses warps in one step, where a tree takes six."""
    return tl.dot(tl.full((16, x.shape[0]), 1.0, tl.float32).to(tl.bfloat16), x.to(tl.bfloat16), total)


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
