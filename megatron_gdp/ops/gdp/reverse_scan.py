"""The backward scan: the gradients of each row's update and of the state at each block's end."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..segments.kernel import first_span, prefill_part
from . import chunk, lane, settings
from .layout import Geometry, Saved, Stream
from .prepare import Prepared
from .scan import empty_saved, launch_scan


@triton.jit(do_not_specialize=["block_count"])
def reverse_scan_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    out_grad: tl.tensor,
    solves: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    final_grad: tl.tensor,
    initial_grad: tl.tensor,
    state_grads: tl.tensor,
    update_grads: tl.tensor,
    block_count: tl.tensor,
    S: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    C: tl.constexpr = S.chunk_tokens
    segment, head, channel = lane.locate(S)
    start, count, slot, _ = prefill_part(segments, segment, 0, C)
    offsets, inside = chunk.state_at(channel + tl.arange(0, chunk.VALUE_TILE), S)
    home = (slot * S.heads + head) * (S.value_dim * S.key_dim)
    state = tl.zeros(offsets.shape, tl.float32)
    if final_grad is not None:
        state = tl.load(final_grad + home + offsets, mask=inside, other=0.0)

    block, blocks = (
        head.to(tl.int64) * block_count + first_span(start, segment, S.block_tokens),
        tl.cdiv(count, S.block_tokens),
    )
    queries, keys = lane.open_inputs(q, k, start, count, head, S)
    out_grads = lane.head_rows(out_grad, start, count, head, S.heads, S.value_dim, chunk.VALUE_TILE, S.query_tile)
    prepared = lane.open_prepared(solves, scores, factors, block, blocks, S)
    kept_states, kept_updates = lane.open_saved(state_grads, update_grads, block, blocks, S)
    chunks = blocks * S.block_chunks
    upcoming = lane.fetch_factors(prepared, chunks - 1, chunks, S)
    for done in tl.range(chunks, num_stages=STAGES):
        index = chunks - 1 - done
        key_tile, mixing = keys.load([index * C * S.householder, 0]), lane.load_matrices(prepared, index, S) + upcoming
        upcoming = lane.fetch_factors(prepared, index - 1, chunks, S)
        query_tile, outs = queries.load([index * C, 0]), tl.trans(out_grads.load([index * C, channel]))
        solve, score, read, _write, token_fade, total_fade = mixing
        rounded = state.to(key_tile.dtype)
        direct = tl.dot(outs, score, tl.dot(rounded, tl.trans(key_tile)) * read[None, :])
        updates = chunk.product((direct.to(key_tile.dtype),), solve, tl.zeros_like(direct))
        state = tl.dot((outs.to(tl.float32) * token_fade[None, :]).to(key_tile.dtype), query_tile, state * total_fade)
        state = chunk.advance(state, updates, key_tile, mixing, S)
        kept_updates.store([index * S.chunk_rows, channel], tl.trans(updates.to(key_tile.dtype)))
        if done % S.block_chunks == 0:
            kept_states.store([channel + index // S.block_chunks * S.value_tiles * chunk.VALUE_TILE, 0], rounded)
    if initial_grad is not None:
        tl.store(initial_grad + home + offsets, state, mask=inside)


def reverse_scan(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    prepared: Prepared,
    out_grad: Tensor,
    final_grad: Tensor | None,
    initial_grad: Tensor | None,
    shape: Geometry,
) -> Saved:
    grads = empty_saved(blocks, out_grad, shape)
    inputs = (stream.q, stream.k, out_grad, *prepared)
    if settings.on_hopper(shape, segments):
        launch_scan(segments, (*inputs, None, final_grad, initial_grad, None, *grads, len(blocks), 0), shape)
    else:
        arguments = (segments, *inputs, final_grad, initial_grad, *grads, len(blocks))
        launch(reverse_scan_kernel, lane.grid(segments, shape), *arguments, shape, **settings.scan(shape))
    return grads
