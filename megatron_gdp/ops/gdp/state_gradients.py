"""The gradients that come from the states at a block's two ends, which complete those of q, k and g."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import laid_out_like, launch
from ..segments.kernel import load_span
from . import block, chunk, settings
from .layout import BLOCK_ROWS, VALUE_TILE, Geometry, Saved, Stream


@triton.jit
def through(
    state: tl.tensor, keys: tl.tensor, rows: tl.tensor, factor: tl.tensor, key_sum: tl.tensor, ones: tl.tensor
) -> tl.tuple:
    """Rows meet a state through their keys. Add that to the keys' gradients, and return each row's share of g's."""
    reached = tl.dot(keys, tl.trans(state))
    scaled = laid_out_like(rows.to(tl.float32), reached) * factor[:, None]
    share = tl.dot((scaled * reached).to(tl.bfloat16), ones)
    return tl.dot(scaled.to(keys.dtype), state, key_sum), share


@triton.jit(do_not_specialize=["block_count"])
def state_gradients_kernel(
    blocks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    out_grad: tl.tensor_descriptor,
    marks: tl.tensor,
    states: tl.tensor_descriptor,
    residuals: tl.tensor_descriptor,
    state_grads: tl.tensor_descriptor,
    update_grads: tl.tensor_descriptor,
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
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    start, count, _segment = load_span(blocks, index)
    if count == 0:
        return
    channel, token = tl.arange(0, TILE), tl.arange(0, S.block_query_tile)
    row_token = block.place_of(tl.arange(0, chunk.BLOCK_ROWS), count, S)[2]
    queries, keys = block.load_inputs(q, k, start, count, group, S)
    link_pointers, score_pointers = block.pairs_at(link_grads, score_grads, S)
    link_grad, score_grad = tl.load(link_pointers), tl.load(score_pointers)
    query_sum, key_sum = tl.zeros((keys.shape[1], token.shape[0]), tl.float32), tl.zeros(keys.shape, tl.float32)
    ones = tl.full((TILE, token.shape[0]), 1.0, tl.float32).to(tl.bfloat16)
    not_before = block.indicator(token[:, None] >= token[None, :])
    g_sum = tl.zeros((16, token.shape[0]), tl.float32)
    for piece in tl.range(S.group_heads * S.value_tiles, num_stages=STAGES, disable_licm=True):
        head, tile = group * S.group_heads + piece // S.value_tiles, piece % S.value_tiles
        at = head * block_count + index
        state_corner, rows_corner = [(at * S.value_tiles + tile) * TILE, 0], [at * chunk.BLOCK_ROWS, tile * TILE]
        state, state_grad = states.load(state_corner), state_grads.load(state_corner)
        update, residual = update_grads.load(rows_corner), residuals.load(rows_corner)
        outs = block.load_out_grads(out_grad, start, head, tile)
        g_pointers, g_mask = block.decay_grads_at(g_grad, start, count, head, S)
        g_sum = tl.where(tile == 0, tl.load(g_pointers, mask=g_mask & (tile == 0), other=0.0), g_sum)

        overlap = tl.where(channel[:, None] == channel[None, :], tl.dot(state, tl.trans(state_grad)), 0.0)
        carried = tl.sum(overlap, 1) * block.row_mark(marks, at, block.TOTAL)
        recalled = tl.dot(state, tl.trans(queries))
        ask = laid_out_like(outs.to(tl.float32), recalled) * block.token_mark(marks, at, block.ASK, S)[None, :]
        ask = tl.where(token[None, :] < count, ask, 0.0)
        carried = tl.broadcast_to(carried[:, None], ask.shape)
        by_channel = tl.dot((ask * recalled).to(tl.bfloat16), not_before, carried)
        query_sum = tl.dot(tl.trans(state), ask.to(keys.dtype), query_sum)

        key_sum, by_reader = through(state, keys, update, block.row_mark(marks, at, block.READ), key_sum, ones)
        key_sum, by_writer = through(state_grad, keys, residual, block.row_mark(marks, at, block.WRITE), key_sum, ones)
        g_sum = block.add_rows(tl.where(row_token[:, None] < token[None, :], by_writer, by_reader) + by_channel, g_sum)
        tl.store(g_pointers, g_sum, mask=g_mask & (tile == S.value_tiles - 1))
    query_sum = tl.dot(tl.trans(keys), score_grad, query_sum)
    key_sum = tl.dot(score_grad, queries, tl.dot(tl.trans(link_grad), keys, tl.dot(link_grad, keys, key_sum)))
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
    tiles = (
        descriptor
        for x in (saved, saved_grads)
        for descriptor in (
            block.describe(x.states, VALUE_TILE, shape.key_tile),
            block.describe(x.residuals, BLOCK_ROWS, VALUE_TILE),
        )
    )
    inputs = (blocks, stream.q, stream.k, block.describe_out_grad(out_grad, shape), marks, *tiles)
    arguments = (*inputs, *pairs, grads.q, grads.k, grads.g)
    grid = (len(blocks) * shape.groups,)
    launch(state_gradients_kernel, grid, *arguments, len(blocks), shape, **settings.state_gradients(shape))
