"""Decode and verify: replay each request's open chunk with the arithmetic of training.

One kernel mixes the chunks while the states travel to L2, and a second applies them. A state is written once per chunk
of confirmed tokens; across an unconfirmed boundary it is carried in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch, prefetch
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
def load_replayed(
    q: tl.tensor, k: tl.tensor, request: tl.tuple, first: tl.tensor, group: tl.tensor, S: tl.constexpr, RING: tl.constexpr
) -> tl.tuple:
    """The chunk that starts at position `first`: its tokens, their ring rows, its new queries and all its keys."""
    M: tl.constexpr = S.householder
    start, slot, _, position, _, end, _ = request
    row, token, key = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    live, rows = tl.minimum(end - first, S.chunk_tokens), (first % RING * M + row) % (RING * M)
    q += ((start + first - position) * S.groups + group) * S.key_dim
    k += (slot * (RING * M * S.groups) + group) * S.key_dim
    queries = chunk.load_vectors(q, token, (token >= position - first) & (token < live), key, S.groups, S.key_dim)
    return live, rows, queries, chunk.load_vectors(k, rows, row < live * M, key, S.groups, S.key_dim)


@triton.jit(do_not_specialize=["requests", "prefetched", "max_step"])
def mix_step_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    memory: tl.tuple,
    prepared: tl.tuple,
    requests: tl.tensor,
    prefetched: tl.tensor,
    max_step: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program takes HEADS heads of one chunk. The table is older than the previous kernel, so it is read first."""
    states, rounded_states, k, _v, g, beta = memory
    TEAMS: tl.constexpr = S.heads // HEADS
    SIZE: tl.constexpr = S.value_dim * S.key_dim
    index, lowest = tl.program_id(0) // TEAMS, tl.program_id(0) % TEAMS * HEADS
    segment = index % requests
    request = open_chunks(segments, segment, max_step, S)
    _start, slot, base, position, _drafts, end, crosses = request
    first = base + index // requests * S.chunk_tokens
    idle = (slot < 0) | (end == position) | (first >= end)
    if not idle and index < prefetched and base > 0:
        if crosses:
            prefetch(states + (slot * S.heads + lowest) * SIZE, HEADS * SIZE)
        else:
            prefetch(rounded_states + (slot * S.heads + lowest) * SIZE, HEADS * SIZE)
    await_inputs()
    if idle:
        return
    live, rows, queries, keys = load_replayed(q, k, request, first, lowest // S.group_heads, S, RING)
    tokens = (first + tl.arange(0, S.query_tile)) % RING
    g += slot * (RING * S.heads) + lowest
    beta += slot * (RING * S.householder * S.heads) + lowest
    gates = chunk.load_gates(g, beta, rows, tokens, live, S)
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
    memory: tl.tuple,
    prepared: tl.tuple,
    request: tl.tuple,
    first: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """Keys, queries, values and mixing."""
    live, rows, queries, keys = load_replayed(q, memory[2], request, first, head // S.group_heads, S, RING)
    v = memory[3] + (request[1] * (RING * S.householder * S.heads) + head) * S.value_dim
    values = chunk.load_vectors(v, rows, tl.arange(0, S.chunk_rows) < live * S.householder, channels, S.heads, S.value_dim)
    solves, scores, factors = mixing_at(prepared, at, S)
    solve = (tl.load(solves),)
    if S.precise:
        solve = (solve[0], tl.load(solves + S.chunk_rows * S.chunk_rows))
    return keys, queries, values, (solve, tl.load(scores)) + load_factors(factors, S)


@triton.jit
def store_new(
    out: tl.tensor, outputs: tl.tensor, request: tl.tuple, first: tl.tensor, channels: tl.tensor, S: tl.constexpr
) -> None:
    _, _, _, position, _, end, _ = request
    token = tl.arange(0, S.query_tile)
    new = (first + token >= position) & (token < tl.minimum(end - first, S.chunk_tokens))
    chunk.store_outputs(out, outputs, first - position + token, new, channels, S)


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
) -> None:
    C: tl.constexpr = S.chunk_tokens
    segment, head, channel = lane.locate(S)
    request = open_chunks(segments, segment, max_step, S)
    start, slot, base, position, drafts, end, crosses = request
    channels, token = channel + tl.arange(0, chunk.VALUE_TILE), tl.arange(0, S.query_tile)
    offsets, inside = chunk.state_at(channels, S)
    home, at = (slot * S.heads + head) * (S.value_dim * S.key_dim), segment.to(tl.int64) * S.heads + head
    out += (start * S.heads + head) * S.value_dim
    await_inputs()
    if slot < 0 or end == position:
        for done in range(0, end - position, S.query_tile):
            zeros = tl.zeros((channels.shape[0], token.shape[0]), tl.float32)
            chunk.store_outputs(out, zeros, (done + token).to(tl.int64), done + token < end - position, channels, S)
    elif crosses:
        state = tl.load(memory[0] + home + offsets, mask=inside & (base > 0), other=0.0)
        if RING == C:
            state = replay(state, q, out, memory, prepared, request, base, at, head, channels, home, S, RING)
        else:
            for first in tl.range(base, end, C, num_stages=1):
                state = replay(state, q, out, memory, prepared, request, first, at, head, channels, home, S, RING)
                at += requests * S.heads
    else:
        rounded = tl.load(memory[1] + home + offsets, mask=inside & (base > 0), other=0.0)
        keys, queries, values, mixing = load_chunk(q, memory, prepared, request, base, at, head, channels, S, RING)
        store_new(out, chunk.read_out(rounded, keys, queries, values, mixing)[1], request, base, channels, S)


@triton.jit
def replay(
    state: tl.tensor,
    q: tl.tensor,
    out: tl.tensor,
    memory: tl.tuple,
    prepared: tl.tuple,
    request: tl.tuple,
    first: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    home: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    keys, queries, values, mixing = load_chunk(q, memory, prepared, request, first, at, head, channels, S, RING)
    residuals, outputs = chunk.read_out(state.to(keys.dtype), keys, queries, values, mixing)
    store_new(out, outputs, request, first, channels, S)
    state = chunk.advance(state * mixing[5], residuals, keys, mixing, S)
    if first + S.chunk_tokens <= request[4]:
        offsets, inside = chunk.state_at(channels, S)
        tl.store(memory[0] + home + offsets, state, mask=inside)
        tl.store(memory[1] + home + offsets, state, mask=inside)
    return state


def step(segments: Tensor, q: Tensor, out: Tensor, memory: Memory, max_step: int, shape: Geometry, scale: float) -> None:
    requests = len(segments)
    chunks = requests * triton.cdiv(memory.ring, shape.chunk_tokens)
    prepared = tuple(Prepared.empty(chunks, q, shape))
    prefetched = min(requests, settings.PREFETCH_BYTES // (shape.heads * shape.value_dim * shape.key_dim * 2))
    options = settings.mix_step(shape, requests)
    arguments = (segments, q, tuple(memory), prepared, requests, prefetched, max_step, scale, shape, memory.ring)
    launch(mix_step_kernel, (chunks * shape.heads // options["HEADS"],), *arguments, early=True, **options)
    arguments = (segments, q, out, tuple(memory), prepared, requests, max_step, shape, memory.ring)
    launch(step_kernel, lane.grid(segments, shape), *arguments, early=True, **settings.step(shape))
