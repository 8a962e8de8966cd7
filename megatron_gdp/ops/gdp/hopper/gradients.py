"""`pair_gradients` and `state_gradients` as two warp groups of one kernel, so that their inputs are read once.

A program stays on its multiprocessor and takes one block and group after another, while other warps fetch and store.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    mma_v2,
    tma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...arithmetic import group
from ...arithmetic.group import across, add_product, down, product, result
from ...arithmetic.launch import launch
from ...segments.kernel import load_span
from .. import block, chunk, layout
from ..block import MARKS
from ..chunk import BLOCK_ROWS, VALUE_TILE
from ..layout import Geometry, Saved, Stream

STAGES = gl.constexpr(2)
LOADED, PAIRED, DONE, FREED, BLOCK_LOADED, BLOCK_DONE, BLOCK_FREED = map(gl.constexpr, range(7))
SLICE = gl.constexpr(16)


@gluon.jit
def next_span(blocks: gl.tensor, job: gl.tensor, jobs: gl.tensor, S: gl.constexpr) -> gl.tuple:
    start, count, _ = load_span(blocks, gl.minimum(job, jobs - 1) // S.groups)
    return start, count


@gluon.jit
def move(
    x: gl.tensor,
    tile: gl.shared_memory_descriptor,
    count: gl.tensor,
    S: gl.constexpr,
    KEYS: gl.constexpr,
    OUT: gl.constexpr,
) -> None:
    """Start fetching the block's queries or KEYS from `x`, or store their gradients OUT to it."""
    ROWS: gl.constexpr = tile.shape[0]
    for first in gl.static_range(0, ROWS, SLICE):
        part = tile.slice(first, SLICE)
        row, key = group.wide_axes(part)
        row += group.afresh(count * 0 + first)
        live = row < count
        if KEYS:
            row, live, _ = block.place_of(row, count, S)
        if OUT:
            gl.store(x + (row * (S.groups * S.key_dim) + key), part.load(key.type.layout), live)
        else:
            async_copy.async_copy_global_to_shared(part, x + (row * (S.groups * S.key_dim) + key), live)


@gluon.jit
def move_both(
    q: gl.tensor,
    k: gl.tensor,
    shared: gl.tuple,
    turn: gl.tensor,
    span: gl.tuple,
    job: gl.tensor,
    S: gl.constexpr,
    OUT: gl.constexpr,
) -> None:
    start, count = span
    move(q + (start * S.groups + job % S.groups) * S.key_dim, shared[0].index(turn % 2), count, S, False, OUT)
    move(
        k + (start * S.householder * S.groups + job % S.groups) * S.key_dim,
        shared[1].index(turn % 2),
        count,
        S,
        True,
        OUT,
    )


@gluon.jit
def fetch(
    blocks: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    sources: gl.tuple,
    stages: gl.tuple,
    shared: gl.tuple,
    signals: gl.tuple,
    block_count: gl.tensor,
    S: gl.constexpr,
) -> None:
    BYTES: gl.constexpr = (4 * (stages[0].numel + stages[2].numel + stages[5].numel) + 2 * stages[4].numel) // STAGES
    jobs, turn = block_count * S.groups, 0
    following = next_span(blocks, gl.program_id(0), jobs, S)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        start, count = following
        following = next_span(blocks, job + gl.num_programs(0), jobs, S)
        if count > 0:
            group.wait(signals[BLOCK_FREED], turn - 2)
            move_both(q, k, shared, turn, (start, count), job, S, False)
            async_copy.mbarrier_arrive(signals[BLOCK_LOADED].index(turn % 2))
            group.release(signals[BLOCK_LOADED], turn)
            for member in range(S.group_heads):
                head, piece = job % S.groups * S.group_heads + member, turn * S.group_heads + member
                at, stage = head * block_count + job // S.groups, piece % STAGES
                loaded = signals[LOADED].index(stage)
                group.wait(signals[FREED], piece - STAGES)
                mbarrier.expect(loaded, BYTES)
                for source in gl.static_range(4):
                    tma.async_copy_global_to_shared(sources[source], [at * 64, 0], loaded, stages[source].index(stage))
                corner = [start.to(gl.int32), head * VALUE_TILE]
                tma.async_copy_global_to_shared(sources[4], corner, loaded, stages[4].index(stage))
                for mark in gl.static_range(MARKS):
                    marks = stages[5].index(stage * MARKS + mark)
                    tma.async_copy_global_to_shared(sources[5], [(at * MARKS + mark) * BLOCK_ROWS], loaded, marks)
            turn += 1


@gluon.jit
def mark(
    stages: gl.tuple, stage: gl.tensor, MARK: gl.constexpr, COUNT: gl.constexpr = BLOCK_ROWS
) -> gl.shared_memory_descriptor:
    return stages[5].index(stage * MARKS + MARK).slice(0, COUNT)


@gluon.jit
def pairs(
    blocks: gl.tensor,
    v_grad: gl.tensor,
    beta_grad: gl.tensor,
    stages: gl.tuple,
    shared: gl.tuple,
    masks: gl.tuple,
    signals: gl.tuple,
    block_count: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    T: gl.constexpr = S.block_query_tile
    ROWS: gl.constexpr = result(BLOCK_ROWS)
    WIDE: gl.constexpr = group.wide(VALUE_TILE, 16, 4)
    TOKENS: gl.constexpr = result(T)
    dtype: gl.constexpr = stages[0].dtype
    jobs, turn = block_count * S.groups, 0
    following = next_span(blocks, gl.program_id(0), jobs, S)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        start, count = following
        following = next_span(blocks, job + gl.num_programs(0), jobs, S)
        if count > 0:
            queries, keys = shared[0].index(turn % 2), shared[1].index(turn % 2)
            group.wait(signals[BLOCK_LOADED], turn)
            fence_async_shared()
            key_products, query_products = warpgroup_mma_wait(
                0, [product(keys, keys.permute((1, 0))), product(keys, queries.permute((1, 0)))]
            )
            link_sum, score_sum = gl.zeros_like(key_products), gl.zeros_like(query_products)
            for member in range(S.group_heads):
                head, piece = job % S.groups * S.group_heads + member, turn * S.group_heads + member
                stage, first_row = piece % STAGES, start * S.householder * S.heads + head
                residual, update = stages[2].index(stage), stages[3].index(stage)
                group.wait(signals[LOADED], piece)
                agreement = product(update, residual.permute((1, 0)))
                answers = product(residual, stages[4].index(stage).permute((1, 0)))
                row, channel = group.wide_axes(update)
                rows, live, _ = block.place_of(row, count, S)
                values = update.load(WIDE).to(gl.float32) * down(mark(stages, stage, block.BETA), WIDE)
                gl.store(v_grad + first_row * VALUE_TILE + (rows * (S.heads * VALUE_TILE) + channel), values, live)
                links, scores = warpgroup_mma_wait(0, [agreement, answers])

                row, column = group.axes(BLOCK_ROWS, BLOCK_ROWS, ROWS)
                rows, live, _ = block.place_of(gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, ROWS)), count, S)
                diagonal = gl.sum(gl.where(row == column, links, 0.0), 1)
                gl.store(beta_grad + first_row + rows * S.heads, diagonal, live)
                beta, high, low = (
                    mark(stages, stage, block.BETA),
                    mark(stages, stage, block.HIGH),
                    mark(stages, stage, block.LOW),
                )
                links *= chunk.fade_between(
                    (down(high, ROWS), down(low, ROWS)), (across(high, ROWS), across(low, ROWS))
                )
                links = gl.where(row > column, links * (-down(beta, ROWS) * across(beta, ROWS)), 0.0)
                link_sum += links
                by_reader = product((links * key_products).to(gl.bfloat16), masks[0])

                row, token = group.axes(BLOCK_ROWS, T, TOKENS)
                row_token = block.place_of(row, count, S)[2]
                later = (
                    across(mark(stages, stage, block.TOKEN_HIGH, T), TOKENS),
                    across(mark(stages, stage, block.TOKEN_LOW, T), TOKENS),
                )
                scores = (
                    scores
                    * chunk.fade_between(later, (down(high, TOKENS), down(low, TOKENS)))
                    * (down(beta, TOKENS) * scale)
                )
                scores = gl.where((token < count) & (row_token <= token), scores, 0.0)
                score_sum += scores
                by_writer = product((scores * query_products).to(gl.bfloat16), masks[1])
                if member == S.group_heads - 1:
                    shared[2].index(turn % 2).store(link_sum.to(dtype))
                    shared[3].index(turn % 2).store(score_sum.to(dtype))
                    fence_async_shared()
                readers, writers = warpgroup_mma_wait(0, [by_reader, by_writer])
                stages[6].index(stage).store(gl.where(token <= row_token, readers, writers).to(gl.bfloat16))
                group.release(signals[PAIRED], piece)
            turn += 1


@gluon.jit
def states(
    blocks: gl.tensor,
    stages: gl.tuple,
    shared: gl.tuple,
    masks: gl.tuple,
    signals: gl.tuple,
    block_count: gl.tensor,
    S: gl.constexpr,
) -> None:
    T: gl.constexpr = S.block_query_tile
    K: gl.constexpr = S.key_dim
    ROWS: gl.constexpr = result(VALUE_TILE)
    TOKENS: gl.constexpr = result(T)
    dtype: gl.constexpr = stages[0].dtype
    asks = gl.allocate_shared_memory(dtype, (VALUE_TILE, T), group.swizzled(T))
    jobs, turn = block_count * S.groups, 0
    following = next_span(blocks, gl.program_id(0), jobs, S)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        count = following[1]
        following = next_span(blocks, job + gl.num_programs(0), jobs, S)
        if count > 0:
            queries, keys = shared[0].index(turn % 2), shared[1].index(turn % 2)
            group.wait(signals[BLOCK_LOADED], turn)
            fence_async_shared()
            key_sum, query_sum = gl.zeros((BLOCK_ROWS, K), gl.float32, result(K)), gl.zeros((K, T), gl.float32, TOKENS)
            for member in range(S.group_heads):
                piece = turn * S.group_heads + member
                stage = piece % STAGES
                state, state_grad = stages[0].index(stage), stages[1].index(stage)
                group.wait(signals[LOADED], piece)
                overlaps, recalls = product(state, state_grad.permute((1, 0))), product(state, queries.permute((1, 0)))
                row, token = group.axes(BLOCK_ROWS, T, TOKENS)
                ask = stages[4].index(stage).permute((1, 0)).load(TOKENS).to(gl.float32)
                ask = gl.where(token < count, ask * across(mark(stages, stage, block.ASK, T), TOKENS), 0.0)
                asks.store(ask.to(dtype))
                group.publish()
                reaches = product(keys, state.permute((1, 0)))
                overlap, recalled = warpgroup_mma_wait(1, [overlaps, recalls])
                channel, column = group.axes(VALUE_TILE, VALUE_TILE, ROWS)
                carried = gl.sum(gl.where(channel == column, overlap, 0.0), 1)[:, None] * down(
                    mark(stages, stage, block.TOTAL), ROWS
                )
                carried, _ = gl.broadcast(gl.convert_layout(carried, TOKENS, assert_trivial=True), ask)
                by_channel = add_product((ask * recalled).to(gl.bfloat16), masks[1], carried)
                asked = add_product(state.permute((1, 0)), asks, query_sum)

                scaled = stages[3].index(stage).load(ROWS).to(gl.float32) * down(mark(stages, stage, block.READ), ROWS)
                reached = (scaled * warpgroup_mma_wait(2, [reaches])).to(gl.bfloat16)
                read = scaled.to(dtype)
                reaches = product(keys, state_grad.permute((1, 0)))
                by_reader, summed = product(reached, masks[2]), add_product(read, state, key_sum)
                reached, channels, query_sum, readers, key_sum = warpgroup_mma_wait(
                    0, [reaches, by_channel, asked, by_reader, summed]
                )
                scaled = stages[2].index(stage).load(ROWS).to(gl.float32) * down(mark(stages, stage, block.WRITE), ROWS)
                by_writer = product((scaled * reached).to(gl.bfloat16), masks[2])
                summed = add_product(scaled.to(dtype), state_grad, key_sum)
                writers = warpgroup_mma_wait(1, [by_writer])
                row_token = block.place_of(row, count, S)[2]
                stages[7].index(stage).store(
                    (gl.where(token <= row_token, readers, writers) + channels).to(gl.bfloat16)
                )
                key_sum = warpgroup_mma_wait(0, [summed])
                group.wait(signals[PAIRED], piece)
                group.release(signals[DONE], piece)
            links, scores = shared[2].index(turn % 2), shared[3].index(turn % 2)
            summed = add_product(
                scores, queries, add_product(links.permute((1, 0)), keys, add_product(links, keys, key_sum))
            )
            key_sum, query_sum = warpgroup_mma_wait(0, [summed, add_product(keys.permute((1, 0)), scores, query_sum)])
            gl.thread_barrier()
            keys.store(key_sum.to(dtype))
            queries.permute((1, 0)).store(query_sum.to(dtype))
            group.release(signals[BLOCK_DONE], turn)
            turn += 1


@gluon.jit
def drain(
    blocks: gl.tensor,
    q_grad: gl.tensor,
    k_grad: gl.tensor,
    g_grad: gl.tensor,
    stages: gl.tuple,
    shared: gl.tuple,
    signals: gl.tuple,
    block_count: gl.tensor,
    S: gl.constexpr,
) -> None:
    T: gl.constexpr = S.block_query_tile
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [16, 8])
    ones = gl.full((16, BLOCK_ROWS), 1.0, gl.float32, gl.DotOperandLayout(0, SUMS, 2)).to(gl.bfloat16)
    row, token = group.axes(16, T, SUMS)
    jobs, turn = block_count * S.groups, 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        start, count = next_span(blocks, job, jobs, S)
        if count > 0:
            for member in range(S.group_heads):
                head, piece = job % S.groups * S.group_heads + member, turn * S.group_heads + member
                group.wait(signals[DONE], piece)
                total = gl.zeros((16, T), gl.float32, SUMS)
                for side in gl.static_range(6, 8):
                    total = mma_v2(
                        ones, stages[side].index(piece % STAGES).load(gl.DotOperandLayout(1, SUMS, 2)), total
                    )
                group.release(signals[FREED], piece)
                gl.store(
                    g_grad + start * S.heads + head + (token * S.heads + row * 0), total, (row == 0) & (token < count)
                )
            group.wait(signals[BLOCK_DONE], turn)
            move_both(q_grad, k_grad, shared, turn, (start, count), job, S, True)
            group.release(signals[BLOCK_FREED], turn)
            turn += 1


@gluon.jit
def indicator(condition: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        gl.bfloat16, condition.shape, group.swizzled(condition.shape[1]), block.indicator(condition)
    )


@gluon.jit(do_not_specialize=["block_count"])
def group_gradients_kernel(
    blocks: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    saved_states: tma.tensor_descriptor,
    state_grads: tma.tensor_descriptor,
    residuals: tma.tensor_descriptor,
    update_grads: tma.tensor_descriptor,
    out_grad: tma.tensor_descriptor,
    marks: tma.tensor_descriptor,
    grads: gl.tuple,
    block_count: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    T: gl.constexpr = S.block_query_tile
    K: gl.constexpr = S.key_dim
    dtype: gl.constexpr = k.dtype.element_ty
    sources = saved_states, state_grads, residuals, update_grads, out_grad, marks
    stages = (
        group.tiles(STAGES, VALUE_TILE, K, dtype),
        group.tiles(STAGES, VALUE_TILE, K, dtype),
        group.tiles(STAGES, BLOCK_ROWS, VALUE_TILE, dtype),
        group.tiles(STAGES, BLOCK_ROWS, VALUE_TILE, dtype),
        group.tiles(STAGES, T, VALUE_TILE, dtype),
        gl.allocate_shared_memory(gl.float32, (STAGES * MARKS, BLOCK_ROWS), group.VECTOR),
        group.tiles(STAGES, BLOCK_ROWS, T, gl.bfloat16),  # the pairs' shares of g's gradient
        group.tiles(STAGES, BLOCK_ROWS, T, gl.bfloat16),  # and the states'
    )
    # Queries, keys, and the gradients of k.k and k.q.
    shared = (
        group.tiles(2, T, K, dtype),
        group.tiles(2, BLOCK_ROWS, K, dtype),
        group.tiles(2, BLOCK_ROWS, BLOCK_ROWS, dtype),
        group.tiles(2, BLOCK_ROWS, T, dtype),
    )
    row, token = group.axes(BLOCK_ROWS, T, group.wide(T, 16, 4))
    later = group.axes(T, T, group.wide(T, 16, 4))[0]
    masks = indicator(block.place_of(row, 0, S)[2] < token), indicator(later >= token), indicator(row + token >= 0)
    signals = [group.barriers(2) for _ in (LOADED, PAIRED, DONE, FREED, BLOCK_LOADED, BLOCK_DONE, BLOCK_FREED)]
    group.publish()
    q_grad, k_grad, v_grad, g_grad, beta_grad = grads
    gl.warp_specialize(
        [
            (states, (blocks, stages, shared, masks, signals, block_count, S)),
            (pairs, (blocks, v_grad, beta_grad, stages, shared, masks, signals, block_count, scale, S)),
            (drain, (blocks, q_grad, k_grad, g_grad, stages, shared, signals, block_count, S)),
            (fetch, (blocks, q, k, sources, stages, shared, signals, block_count, S)),
        ],
        [4, 2, 1],
        [216, 40, 40],
    )


def describe(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [rows, columns], group.swizzled(columns))


def gradients(
    blocks: Tensor,
    stream: Stream,
    out_grad: Tensor,
    marks: Tensor,
    saved: Saved,
    saved_grads: Saved,
    grads: Stream,
    shape: Geometry,
    scale: float,
) -> None:
    kept = (saved.states, saved_grads.states, saved.residuals, saved_grads.residuals)
    sources = (
        *(describe(x.flatten(0, -2), *x.shape[-2:]) for x in kept),
        describe(out_grad.flatten(1), shape.block_query_tile, layout.VALUE_TILE),
        TensorDescriptor.from_tensor(marks.flatten(), [layout.BLOCK_ROWS], group.VECTOR.value),
    )
    processors = torch.cuda.get_device_properties(blocks.device).multi_processor_count if blocks.is_cuda else 1
    arguments = (blocks, stream.q, stream.k, *sources, tuple(grads), len(blocks), scale, shape)
    launch(
        group_gradients_kernel,
        (min(processors, len(blocks) * shape.groups),),
        *arguments,
        num_warps=4,
    )
