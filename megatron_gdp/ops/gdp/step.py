"""Decode and verify: replay each request's open chunk with the arithmetic of training.

One kernel mixes the chunks and a second applies them to the states. A state is written once per chunk of confirmed
tokens; across an unconfirmed boundary it is carried in registers. Both kernels start while the one before them still
runs, and read the segment table, which is older, before they wait for it.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..segments.kernel import step_part
from . import chunk, lane, settings
from .layout import Geometry, Memory
from .prepare import Prepared, load_factors, mixing_at, store_mixing


@triton.jit
def open_chunks(segments: tl.tensor, segment: tl.tensor, max_step: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """First row and slot, then as positions: the state's, the first new token's, the first draft's and the end.

    Last, whether the step goes beyond its first chunk, and so needs the fp32 state.
    """
    start, count, slot, position, settled, confirmed = step_part(segments, segment, max_step, S.chunk_tokens)
    base = settled // S.chunk_tokens * S.chunk_tokens
    crosses = (base + S.chunk_tokens <= position + confirmed) | (base + S.chunk_tokens < position + count)
    return start, slot, base, position, position + confirmed, position + count, crosses


@triton.jit
def ring_rows(first: tl.tensor, end: tl.tensor, S: tl.constexpr, RING: tl.constexpr) -> tl.tuple:
    """How many tokens the chunk that starts at position `first` has, and where its rows lie in the rings."""
    rows = (first % RING * S.householder + tl.arange(0, S.chunk_rows)) % (RING * S.householder)
    return tl.minimum(end - first, S.chunk_tokens), rows


@triton.jit
def load_replayed(
    q: tl.tensor,
    k: tl.tensor,
    request: tl.tuple,
    first: tl.tensor,
    group: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """`ring_rows`, then the chunk's new queries and all its keys."""
    M: tl.constexpr = S.householder
    start, slot, _, position, _, end, _ = request
    row, token, key = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    live, rows = ring_rows(first, end, S, RING)
    q += ((start + first - position) * S.groups + group) * S.key_dim
    k += (slot * (RING * M * S.groups) + group) * S.key_dim
    queries = chunk.load_vectors(q, token, (token >= position - first) & (token < live), key, S.groups, S.key_dim)
    return live, rows, queries, chunk.load_vectors(k, rows, row < live * M, key, S.groups, S.key_dim)


@triton.jit(do_not_specialize=["requests", "max_step"])
def mix_step_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    memory: tl.tuple,
    prepared: tl.tuple,
    requests: tl.tensor,
    max_step: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program takes HEADS heads of one chunk."""
    _states, _rounded_states, k, _v, g, beta = memory
    TEAMS: tl.constexpr = S.heads // HEADS
    index, lowest = tl.program_id(0) // TEAMS, tl.program_id(0) % TEAMS * HEADS
    request = open_chunks(segments, index % requests, max_step, S)
    _start, slot, base, position, _drafts, end, _crosses = request
    first = base + index // requests * S.chunk_tokens
    await_inputs()
    if slot < 0 or end == position or first >= end:
        return
    live, rows = ring_rows(first, end, S, RING)
    tokens = (first + tl.arange(0, S.query_tile)) % RING
    g += slot * (RING * S.heads) + lowest
    beta += slot * (RING * S.householder * S.heads) + lowest
    gates = chunk.load_gates(g, beta, rows, tokens, live, S)
    queries, keys = load_replayed(q, k, request, first, lowest // S.group_heads, S, RING)[2:]
    key_products, query_products = tl.dot(keys, tl.trans(keys)), tl.dot(queries, tl.trans(keys))
    for member in tl.range(HEADS, num_stages=1):
        following = tl.minimum(member + 1, HEADS - 1)
        upcoming = chunk.load_gates(g + following, beta + following, rows, tokens, live, S)
        mixing = chunk.mix(key_products, query_products, gates, live, scale, keys.dtype, S, False)[0]
        store_mixing(prepared, index.to(tl.int64) * S.heads + lowest + member, mixing, S)
        gates = upcoming


@triton.jit
def load_chunk(
    q: tl.tensor,
    k: tl.tensor,
    prepared: tl.tuple,
    request: tl.tuple,
    first: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """Everything but the values and the state. Those need a barrier, which no later load could cross."""
    solves, scores, factors = mixing_at(prepared, at, S)
    factors = load_factors(factors, S)
    solve: tl.tuple = (tl.load(solves),)
    if S.precise:
        solve += (tl.load(solves + S.chunk_rows * S.chunk_rows),)
    return ((solve, tl.load(scores)) + factors,) + load_replayed(q, k, request, first, head // S.group_heads, S, RING)


@triton.jit
def replay(
    rounded: tl.tensor,
    loaded: tl.tuple,
    v: tl.tensor,
    out: tl.tensor,
    new: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Store the outputs of a chunk whose first token is `new` tokens after the step's first; return its residuals."""
    mixing, live, rows, queries, keys = loaded
    row, token = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile)
    values = chunk.load_vectors(v, rows, row < live * S.householder, channels, S.heads, S.value_dim)
    residuals, outputs = chunk.read_out(rounded, keys, queries, values, mixing)
    chunk.store_outputs(out, outputs, new + token, (new + token >= 0) & (token < live), channels, S)
    return residuals


@triton.jit(do_not_specialize=["requests", "max_step"])
def step_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    out: tl.tensor,
    memory: tl.tuple,
    prepared: tl.tuple,
    requests: tl.tensor,
    max_step: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """With two ROUNDS over the requests, those that cross a boundary go in the first, since they take longest."""
    C: tl.constexpr = S.chunk_tokens
    turn, head, channel = lane.locate(S)
    segment = turn % requests
    request = open_chunks(segments, segment, max_step, S)
    start, slot, base, position, drafts, end, crosses = request
    if ROUNDS == 2 and crosses != (turn < requests):
        return
    channels, token = channel + tl.arange(0, chunk.VALUE_TILE), tl.arange(0, S.query_tile)
    offsets, inside = chunk.state_at(channels, S)
    home, at = (slot * S.heads + head) * (S.value_dim * S.key_dim), segment.to(tl.int64) * S.heads + head
    out += (start * S.heads + head) * S.value_dim
    states, rounded_states, k, v, _g, _beta = memory
    v += (slot * (RING * S.householder * S.heads) + head) * S.value_dim
    await_inputs()
    if slot < 0 or end == position:
        for done in range(0, end - position, S.query_tile):
            zeros = tl.zeros((channels.shape[0], token.shape[0]), tl.float32)
            chunk.store_outputs(out, zeros, (done + token).to(tl.int64), done + token < end - position, channels, S)
    elif crosses:
        loaded = load_chunk(q, k, prepared, request, base, at, head, S, RING)
        state = tl.load(states + home + offsets, mask=inside & (base > 0), other=0.0)
        for index in tl.static_range((RING + C - 1) // C):
            first = base + index * C
            if index == 0 or first < end:
                current = loaded
                if index > 0:
                    current = load_chunk(q, k, prepared, request, first, at + index * requests * S.heads, head, S, RING)
                mixing, keys = current[0], current[4]
                residuals = replay(state.to(keys.dtype), current, v, out, first - position, channels, S)
                if RING >= (index + 1) * C:
                    state = chunk.advance(state * mixing[5], residuals, keys, mixing, S)
                    if first + C <= drafts:
                        tl.store(states + home + offsets, state, mask=inside)
                        tl.store(rounded_states + home + offsets, state, mask=inside)
    else:
        loaded = load_chunk(q, k, prepared, request, base, at, head, S, RING)
        rounded = tl.load(rounded_states + home + offsets, mask=inside & (base > 0), other=0.0)
        replay(rounded, loaded, v, out, base - position, channels, S)


def step(
    segments: Tensor, q: Tensor, out: Tensor, memory: Memory, max_step: int, shape: Geometry, scale: float
) -> None:
    requests = len(segments)
    chunks = requests * triton.cdiv(memory.ring, shape.chunk_tokens)
    prepared = tuple(Prepared.empty(chunks, q, shape))
    arguments = (tuple(memory), prepared, requests, max_step)
    options = settings.mix_step(shape, requests)
    grid = (chunks * shape.heads // options["HEADS"],)
    launch(mix_step_kernel, grid, segments, q, *arguments, scale, shape, memory.ring, early=True, **options)
    options = settings.step(shape, requests)
    grid = (options["ROUNDS"] * lane.grid(segments, shape)[0],)
    launch(step_kernel, grid, segments, q, out, *arguments, shape, memory.ring, early=True, **options)
