"""The mixing of every chunk, in parallel, ahead of a scan or a step."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..segments.kernel import load_span
from . import block, chunk, settings
from .layout import BLOCK_ROWS, Geometry, Stream


class Prepared(NamedTuple):
    solves: Tensor  # [H, chunks, terms, rows, rows]
    scores: Tensor  # [H, chunks, tokens, rows]
    factors: Tensor  # [H, chunks, 4, rows]: read, write, token_fade, total_fade

    @classmethod
    def empty(cls, chunks: int, like: Tensor, shape: Geometry) -> "Prepared":
        rows = shape.chunk_rows
        return cls(
            like.new_empty(shape.heads, chunks, shape.terms, rows, rows),
            like.new_empty(shape.heads, chunks, shape.query_tile, rows),
            like.new_empty(shape.heads, chunks, 4, rows, dtype=torch.float32),
        )


@triton.jit
def mixing_at(prepared: tl.tuple, at: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Pointers to the first term of one chunk's solve, to its scores and to its factors."""
    R: tl.constexpr = S.chunk_rows
    row, token = tl.arange(0, R), tl.arange(0, S.query_tile)
    return (
        prepared[0] + at * (S.terms * R * R) + row[:, None] * R + row[None, :],
        prepared[1] + at * (S.query_tile * R) + token[:, None] * R + row[None, :],
        prepared[2] + at * (4 * R),
    )


@triton.jit
def load_factors(factors: tl.tensor, S: tl.constexpr) -> tl.tuple:
    R: tl.constexpr = S.chunk_rows
    return (
        tl.load(factors + tl.arange(0, R)),
        tl.load(factors + R + tl.arange(0, R)),
        tl.load(factors + 2 * R + tl.arange(0, S.query_tile)),
        tl.load(factors + 3 * R),
    )


@triton.jit
def store_mixing(prepared: tl.tuple, at: tl.tensor, mixing: tl.tuple, S: tl.constexpr) -> None:
    R: tl.constexpr = S.chunk_rows
    solve, score, read, write, token_fade, total_fade = mixing
    solves, scores, factors = mixing_at(prepared, at, S)
    for term in tl.static_range(len(solve)):
        tl.store(solves + term * R * R, solve[term])
    tl.store(scores, score)
    tl.store(factors + tl.arange(0, R), read)
    tl.store(factors + R + tl.arange(0, R), write)
    tl.store(factors + 2 * R + tl.arange(0, S.query_tile), token_fade)
    tl.store(factors + 3 * R, total_fade)


@triton.jit(do_not_specialize=["chunks"])
def prepare_kernel(
    blocks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    prepared: tl.tuple,
    marks: tl.tensor,
    chunks: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    CLOSED_ONLY: tl.constexpr,
) -> None:
    R: tl.constexpr = S.chunk_rows
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    earlier = index % S.block_chunks * S.chunk_tokens
    start, count, _ = load_span(blocks, index // S.block_chunks)
    if count == 0:
        return
    first, row, token, key = start + earlier, tl.arange(0, R), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    live = tl.minimum(count - earlier, S.chunk_tokens)
    q += (first * S.groups + group) * S.key_dim
    k += (first * S.householder * S.groups + group) * S.key_dim
    g += first * S.heads
    beta += first * S.householder * S.heads
    keys = chunk.load_vectors(k, row, row < live * S.householder, key, S.groups, S.key_dim)
    queries = chunk.load_vectors(q, token, token < live, key, S.groups, S.key_dim)
    gates = chunk.load_gates(g + group * S.group_heads, beta + group * S.group_heads, row, token, live, S)
    products = tl.dot(keys, tl.trans(keys)), tl.dot(queries, tl.trans(keys))
    for member in tl.range(S.group_heads, num_stages=1):
        head = group * S.group_heads + member
        following = group * S.group_heads + tl.minimum(member + 1, S.group_heads - 1)
        upcoming = chunk.load_gates(g + following, beta + following, row, token, live, S)
        mixing, strength, running = chunk.mix(
            products[0], products[1], gates, live, scale, keys.dtype, S, marks is not None
        )
        gates = upcoming
        if CLOSED_ONLY:
            closed = live == S.chunk_tokens
            mixing = mixing[:3] + (tl.where(closed, mixing[3], 0.0), mixing[4], tl.where(closed, mixing[5], 1.0))
        at = head.to(tl.int64) * chunks + index
        store_mixing(prepared, at, mixing, S)
        if marks is not None:
            block_g = g + head - earlier * S.heads
            block.store_marks(marks, at, block_g, count, earlier, strength, running, scale, S)


def empty_marks(blocks: Tensor, shape: Geometry) -> Tensor:
    return blocks.new_empty(shape.heads, len(blocks), block.MARKS.value, BLOCK_ROWS, dtype=torch.float32)


def prepare(
    blocks: Tensor,
    stream: Stream,
    shape: Geometry,
    scale: float,
    *,
    marks: Tensor | None = None,
    closed_only: bool = False,
) -> Prepared:
    """With `marks`, fill them and prepare the backward. With `closed_only`, an open chunk leaves the state as it is."""
    chunks = len(blocks) * shape.block_chunks
    prepared = Prepared.empty(chunks, stream.k, shape)
    arguments = (
        blocks,
        stream.q,
        stream.k,
        stream.g,
        stream.beta,
        tuple(prepared),
        marks,
        chunks,
        scale,
        shape,
        closed_only,
    )
    launch(prepare_kernel, (chunks * shape.groups,), *arguments, **settings.prepare(shape))
    return prepared
