"""The forward scan over prepared chunks, for training and prefill."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..segments.kernel import first_span, prefill_part
from . import chunk, lane, settings
from .hopper.scan import group_scan_kernel
from .layout import BLOCK_ROWS, VALUE_TILE, Geometry, Memory, Saved, Stream
from .prepare import load_factors, prepare


@triton.jit(do_not_specialize=["block_count", "max_step"])
def scan_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    solves: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    rounded_final: tl.tensor,
    saved_states: tl.tensor,
    saved_residuals: tl.tensor,
    block_count: tl.tensor,
    max_step: tl.tensor,
    S: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    C: tl.constexpr = S.chunk_tokens
    M: tl.constexpr = S.householder
    segment, head, channel = lane.locate(S)
    start, count, slot, position = prefill_part(segments, segment, max_step, C)
    channels, token = channel + tl.arange(0, chunk.VALUE_TILE), tl.arange(0, S.query_tile)
    offsets, inside = chunk.state_at(channels, S)
    home = (slot * S.heads + head) * (S.value_dim * S.key_dim)
    known, moves = inside, inside
    if rounded_final is not None:
        if count == 0:
            return
        known, moves = inside & (position > 0), inside & (count >= C)
    state = tl.zeros(offsets.shape, tl.float32)
    if initial is not None:
        state = tl.load(initial + home + offsets, mask=known, other=0.0)

    block, blocks = (
        head.to(tl.int64) * block_count + first_span(start, segment, S.block_tokens),
        tl.cdiv(count, S.block_tokens),
    )
    queries, keys = lane.open_inputs(q, k, start, count, head, S)
    values = lane.head_rows(v, start * M, count * M, head, S.heads, S.value_dim, chunk.VALUE_TILE, S.chunk_rows)
    prepared, chunks = lane.open_prepared(solves, scores, factors, block, blocks, S), blocks * S.block_chunks
    if saved_states is not None:
        kept_states, kept_residuals = lane.open_saved(saved_states, saved_residuals, block, blocks, S)
        upcoming = lane.fetch_factors(prepared, 0, chunks, S)
    out += (start * S.heads + head) * S.value_dim
    for index in tl.range(chunks, num_stages=STAGES):
        # A tile's last rows can be the next chunk's first. They meet only exact zeros of the mixing.
        key_tile, mixing = keys.load([index * C * M, 0]), lane.load_matrices(prepared, index, S)
        if saved_states is None:
            mixing += load_factors(prepared[2] + index * (4 * S.chunk_rows), S)
        else:
            mixing, upcoming = mixing + upcoming, lane.fetch_factors(prepared, index + 1, chunks, S)
        query_tile, value_tile = queries.load([index * C, 0]), values.load([index * C * M, channel])
        rounded = state.to(key_tile.dtype)
        residuals, outputs = chunk.read_out(rounded, key_tile, query_tile, value_tile, mixing)
        state = chunk.advance(state * mixing[5], residuals, key_tile, mixing, S)
        if saved_states is not None:
            kept_residuals.store([index * S.chunk_rows, channel], tl.trans(residuals.to(key_tile.dtype)))
            if index % S.block_chunks == 0:
                kept_states.store([channel + index // S.block_chunks * S.value_tiles * chunk.VALUE_TILE, 0], rounded)
        # Last, because the fence before a descriptor's store waits for every earlier store.
        chunk.store_outputs(out, outputs, token, token < tl.minimum(count - index * C, C), channels, S)
        out += C * S.heads * S.value_dim
    if final is not None:
        tl.store(final + home + offsets, state, mask=moves)
    if rounded_final is not None:
        tl.store(rounded_final + home + offsets, state, mask=moves)


def empty_saved(blocks: Tensor, like: Tensor, shape: Geometry) -> Saved:
    channels = shape.value_tiles * VALUE_TILE
    return Saved(
        like.new_empty(shape.heads, len(blocks), channels, shape.key_tile),
        like.new_empty(shape.heads, len(blocks), BLOCK_ROWS, channels),
    )


def launch_scan(segments: Tensor, arguments: tuple[Any, ...], shape: Geometry) -> None:
    grid = lane.grid(segments, shape)
    if settings.on_hopper(shape, segments):
        launch(group_scan_kernel, grid, segments, *arguments, shape, **settings.group_scan(shape, grid[0]))
    else:
        launch(scan_kernel, grid, segments, *arguments, shape, **settings.scan(shape))


def forward(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    initial: Tensor | None,
    shape: Geometry,
    scale: float,
    final: bool,
    save: bool,
) -> tuple[Tensor, Tensor | None, Saved | None]:
    out = stream.v.new_empty(len(stream.q), shape.heads, shape.value_dim)
    state = stream.g.new_empty(len(segments), shape.heads, shape.value_dim, shape.key_dim) if final else None
    saved = empty_saved(blocks, out, shape) if save else None
    inputs = (*stream[:3], *prepare(blocks, stream, shape, scale))
    outputs = (out, initial, state, None, *(saved or (None, None)))
    launch_scan(segments, (*inputs, *outputs, len(blocks), 0), shape)
    return out, state, saved


def prefill(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    out: Tensor,
    memory: Memory,
    max_step: int,
    shape: Geometry,
    scale: float,
    ready: Callable[[], None] = lambda: None,
) -> None:
    inputs = (*stream[:3], *prepare(blocks, stream, shape, scale, closed_only=True))
    ready()
    outputs = (out, memory.state, memory.state, memory.rounded_state, None, None)
    launch_scan(segments, (*inputs, *outputs, len(blocks), max_step), shape)
