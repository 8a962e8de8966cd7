"""Both scans, with the copies left to two warps of their own, so that the warp group only follows the state's chain."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from ...arithmetic import group
from ...arithmetic.group import across, add_product, product, result
from ...segments.kernel import first_span, prefill_part
from .. import chunk, lane
from ..chunk import BLOCK_ROWS, VALUE_TILE


@gluon.jit
def describe(
    x: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr, STRIDE: gl.constexpr, tiles: gl.shared_memory_descriptor
) -> tma.tensor_descriptor:
    """The copy engine gives zeros past the last row, so no foreign row is ever read."""
    ROWS: gl.constexpr = tiles.shape[1]
    return tma.make_tensor_descriptor(x, [gl.maximum(rows, 1), WIDTH], [STRIDE, 1], [ROWS, WIDTH], tiles.layout)


@gluon.jit
def load_chunks(
    sources: gl.tuple,
    stages: gl.tuple,
    signals: gl.tuple,
    count: gl.tensor,
    chunks: gl.tensor,
    S: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> None:
    R: gl.constexpr = S.chunk_rows
    K: gl.constexpr = S.key_dim
    TERMS: gl.constexpr = S.terms
    PER_TOKEN: gl.constexpr = 1 if BACKWARD else S.householder
    queries, keys, values, solves, scores, factors = stages
    STAGES: gl.constexpr = keys.shape[0]
    BYTES: gl.constexpr = (
        2 * (queries.numel + keys.numel + values.numel + solves.numel + scores.numel) + 4 * factors.numel
    ) // STAGES
    q = describe(sources[0], count, K, S.groups * K, queries)
    k = describe(sources[1], count * S.householder, K, S.groups * K, keys)
    v = describe(sources[2], count * PER_TOKEN, VALUE_TILE, S.heads * S.value_dim, values)
    solve = describe(sources[3], chunks * (TERMS * R), R, R, solves)
    score = describe(sources[4], chunks * S.query_tile, R, R, scores)
    factor = tma.make_tensor_descriptor(sources[5], [gl.maximum(chunks, 1) * (4 * R)], [1], [4 * R], factors.layout)
    for turn in range(chunks):
        index, stage = chunks - 1 - turn if BACKWARD else turn, turn % STAGES
        first, loaded = index * S.chunk_tokens, signals[0].index(stage)
        group.wait(signals[1], turn - STAGES)
        mbarrier.expect(loaded, BYTES)
        # A tile's last rows can be the next chunk's first. They meet only exact zeros of the mixing.
        tma.async_copy_global_to_shared(k, [first * S.householder, 0], loaded, keys.index(stage))
        tma.async_copy_global_to_shared(q, [first, 0], loaded, queries.index(stage))
        tma.async_copy_global_to_shared(v, [first * PER_TOKEN, 0], loaded, values.index(stage))
        for term in gl.static_range(TERMS):
            tma.async_copy_global_to_shared(
                solve, [(index * TERMS + term) * R, 0], loaded, solves.index(stage * TERMS + term)
            )
        tma.async_copy_global_to_shared(score, [index * S.query_tile, 0], loaded, scores.index(stage))
        tma.async_copy_global_to_shared(factor, [index * (4 * R)], loaded, factors.index(stage))


@gluon.jit
def store_chunks(
    out: gl.tensor | None,
    saved_states: gl.tensor | None,
    saved_residuals: gl.tensor | None,
    slots: gl.tuple,
    signals: gl.tuple,
    count: gl.tensor,
    chunks: gl.tensor,
    S: gl.constexpr,
) -> None:
    """Without `out`, the scan is the backward one."""
    CHANNELS: gl.constexpr = S.value_dim
    K: gl.constexpr = S.key_dim
    outputs = slots[0]
    if saved_states is not None:
        residuals, states = slots[1], slots[2]
        kept_states = describe(saved_states, (chunks // 2 - 1) * CHANNELS + VALUE_TILE, K, K, states)
        kept_residuals = describe(saved_residuals, chunks * S.chunk_rows, VALUE_TILE, CHANNELS, residuals)
    for turn in range(chunks):
        index, slot = chunks - 1 - turn if out is None else turn, turn % signals[2].shape[0]
        group.wait(signals[1], turn)
        if saved_states is not None:
            tma.async_copy_shared_to_global(kept_residuals, [index * S.chunk_rows, 0], residuals.index(slot))
            if turn % 2 == 0:
                tma.async_copy_shared_to_global(kept_states, [index // 2 * CHANNELS, 0], states.index(slot // 2))
        if out is not None:
            token, channel = group.wide_axes(outputs.index(slot))
            live = token < gl.minimum(count - index * S.chunk_tokens, S.chunk_tokens)
            tile = outputs.index(slot).load(token.type.layout)
            gl.store(out + (token * (S.heads * CHANNELS) + channel), tile, live)
            out += S.chunk_tokens * S.heads * CHANNELS
        if saved_states is not None:
            tma.store_wait(0)
        group.release(signals[2], turn)


@gluon.jit
def finish(outputs: gl.tensor | None, slots: gl.tuple, signals: gl.tuple, turn: gl.tensor) -> None:
    """Hand over the results of a chunk, and its stage."""
    if outputs is not None:
        slots[0].index((turn + signals[2].shape[0]) % signals[2].shape[0]).permute((1, 0)).store(outputs)
    if len(slots) > 1:  # the copy engine will read them
        group.signal(signals[1], turn)
    else:
        group.release(signals[1], turn)


@gluon.jit
def follow(
    state: gl.tensor,
    stages: gl.tuple,
    slots: gl.tuple,
    signals: gl.tuple,
    chunks: gl.tensor,
    S: gl.constexpr,
    SAVE: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> gl.tensor:
    """A chunk is finished during a product of the next: the last, which is longest, unless a fence must wait for it."""
    R: gl.constexpr = S.chunk_rows
    T: gl.constexpr = S.query_tile
    TERMS: gl.constexpr = S.terms
    dtype: gl.constexpr = stages[1].dtype
    outputs = None if BACKWARD else gl.zeros((VALUE_TILE, T), dtype, result(T))
    for first in range(0, chunks, 2):
        state = warpgroup_mma_wait(0, [state])  # nothing is in flight, but ptxas does not see that across the loop
        for second in gl.static_range(2):
            turn = first + second
            stage, slot = turn % stages[1].shape[0], turn % signals[2].shape[0]
            queries, keys, values = (
                stages[0].index(stage),
                stages[1].index(stage),
                stages[2].index(stage).permute((1, 0)),
            )
            scores, factors = stages[4].index(stage), stages[5].index(stage)
            rounded = state.to(dtype)
            group.wait(signals[0], turn)
            predicted = product(rounded, keys.permute((1, 0)))
            if SAVE:
                finish(outputs, slots, signals, turn - 1)
            read, write = across(factors.slice(0, R), result(R)), across(factors.slice(R, R), result(R))
            token_fade = across(factors.slice(2 * R, T), result(T))
            state *= across(factors.slice(3 * R, 1), result(S.key_dim))
            if BACKWARD:
                outs = values.load(result(T))
                asks = (outs.to(gl.float32) * token_fade).to(dtype)
                direct = add_product(outs, scores, warpgroup_mma_wait(0, [predicted]) * read)
                advanced = add_product(asks, queries, state)
                errors = warpgroup_mma_wait(1, [direct]).to(dtype)
            else:
                targets, advanced = values.load(result(R)).to(gl.float32), state
                errors = (targets - warpgroup_mma_wait(0, [predicted]) * read).to(dtype)
            solves = [
                stages[3].index(stage * TERMS + term).permute((0, 1) if BACKWARD else (1, 0)) for term in (0, TERMS - 1)
            ]
            pending = product(errors, solves[0])
            if TERMS == 2:
                pending = add_product(errors, solves[1], pending)
            if not BACKWARD:
                recalled = product(rounded, queries.permute((1, 0)))
            if SAVE:
                group.wait(signals[2], turn - signals[2].shape[0])
            if SAVE and second == 0:
                slots[2].index(slot // 2).store(rounded)
            residuals = warpgroup_mma_wait(0 if BACKWARD else 1, [pending])
            updates = chunk.terms(residuals * write, dtype, S.precise)
            for term in gl.static_range(TERMS):
                advanced = add_product(updates[term], keys, advanced)
            if not BACKWARD:
                faded = warpgroup_mma_wait(TERMS, [recalled]) * token_fade
                answers = add_product(residuals.to(dtype), scores.permute((1, 0)), faded)
            if SAVE:
                slots[1].index(slot).permute((1, 0)).store(residuals.to(dtype))
            else:
                finish(outputs, slots, signals, turn - 1)
                group.wait(signals[2], turn - signals[2].shape[0])
            if BACKWARD:
                state = warpgroup_mma_wait(0, [advanced])
            else:
                state, answers = warpgroup_mma_wait(0, [advanced, answers])
                outputs = answers.to(dtype)
    finish(outputs, slots, signals, chunks - 1)
    return state


@gluon.jit
def scan_head(
    initial: gl.tensor | None,
    final: gl.tensor | None,
    rounded_final: gl.tensor | None,
    known: gl.tensor,
    moves: gl.tensor,
    home: gl.tensor,
    stages: gl.tuple,
    slots: gl.tuple,
    signals: gl.tuple,
    chunks: gl.tensor,
    S: gl.constexpr,
    SAVE: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> None:
    K: gl.constexpr = S.key_dim
    channel, key = group.axes(VALUE_TILE, K, result(K))
    state = gl.zeros((VALUE_TILE, K), gl.float32, result(K))
    if initial is not None:
        state = gl.load(initial + home + (channel * K + key), known, 0.0)
    state = follow(state, stages, slots, signals, chunks, S, SAVE, BACKWARD)
    if final is not None:
        gl.store(final + home + (channel * K + key), state, moves)
    if rounded_final is not None:
        gl.store(rounded_final + home + (channel * K + key), state, moves)


@gluon.jit(do_not_specialize=["block_count", "max_step"])
def group_scan_kernel(
    segments: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    solves: gl.tensor,
    scores: gl.tensor,
    factors: gl.tensor,
    out: gl.tensor | None,
    initial: gl.tensor | None,
    final: gl.tensor | None,
    rounded_final: gl.tensor | None,
    saved_states: gl.tensor | None,
    saved_residuals: gl.tensor | None,
    block_count: gl.tensor,
    max_step: gl.tensor,
    S: gl.constexpr,
    STAGES: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """`scan_kernel`. Without `out` it is `reverse_scan_kernel`: v is the output's gradient, and all else gradients."""
    R: gl.constexpr = S.chunk_rows
    K: gl.constexpr = S.key_dim
    T: gl.constexpr = S.query_tile
    BACKWARD: gl.constexpr = out is None
    SAVE: gl.constexpr = saved_states is not None
    dtype: gl.constexpr = k.dtype.element_ty
    segment, head, channel = lane.locate(S)
    start, count, slot, position = prefill_part(segments, segment, max_step, S.chunk_tokens)
    known, moves = count >= 0, count >= 0
    if rounded_final is not None:
        if count == 0:
            return
        known, moves = position > 0, count >= S.chunk_tokens
    block = head.to(gl.int64) * block_count + first_span(start, segment, S.block_tokens)
    chunks, member = tl.cdiv(count, S.block_tokens) * S.block_chunks, head // S.group_heads
    sources = (
        q + (start * S.groups + member) * K,
        k + (start * S.householder * S.groups + member) * K,
        v + (start * (1 if BACKWARD else S.householder) * S.heads + head) * S.value_dim + channel,
        solves + block * (S.terms * BLOCK_ROWS * R),
        scores + block * (S.block_chunks * T * R),
        factors + block * (4 * BLOCK_ROWS),
    )
    stages = (
        group.tiles(STAGES, T, K, dtype),
        group.tiles(STAGES, R, K, dtype),
        group.tiles(STAGES, T if BACKWARD else R, VALUE_TILE, dtype),
        group.tiles(STAGES * S.terms, R, R, dtype),
        group.tiles(STAGES, T, R, dtype),
        gl.allocate_shared_memory(gl.float32, (STAGES, 4 * R), group.VECTOR),
    )
    slots: gl.tuple = (group.tiles(SLOTS, T, VALUE_TILE, dtype),)
    if SAVE:
        slots += (group.tiles(SLOTS, R, VALUE_TILE, dtype), group.tiles(SLOTS // 2, VALUE_TILE, K, dtype))
    signals = group.barriers(STAGES), group.barriers(STAGES), group.barriers(SLOTS)  # loaded, finished, stored
    group.publish()
    if not BACKWARD:
        out += (start * S.heads + head) * S.value_dim + channel
    if SAVE:
        saved_states += (block * S.value_dim + channel) * K
        saved_residuals += block * BLOCK_ROWS * S.value_dim + channel
    home = ((slot * S.heads + head) * S.value_dim + channel) * K
    gl.warp_specialize(
        [
            (
                scan_head,
                (initial, final, rounded_final, known, moves, home, stages, slots, signals, chunks, S, SAVE, BACKWARD),
            ),
            (load_chunks, (sources, stages, signals, count, chunks, S, BACKWARD)),
            (store_chunks, (out, saved_states, saved_residuals, slots, signals, count, chunks, S)),
        ],
        [1, 1],
        [48, 48],
    )
