"""Device functions that replay a request's open chunks from its rings, for a chain or for one path of a tree."""

import triton
import triton.language as tl

from ..paths.kernel import load_node, offset_at, owned
from ..segments.kernel import step_part
from . import chunk
from .prepare import load_factors, mixing_at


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
def take_path(request: tl.tuple, paths: tl.tensor, segment: tl.tensor, draft: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The request as if the path to `draft` were its chain; then the first draft's position, the route and its rows."""
    start, slot, base, position, drafts, _, _ = request
    route, length, owns = load_node(paths, segment, draft)
    crosses = (base + S.chunk_tokens <= drafts) | (base + S.chunk_tokens < drafts + length)
    return (start, slot, base, position, drafts, drafts + length, crosses), (drafts, route, owns)


@triton.jit
def stored(path: tl.tuple | None, first: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Where some tokens of the chunk at position `first` are stored, counted from there."""
    if path is not None:
        token = path[0] - first + offset_at(path[1], first + token - path[0])
    return token


@triton.jit
def ring_row(path: tl.tuple | None, first: tl.tensor, row: tl.tensor, S: tl.constexpr, RING: tl.constexpr) -> tl.tensor:
    """Where some rows of the chunk at position `first` lie in the rings."""
    M: tl.constexpr = S.householder
    if path is not None:
        return ((first % RING + stored(path, first, row // M)).to(tl.uint32) % RING).to(tl.int32) * M + row % M
    else:
        row += first % RING * M
        return tl.where(row < RING * M, row, row - RING * M)


@triton.jit
def ring_rows(path: tl.tuple | None, first: tl.tensor, end: tl.tensor, S: tl.constexpr, RING: tl.constexpr) -> tl.tuple:
    """How many tokens the chunk that starts at position `first` has, and where its rows lie in the rings."""
    return tl.minimum(end - first, S.chunk_tokens), ring_row(path, first, tl.arange(0, S.chunk_rows), S, RING)


@triton.jit
def load_replayed(
    q: tl.tensor,
    k: tl.tensor,
    request: tl.tuple,
    path: tl.tuple | None,
    first: tl.tensor,
    group: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """`ring_rows`, then the chunk's new queries and all its keys."""
    M: tl.constexpr = S.householder
    start, slot, _, position, _, end, _ = request
    row, token, key = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    live, rows = ring_rows(path, first, end, S, RING)
    q += ((start + first - position) * S.groups + group) * S.key_dim
    k += (slot * (RING * M * S.groups) + group) * S.key_dim
    new = (token >= position - first) & (token < live)
    queries = chunk.load_vectors(q, stored(path, first, token), new, key, S.groups, S.key_dim)
    return live, rows, queries, chunk.load_vectors(k, rows, row < live * M, key, S.groups, S.key_dim)


@triton.jit
def load_chunk(
    q: tl.tensor,
    k: tl.tensor,
    prepared: tl.tuple,
    request: tl.tuple,
    path: tl.tuple | None,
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
    mixing = (solve, tl.load(scores)) + factors
    return (mixing,) + load_replayed(q, k, request, path, first, head // S.group_heads, S, RING)


@triton.jit
def replay(
    rounded: tl.tensor,
    loaded: tl.tuple,
    v: tl.tensor,
    out: tl.tensor,
    path: tl.tuple | None,
    first: tl.tensor,
    position: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Store the outputs of the chunk at position `first`, in a step from `position`; return its residuals."""
    new = first - position
    mixing, live, rows, queries, keys = loaded
    row, token = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile)
    values = chunk.load_vectors(v, rows, row < live * S.householder, channels, S.heads, S.value_dim)
    residuals, outputs = chunk.read_out(rounded, keys, queries, values, mixing)
    offset = new + stored(path, first, token)
    wanted = (offset >= 0) & (token < live)
    if path is not None:
        wanted &= owned(path[2], position + offset - path[0])
    chunk.store_outputs(out, outputs, offset, wanted, channels, S)
    return residuals


@triton.jit
def follow(
    inputs: tl.tuple,
    states: tl.tuple,
    out: tl.tensor,
    request: tl.tuple,
    path: tl.tuple | None,
    mixings: tl.tuple,
    head: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Take a tile of one head's state through the chunks. Only the path that owns the confirmed rows writes it."""
    C: tl.constexpr = S.chunk_tokens
    q, k, v = inputs
    exact_states, rounded_states, home, offsets, inside = states
    prepared, at, requests = mixings
    _start, _slot, base, position, drafts, end, crosses = request
    if path is not None:
        drafts = tl.where(owned(path[2], -1), drafts, 0)
    if crosses:
        loaded = load_chunk(q, k, prepared, request, path, base, at, head, S, RING)
        state = tl.load(exact_states + home + offsets, mask=inside & (base > 0), other=0.0)
        for index in tl.static_range((RING + C - 1) // C):
            first = base + index * C
            if index == 0 or first < end:
                current = loaded
                if index > 0:
                    later = at + index * requests * S.heads
                    current = load_chunk(q, k, prepared, request, path, first, later, head, S, RING)
                mixing, keys = current[0], current[4]
                residuals = replay(state.to(keys.dtype), current, v, out, path, first, position, channels, S)
                if RING >= (index + 1) * C:
                    state = chunk.advance(state * mixing[5], residuals, keys, mixing, S)
                    if first + C <= drafts:
                        tl.store(exact_states + home + offsets, state, mask=inside)
                        tl.store(rounded_states + home + offsets, state, mask=inside)
    else:
        loaded = load_chunk(q, k, prepared, request, path, base, at, head, S, RING)
        rounded = tl.load(rounded_states + home + offsets, mask=inside & (base > 0), other=0.0)
        replay(rounded, loaded, v, out, path, base, position, channels, S)
