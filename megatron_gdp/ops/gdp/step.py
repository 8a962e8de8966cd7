"""Decode and verify: replay each request's open chunk with the arithmetic of training.

The state is written once per chunk of confirmed tokens. A chunk holds at least MAX_STEP tokens and a step's first
token is confirmed, so a step crosses at most one unconfirmed boundary, and nothing after it needs the fp32 state.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch, prefetch
from ..segments.kernel import step_part
from . import chunk, settings
from .layout import Geometry, Memory


@triton.jit(do_not_specialize=["max_step"])
def step_kernel(
    segments: tl.tensor,
    q: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    rounded_states: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    drafted_states: tl.tensor,
    max_step: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    RING: tl.constexpr,
    SHARE: tl.constexpr,
    SLICE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program takes SHARE value channels of one request and head, SLICE at a time."""
    C: tl.constexpr = S.chunk_tokens
    M: tl.constexpr = S.householder
    SHARES: tl.constexpr = (S.value_dim + SHARE - 1) // SHARE
    program = tl.program_id(0)
    segment, head, lowest = program // SHARES // S.heads, program // SHARES % S.heads, program % SHARES * SHARE
    row, token, key = tl.arange(0, S.chunk_rows), tl.arange(0, S.query_tile), tl.arange(0, S.key_tile)
    await_inputs()
    start, count, slot, position, settled, confirmed = step_part(segments, segment, max_step, C)
    out += (start * S.heads + head) * S.value_dim
    if slot < 0:
        for done in range(0, count, S.query_tile):
            zeros = tl.zeros((SHARE, token.shape[0]), tl.float32)
            chunk.store_outputs(
                out, zeros, (done + token).to(tl.int64), done + token < count, lowest + tl.arange(0, SHARE), S
            )
        return
    if count == 0:
        return

    base, end = settled // C * C, position + count
    home = (slot * S.heads + head) * (S.value_dim * S.key_dim)
    states += home
    rounded_states += home
    drafted_states += (segment.to(tl.int64) * S.heads + head) * (S.value_dim * S.key_dim)
    # The state travels to L2 while the mixing is computed.
    share = tl.minimum(SHARE, S.value_dim - lowest) * S.key_dim
    if base + C <= position + confirmed or base + C < end:
        prefetch(states + lowest * S.key_dim, share)
    else:
        prefetch(rounded_states + lowest * S.key_dim, share)
    q += (start * S.groups + head // S.group_heads) * S.key_dim
    k += (slot * (RING * M * S.groups) + head // S.group_heads) * S.key_dim
    v += (slot * (RING * M * S.heads) + head) * S.value_dim
    g += slot * (RING * S.heads) + head
    beta += slot * (RING * M * S.heads) + head
    source = rounded_states
    for first in tl.range(base, end, C, num_stages=1):
        live = tl.minimum(end - first, C)
        rows, live_rows = (first % RING * M + row) % (RING * M), row < live * M
        new_tokens = first - position + token
        is_new = (new_tokens >= 0) & (token < live)
        keys = chunk.load_vectors(k, rows, live_rows, key, S.groups, S.key_dim)
        queries = chunk.load_vectors(q, new_tokens, is_new, key, S.groups, S.key_dim)
        gates = chunk.load_gates(g, beta, rows, (first + token) % RING, live, S)
        key_products, query_products = tl.dot(keys, tl.trans(keys)), tl.dot(queries, tl.trans(keys))
        mixing = chunk.mix(key_products, query_products, gates, live, scale, keys.dtype, S, False)[0]
        commits = first + C <= position + confirmed
        if commits or first + C < end:
            target = rounded_states if commits else drafted_states
            for done in tl.range(0, SHARE, SLICE, num_stages=STAGES):
                channels = lowest + done + tl.arange(0, SLICE)
                offsets, inside = chunk.state_at(channels, S)
                state = tl.load(states + offsets, mask=inside & (first > 0), other=0.0)
                values = chunk.load_vectors(v, rows, live_rows, channels, S.heads, S.value_dim)
                residuals, outputs = chunk.read_out(state.to(keys.dtype), keys, queries, values, mixing)
                chunk.store_outputs(out, outputs, new_tokens, is_new, channels, S)
                state = chunk.advance(state * mixing[5], residuals, keys, mixing, S)
                tl.store(states + offsets, state, mask=inside & commits)
                tl.store(target + offsets, state, mask=inside)
            source = target
            tl.debug_barrier()
        else:
            for done in tl.range(0, SHARE, SLICE, num_stages=STAGES):
                channels = lowest + done + tl.arange(0, SLICE)
                offsets, inside = chunk.state_at(channels, S)
                rounded = tl.load(source + offsets, mask=inside & (first > 0), other=0.0)
                values = chunk.load_vectors(v, rows, live_rows, channels, S.heads, S.value_dim)
                outputs = chunk.read_out(rounded, keys, queries, values, mixing)[1]
                chunk.store_outputs(out, outputs, new_tokens, is_new, channels, S)


def step(
    segments: Tensor, q: Tensor, out: Tensor, memory: Memory, max_step: int, shape: Geometry, scale: float
) -> None:
    drafted = out.new_empty(len(segments) if max_step > 1 else 1, *memory.state.shape[1:])
    options = settings.step(shape, len(segments))
    grid = (len(segments) * shape.heads * triton.cdiv(shape.value_dim, options["SHARE"]),)
    launch(
        step_kernel,
        grid,
        segments,
        q,
        out,
        *memory,
        drafted,
        max_step,
        scale,
        shape,
        memory.ring,
        early=True,
        **options,
    )
