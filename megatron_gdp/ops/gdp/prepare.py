"""The mixing of every chunk, in parallel, ahead of a scan."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..segments.kernel import load_span
from . import chunk, settings
from .layout import BLOCK_ROWS, Geometry, Stream


class Prepared(NamedTuple):
    solves: Tensor  # [H, chunks, terms, rows, rows]
    scores: Tensor  # [H, chunks, tokens, rows]
    factors: Tensor  # [H, chunks, 4, rows]: read, write, token_fade, total_fade
    marks: Tensor | None  # backward only, [H, blocks, 3, BLOCK_ROWS]: beta and the halves of the block's running decay


@triton.jit(do_not_specialize=["block_count"])
def prepare_kernel(
    blocks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    solves: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    marks: tl.tensor,
    block_count: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    CLOSED_ONLY: tl.constexpr,
) -> None:
    R: tl.constexpr = S.chunk_rows
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    block, earlier = index // S.block_chunks, index % S.block_chunks * S.chunk_tokens
    start, count, _ = load_span(blocks, block)
    if count == 0:
        return
    first, row, token, key = start + earlier, tl.arange(0, R), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    live = tl.minimum(count - earlier, S.chunk_tokens)
    k += (first * S.householder * S.groups + group) * S.key_dim
    keys = chunk.load_vectors(k, row, row < live * S.householder, key, S.groups, S.key_dim)
    queries = chunk.load_vectors(
        q + (first * S.groups + group) * S.key_dim, token, token < live, key, S.groups, S.key_dim
    )
    g += first * S.heads
    beta += first * S.householder * S.heads
    gates = chunk.load_gates(g + group * S.group_heads, beta + group * S.group_heads, row, token, live, S)
    key_products, query_products = tl.dot(keys, tl.trans(keys)), tl.dot(queries, tl.trans(keys))
    for member in tl.range(S.group_heads, num_stages=1):
        head = group * S.group_heads + member
        following = group * S.group_heads + tl.minimum(member + 1, S.group_heads - 1)
        upcoming = chunk.load_gates(g + following, beta + following, row, token, live, S)
        mixing, strength, running = chunk.mix(
            key_products, query_products, gates, live, scale, keys.dtype, S, marks is not None
        )
        gates = upcoming
        solve, score, read, write, token_fade, total_fade = mixing
        if CLOSED_ONLY:
            write, total_fade = (
                tl.where(live == S.chunk_tokens, write, 0.0),
                tl.where(live == S.chunk_tokens, total_fade, 1.0),
            )
        at = head.to(tl.int64) * block_count * S.block_chunks + index
        for term in tl.static_range(len(solve)):
            tl.store(solves + (at * S.terms + term) * (R * R) + row[:, None] * R + row[None, :], solve[term])
        tl.store(scores + at * (S.query_tile * R) + token[:, None] * R + row[None, :], score)
        tl.store(factors + at * 4 * R + row, read)
        tl.store(factors + at * 4 * R + R + row, write)
        tl.store(factors + at * 4 * R + 2 * R + token, token_fade)
        tl.store(factors + at * 4 * R + 3 * R, total_fade)
        if marks is not None:
            past = tl.arange(0, S.block_query_tile)
            before = tl.load(g + (past - earlier) * S.heads + head, mask=past < tl.minimum(earlier, count), other=0.0)
            high, low = chunk.halves(running + tl.sum(chunk.fixed_point(before), 0))
            mark = marks + at // S.block_chunks * 3 * chunk.BLOCK_ROWS + index % S.block_chunks * R + row
            tl.store(mark, strength)
            tl.store(mark + chunk.BLOCK_ROWS, high)
            tl.store(mark + 2 * chunk.BLOCK_ROWS, low)


def prepare(
    blocks: Tensor, stream: Stream, shape: Geometry, scale: float, *, backward: bool = False, closed_only: bool = False
) -> Prepared:
    """With `closed_only`, a part-filled chunk leaves the state as it is."""
    chunks, rows = len(blocks) * shape.block_chunks, shape.chunk_rows
    prepared = Prepared(
        stream.k.new_empty(shape.heads, chunks, shape.terms, rows, rows),
        stream.k.new_empty(shape.heads, chunks, shape.query_tile, rows),
        stream.k.new_empty(shape.heads, chunks, 4, rows, dtype=torch.float32),
        stream.g.new_empty(shape.heads, len(blocks), 3, BLOCK_ROWS) if backward else None,
    )
    arguments = (blocks, stream.q, stream.k, stream.g, stream.beta, *prepared, len(blocks), scale, shape, closed_only)
    launch(prepare_kernel, (chunks * shape.groups,), *arguments, **settings.prepare(shape))
    return prepared
