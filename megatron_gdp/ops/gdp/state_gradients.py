"""The gradients that come from the states at a block's two ends, which complete those of q, k and g."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch, prefetch
from ..segments.kernel import load_span
from . import block, chunk, settings
from .layout import Geometry, Saved, Stream


@triton.jit(do_not_specialize=["block_count"])
def state_gradients_kernel(
    blocks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    out_grad: tl.tensor,
    marks: tl.tensor,
    states: tl.tensor,
    residuals: tl.tensor,
    state_grads: tl.tensor,
    update_grads: tl.tensor,
    link_grads: tl.tensor,
    score_grads: tl.tensor,
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    g_grad: tl.tensor,
    block_count: tl.tensor,
    S: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILE: tl.constexpr = chunk.VALUE_TILE
    STATE: tl.constexpr = S.value_tiles * TILE * S.key_tile
    ROWS: tl.constexpr = S.value_tiles * TILE * chunk.BLOCK_ROWS
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    start, count, _segment = load_span(blocks, index)
    if count == 0:
        return
    channel, token = tl.arange(0, TILE), tl.arange(0, S.block_query_tile)
    row_token = block.places(count, S)[2]
    queries, keys = block.load_inputs(q, k, start, count, group, S)
    link_pointers, score_pointers = block.pairs_at(link_grads, score_grads, S)
    link_grad, score_grad = tl.load(link_pointers), tl.load(score_pointers)
    query_sum = tl.dot(tl.trans(keys), score_grad)
    key_sum = tl.dot(score_grad, queries, tl.dot(link_grad, keys))
    ones = tl.full((TILE, token.shape[0]), 1.0, tl.float32).to(tl.bfloat16)
    g_sum = tl.zeros(token.shape, tl.float32)
    for piece in tl.range(S.group_heads * S.value_tiles, num_stages=STAGES, disable_licm=True):
        head, tile = group * S.group_heads + piece // S.value_tiles, piece % S.value_tiles
        at, channels = head.to(tl.int64) * block_count + index, channel + tile * TILE
        if STAGES == 1 and tile == 0 and piece // S.value_tiles + 1 < S.group_heads:
            prefetch(states + (at + block_count) * STATE, STATE)
            prefetch(state_grads + (at + block_count) * STATE, STATE)
            prefetch(residuals + (at + block_count) * ROWS, ROWS)
            prefetch(update_grads + (at + block_count) * ROWS, ROWS)
        offsets = channel[:, None] * S.key_tile + tl.arange(0, S.key_tile)[None, :]
        home = at * STATE + tile * (TILE * S.key_tile)
        g_pointers = g_grad + start * S.heads + head + token * S.heads
        g_sum = tl.where(tile == 0, tl.load(g_pointers, mask=(token < count) & (tile == 0), other=0.0), g_sum)
        read_factor, write_factor = block.row_mark(marks, at, block.READ), block.row_mark(marks, at, block.WRITE)
        total_fade, ask_factor = block.row_mark(marks, at, block.TOTAL), block.token_mark(marks, at, block.ASK, S)
        state, state_grad = tl.load(states + home + offsets), tl.load(state_grads + home + offsets)

        overlap = tl.where(channel[:, None] == channel[None, :], tl.dot(state, tl.trans(state_grad)), 0.0)
        carried = tl.sum(overlap, 1) * total_fade
        ask = tl.trans(block.load_out_grads(out_grad, start, count, head, channels, S)).to(tl.float32)
        ask *= ask_factor[None, :]
        by_query = (ask * tl.dot(state, tl.trans(queries))).to(tl.bfloat16)
        not_before = block.indicator(token[:, None] >= token[None, :])
        by_channel = tl.dot(by_query, not_before, tl.broadcast_to(carried[:, None], ask.shape))
        query_sum = tl.dot(tl.trans(state), ask.to(keys.dtype), query_sum)

        read = block.load_rows(update_grads, at, channels, S).to(tl.float32) * read_factor[:, None]
        by_reader = tl.dot((read * tl.dot(keys, tl.trans(state))).to(tl.bfloat16), ones)
        key_sum = tl.dot(read.to(keys.dtype), state, key_sum)

        write = block.load_rows(residuals, at, channels, S).to(tl.float32) * write_factor[:, None]
        by_writer = tl.dot((write * tl.dot(keys, tl.trans(state_grad))).to(tl.bfloat16), ones)
        key_sum = tl.dot(write.to(keys.dtype), state_grad, key_sum)

        g_sum += device.column_sum(tl.where(row_token[:, None] < token[None, :], by_writer, by_reader) + by_channel)
        tl.store(g_pointers, g_sum, mask=(token < count) & (tile == S.value_tiles - 1))
    query_place, key_place = block.inputs_at(q_grad, k_grad, start, count, group, S)
    tl.store(query_place[0], tl.trans(query_sum.to(keys.dtype)), mask=query_place[1])
    tl.store(key_place[0], key_sum, mask=key_place[1])


def state_gradients(
    blocks: Tensor,
    stream: Stream,
    out_grad: Tensor,
    marks: Tensor,
    saved: Saved,
    saved_grads: Saved,
    pairs: tuple[Tensor, Tensor],
    grads: Stream,
    shape: Geometry,
) -> None:
    """Write q and k of `grads`, and add to its g."""
    arguments = (blocks, stream.q, stream.k, out_grad, marks, *saved, *saved_grads, *pairs, grads.q, grads.k, grads.g)
    grid = (len(blocks) * shape.groups,)
    launch(state_gradients_kernel, grid, *arguments, len(blocks), shape, **settings.state_gradients(shape))
