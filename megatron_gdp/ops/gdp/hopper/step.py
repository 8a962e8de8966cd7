"""Decode and verify in one kernel: a warp mixes a head's chunk, then takes its state through it a slice at a time.

Drafts are fewer than a chunk's tokens, so nothing closes after an unconfirmed boundary, and only the state's rounding
has to cross one. It goes through `carried`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...arithmetic.group import afresh, wide_axes
from ...arithmetic.launch import await_inputs, launch, prefetch
from ...paths.kernel import load_node, owned
from .. import chunk, settings
from ..layout import Geometry, Memory
from ..replay import open_chunks, ring_row, stored
from . import warp
from .warp import ACROSS, DOWN, LANES, LEFT, RESULT, RIGHT

SLICE = gl.constexpr(16)  # value channels


@gluon.jit
def allocate(ROWS: gl.constexpr, WIDTH: gl.constexpr, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    """Swizzled in groups of 8 elements, which is what a product's operands and results are read in."""
    PER_LINE: gl.constexpr = 128 // dtype.primitive_bitwidth
    GROUPS: gl.constexpr = min(WIDTH // 8, PER_LINE)
    return gl.allocate_shared_memory(
        dtype, (ROWS, WIDTH), gl.SwizzledSharedLayout(8, PER_LINE // GROUPS, GROUPS, [1, 0])
    )


@gluon.jit
def fetch_slice(
    buffers: gl.tuple, sources: gl.tuple, known: gl.tensor, channel: gl.tensor, CLOSES: gl.constexpr
) -> None:
    """Start copying some channels of the values, and of the exact state or its rounding."""
    async_copy.async_copy_global_to_shared(buffers[2], sources[2] + channel, sources[3])
    row, key = wide_axes(buffers[1 - CLOSES])
    state = sources[1 - CLOSES] + channel * key.shape[1] + (row * key.shape[1] + key)
    async_copy.async_copy_global_to_shared(buffers[1 - CLOSES], state, known & (row >= 0))
    async_copy.commit_group()


@gluon.jit
def sweep(
    buffers: gl.tuple,
    sources: gl.tuple,
    known: gl.tensor,
    mixing: gl.tuple,
    out: gl.tensor,
    wanted: gl.tensor,
    after: gl.tensor,
    confirmed: gl.tensor,
    S: gl.constexpr,
    CHANNELS: gl.constexpr,
    CLOSES: gl.constexpr,
) -> None:
    """Store a chunk's outputs. If it CLOSES, store the state's rounding in `after`, and the state if `confirmed`."""
    exact, rounded, values, keys, queries = buffers
    solve, scores, read, write, token_fade, total_fade = mixing
    if CLOSES:
        write, total_fade = warp.across(write), gl.max(total_fade, 0)
    else:
        key_columns, query_columns = keys.permute((1, 0)).load(RIGHT), queries.permute((1, 0)).load(RIGHT)
    for channel in range(0, CHANNELS, SLICE):
        async_copy.wait_group(0)
        if CLOSES:
            state = exact.load(RESULT)
            start = gl.convert_layout(state.to(keys.dtype), LEFT, assert_trivial=True)
        else:
            start = rounded.load(LEFT)
        targets = values.permute((1, 0)).load(RESULT)
        if CHANNELS > SLICE and channel + SLICE < CHANNELS:
            fetch_slice(buffers, sources, known, channel + SLICE, CLOSES)
        if CLOSES:
            key_columns, query_columns = keys.permute((1, 0)).load(RIGHT), queries.permute((1, 0)).load(RIGHT)
        errors = targets.to(gl.float32) - warp.dot(start, key_columns) * read
        recalled = warp.dot(start, query_columns) * token_fade
        residuals = warp.product(warp.as_left((errors.to(keys.dtype),)), solve, gl.zeros_like(errors))
        outputs = warp.product(warp.as_left((residuals.to(keys.dtype),)), (scores,), recalled)
        gl.store(out + channel, outputs.to(keys.dtype), wanted)
        if CLOSES:
            updates = warp.as_left(chunk.terms(residuals * write, keys.dtype, S.precise))
            state = warp.product(updates, (keys.load(RIGHT),), state * total_fade)
            rounded.store(state.to(keys.dtype))
            if confirmed:
                place = gl.arange(0, SLICE, DOWN)[:, None] * S.key_dim + gl.arange(0, state.shape[1], ACROSS)[None, :]
                gl.store(sources[0] + channel * S.key_dim + place, state)
            row, key = wide_axes(rounded)
            gl.store(after + channel * S.key_dim + (row * S.key_dim + key), rounded.load(row.type.layout))


@gluon.jit
def replay(
    inputs: gl.tuple,
    states: gl.tuple,
    out: gl.tensor,
    step: gl.tuple,
    path: gl.tuple | None,
    first: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
    RING: gl.constexpr,
    CHANNELS: gl.constexpr,
) -> None:
    """Take the state through the chunk at position `first`."""
    C: gl.constexpr = S.chunk_tokens
    K: gl.constexpr = S.key_dim
    M: gl.constexpr = S.householder
    TOKENS: gl.constexpr = S.query_tile
    q, k, v, g, beta = inputs
    exact, rounded, carried = states
    position, drafts, end = step
    first = afresh(first)
    live, confirmed = gl.minimum(end - first, C), first + C <= drafts
    dtype: gl.constexpr = k.dtype.element_ty
    keys, queries, values = allocate(32, K, dtype), allocate(TOKENS, K, dtype), allocate(32, SLICE, dtype)
    buffers = allocate(SLICE, K, gl.float32), allocate(SLICE, K, dtype), values, keys, queries

    row = gl.arange(0, 32, LANES)
    place, alive = ring_row(path, first, row, S, RING), row < live * M
    g, beta = g + place // M * S.heads, beta + place * S.heads
    row, key = wide_axes(keys)
    k += ring_row(path, first, row, S, RING) * (S.groups * K) + key
    # Only the rings are fetched ahead. The state would hold up the convolution's loads.
    prefetch(gl.where(alive, g, inputs[3]))
    prefetch(gl.where(alive, beta, inputs[4]))
    for line in gl.static_range(0, K, 64):
        prefetch(inputs[1] + gl.where(alive, place, first % RING * M) * (S.groups * K) + line)
    await_inputs()
    gates = gl.load(g, alive, 0.0), gl.load(beta, alive, 0.0)
    async_copy.async_copy_global_to_shared(keys, k, row < live * M)
    token, key = wide_axes(queries)
    offset = first - position + stored(path, first, token)
    async_copy.async_copy_global_to_shared(queries, q + (offset * (S.groups * K) + key), (offset >= 0) & (token < live))
    async_copy.commit_group()
    row, channel = wide_axes(values)
    v += ring_row(path, first, row, S, RING) * (S.heads * S.value_dim) + channel
    sources = exact, gl.where(first <= drafts, rounded, carried), v, row < live * M
    closes = confirmed | (first + C < end)
    if closes:
        fetch_slice(buffers, sources, first > 0, 0, 1)
    else:
        fetch_slice(buffers, sources, first > 0, 0, 0)

    token = gl.arange(0, TOKENS, ACROSS)[None, :]
    offset = first - position + stored(path, first, token)
    wanted = (offset >= 0) & (token < live)
    if path is not None:
        wanted &= confirmed | owned(path[2], position + offset - drafts)
    out += offset * (S.heads * S.value_dim) + gl.arange(0, SLICE, DOWN)[:, None]
    async_copy.wait_group(1)
    mixing = warp.mix(keys, queries, gates[0], gates[1], live, scale, S)
    after = gl.where(confirmed, rounded, carried)
    if closes:
        sweep(buffers, sources, first > 0, mixing, out, wanted, after, confirmed, S, CHANNELS, 1)
        gl.thread_barrier()
    else:
        sweep(buffers, sources, first > 0, mixing, out, wanted, after, confirmed, S, CHANNELS, 0)


@gluon.jit(do_not_specialize=["requests", "max_step"])
def warp_step_kernel(
    segments: gl.tensor,
    paths: gl.tensor | None,
    q: gl.tensor,
    out: gl.tensor,
    memory: gl.tuple,
    carried: gl.tensor,
    requests: gl.tensor,
    max_step: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
    RING: gl.constexpr,
    CHANNELS: gl.constexpr,
    ROUNDS: gl.constexpr,
) -> None:
    """A program takes CHANNELS of one head. A tree's paths are shared among ROUNDS of them."""
    C: gl.constexpr = S.chunk_tokens
    PARTS: gl.constexpr = S.value_dim // CHANNELS
    turn, head = gl.program_id(0) // (S.heads * PARTS), gl.program_id(0) // PARTS % S.heads
    lowest, segment = gl.program_id(0) % PARTS * CHANNELS, turn if ROUNDS == 1 else turn % requests
    start, slot, base, position, drafts, end, _ = open_chunks(segments, segment, max_step, S)
    out += (start * S.heads + head) * S.value_dim + lowest
    if slot < 0 or end == position:
        await_inputs()
        for token in range(end - position):
            gl.store(out + gl.cast(token, gl.int64) * (S.heads * S.value_dim) + gl.arange(0, CHANNELS, LANES), 0.0)
        return
    exact, rounded, k, v, g, beta = memory
    group, ring, within = head // S.group_heads, slot * RING, (head * S.value_dim + lowest) * S.key_dim
    inputs = (
        q + (start * S.groups + group) * S.key_dim,
        k + (ring * S.householder * S.groups + group) * S.key_dim,
        v + (ring * S.householder * S.heads + head) * S.value_dim + lowest,
        g + ring * S.heads + head,
        beta + ring * S.householder * S.heads + head,
    )
    STATE: gl.constexpr = S.heads * S.value_dim * S.key_dim
    states = (
        exact + slot * STATE + within,
        rounded + slot * STATE + within,
        carried + turn.to(gl.int64) * STATE + within,
    )
    if RING == C:
        replay(inputs, states, out, (position, drafts, end), None, base, scale, S, RING, CHANNELS)
    elif paths is None:
        for first in range(base, end, C):
            replay(inputs, states, out, (position, drafts, end), None, first, scale, S, RING, CHANNELS)
    else:
        await_inputs()
        # Where the state is written, the first round does that as draft -1, and then takes every path.
        # No bound is carried from path to path: Triton 3.6 drops a loop's variable that only bounds an inner loop.
        opened, own_round = drafts // C * C, turn // requests
        stride = gl.where(base < opened, 1, ROUNDS)
        count = gl.where(own_round < stride, gl.maximum(end - drafts, 1), 0)
        for draft in range(own_round - (base < opened).to(gl.int32), count, stride):
            route, length, owns = load_node(paths, segment, draft)
            step, path = (position, drafts, drafts + length), (drafts, route, owns)
            stop = gl.where(draft < 0, opened, gl.where(owns != 0, drafts + length, 0))
            for first in range(gl.where(draft < 0, base, opened), stop, C):
                replay(inputs, states, out, step, path, first, scale, S, RING, CHANNELS)


def step(
    segments: Tensor,
    q: Tensor,
    out: Tensor,
    memory: Memory,
    max_step: int,
    shape: Geometry,
    scale: float,
    paths: Tensor | None = None,
) -> None:
    options = settings.warp_step(shape, len(segments), 1 if paths is None else max_step - 1)
    turns = len(segments) * options["ROUNDS"]
    carried = q.new_empty(turns, *memory.state.shape[1:]) if max_step > 1 else memory.rounded_state
    grid = (turns * shape.heads * shape.value_dim // options["CHANNELS"],)
    arguments = (segments, paths, q, out, tuple(memory), carried, len(segments), max_step, scale, shape, memory.ring)
    launch(warp_step_kernel, grid, *arguments, early=True, **options)
