"""Decode and verify: replay each request's open chunk with the arithmetic of training.

One kernel mixes the chunks and a second applies them to the states. A state is written once per chunk of confirmed
tokens; across an unconfirmed boundary it is carried in registers. Both kernels start while the one before them still
runs, and read the segment table, which is older, before they wait for it.

For trees, `requests` counts max_step - 1 paths for each segment, one to each draft. Only those that own rows are run.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from . import chunk, lane, settings
from .hopper.step import step as warp_step
from .layout import Geometry, Memory
from .prepare import Prepared, store_mixing
from .replay import follow, load_replayed, open_chunks, ring_rows, stored, take_path


@triton.jit(do_not_specialize=["requests", "max_step"])
def mix_step_kernel(
    segments: tl.tensor,
    paths: tl.tensor | None,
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
    if paths is None:
        request, path = open_chunks(segments, index % requests, max_step, S), None
    else:
        segment, draft = index % requests // (max_step - 1), index % (max_step - 1)
        request, path = take_path(open_chunks(segments, segment, max_step, S), paths, segment, draft, S)
    _start, slot, base, position, _drafts, end, _crosses = request
    first = base + index // requests * S.chunk_tokens
    if path is not None:
        slot = tl.where(path[2] == 0, -1, slot)
    await_inputs()
    if slot < 0 or end == position or first >= end:
        return
    live, rows = ring_rows(path, first, end, S, RING)
    tokens = (first + stored(path, first, tl.arange(0, S.query_tile))) % RING
    g += slot * (RING * S.heads) + lowest
    beta += slot * (RING * S.householder * S.heads) + lowest
    gates = chunk.load_gates(g, beta, rows, tokens, live, S)
    queries, keys = load_replayed(q, k, request, path, first, lowest // S.group_heads, S, RING)[2:]
    key_products, query_products = tl.dot(keys, tl.trans(keys)), tl.dot(queries, tl.trans(keys))
    for member in tl.range(HEADS, num_stages=1):
        following = tl.minimum(member + 1, HEADS - 1)
        upcoming = chunk.load_gates(g + following, beta + following, rows, tokens, live, S)
        mixing = chunk.mix(key_products, query_products, gates, live, scale, keys.dtype, S, False)[0]
        store_mixing(prepared, index.to(tl.int64) * S.heads + lowest + member, mixing, S)
        gates = upcoming


@triton.jit(do_not_specialize=["requests", "max_step"])
def step_kernel(
    segments: tl.tensor,
    paths: tl.tensor | None,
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
    """With two ROUNDS over the requests, those that cross a boundary go in the first, since they take longest.

    Trees share their paths among the rounds instead. But where the state is written, the first round takes every
    path, so that the one that writes comes after all that read.
    """
    turn, head, channel = lane.locate(S)
    segment = turn % (requests if paths is None else requests // (max_step - 1))
    request = open_chunks(segments, segment, max_step, S)
    start, slot, base, position, drafts, end, crosses = request
    if paths is not None:
        lowest = turn // (requests // (max_step - 1))
        together = (slot < 0) | (base + S.chunk_tokens <= drafts)
        if lowest > 0 and (together or drafts + lowest >= end):
            return
    elif ROUNDS == 2 and crosses != (turn < requests):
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
    else:
        inputs, tile = (q, k, v), (states, rounded_states, home, offsets, inside)
        if paths is None:
            follow(inputs, tile, out, request, None, (prepared, at, requests), head, channels, S, RING)
        else:
            count, stride = tl.maximum(end - drafts, 1), tl.where(together, 1, ROUNDS)
            # Addresses that were hoisted out of this loop would spill.
            for draft in tl.range(lowest, count, stride, num_stages=1, disable_licm=True):
                chain, path = take_path(request, paths, segment, draft, S)
                if path[2] != 0:
                    mixings = prepared, (segment.to(tl.int64) * (max_step - 1) + draft) * S.heads + head, requests
                    follow(inputs, tile, out, chain, path, mixings, head, channels, S, RING)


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
    paths = paths if max_step > 1 else None
    if settings.on_hopper(shape, segments):
        warp_step(segments, q, out, memory, max_step, shape, scale, paths)
        return
    requests = len(segments) * (1 if paths is None else max_step - 1)
    chunks = requests * triton.cdiv(memory.ring, shape.chunk_tokens)
    prepared = tuple(Prepared.empty(chunks, q, shape))
    arguments = (tuple(memory), prepared, requests, max_step)
    options = settings.mix_step(shape, requests)
    grid = (chunks * shape.heads // options["HEADS"],)
    launch(mix_step_kernel, grid, segments, paths, q, *arguments, scale, shape, memory.ring, early=True, **options)
    options = (settings.step if paths is None else settings.tree_step)(shape, len(segments))
    grid = (options["ROUNDS"] * lane.grid(segments, shape)[0],)
    launch(step_kernel, grid, segments, paths, q, out, *arguments, shape, memory.ring, early=True, **options)
