"""What comes before attention: the heads' norm, their rotation, and writing the pages; and its backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from ..partial_sums import launch_sum_partials
from ..paths.kernel import finite_drafts, load_node
from ..segments.kernel import step_part
from . import rotate_reference
from .layout import ROTATE_TOKENS, AttentionShape, HeadNorm, Heads
from .tiles import all_spaced, count_tiles, find_tile, in_pages, load_heads, store_heads

RADIANS = tl.constexpr(rotate_reference.RADIANS)
COSINE, SINE = tl.constexpr(rotate_reference.COSINE), tl.constexpr(rotate_reference.SINE)


@triton.jit
def series(square: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    total = square * COEFFICIENTS[0] + COEFFICIENTS[1]
    for index in tl.static_range(2, 5):
        total = total * square + COEFFICIENTS[index]
    return total


@triton.jit
def find_rotation(steps: tl.tensor, position: tl.tensor, PAIRS: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """For each token and channel: its own factor, its partner's factor, and its partner."""
    channel = tl.arange(0, S.head_tile)[None, :]
    phase = ((position.to(tl.int64)[:, None] * tl.load(steps + channel % PAIRS) + 2**61) >> 32).to(tl.int32)
    angle = ((phase & (2**30 - 1)) - 2**29).to(tl.float32) * RADIANS
    near, far = series(angle * angle, COSINE), series(angle * angle, SINE) * angle
    odd, beyond = (phase & 2**30) != 0, phase < 0
    cosine = tl.where(odd, far, near) * tl.where(odd != beyond, -1.0, 1.0)
    sine = tl.where(odd, near, far) * tl.where(beyond != (channel < PAIRS), -1.0, 1.0)
    return cosine, sine, tl.broadcast_to((channel + PAIRS) % (2 * PAIRS), phase.shape)


@triton.jit
def turn(x: tl.tensor, rotation: tl.tuple, DIRECTION: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    cosine, sine, partner = rotation
    turned = x * cosine + tl.gather(x, partner, 1) * (sine * DIRECTION)
    return tl.where(tl.arange(0, x.shape[1])[None, :] < 2 * PAIRS, turned, x)


@triton.jit
def mean(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return device.row_sum(x)[:, None] * (1 / S.head_dim)


@triton.jit
def load_gain(weight: tl.tensor, ZERO_CENTERED: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, S.head_tile)[None, :]
    gain = tl.load(weight + channel, channel < S.head_dim, 0.0).to(tl.float32)
    return gain + 1.0 if ZERO_CENTERED else gain


@triton.jit(do_not_specialize=["table_width", "max_step"])
def rotate_kernel(
    segments: tl.tensor,
    spans: tl.tensor | None,
    paths: tl.tensor | None,
    heads: tl.tuple,
    into: tl.tuple,
    pages: tl.tensor | None,
    table_width: tl.tensor,
    max_step: tl.tensor,
    steps: tl.tensor | None,
    weights: tl.tuple | None,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    await_inputs()
    if spans is None:
        first, tokens, slot, position, _, confirmed = step_part(segments, index, max_step, 1)
    else:
        first, tokens, position, _start, _count, slot = find_tile(segments, spans, index, TOKENS)
        confirmed = tokens
    if (tokens <= 0) | (slot < 0):
        return
    token = tl.arange(0, TOKENS)
    live = token < tokens
    own = first, token, live
    stored = own
    if pages is not None:
        stored = in_pages(pages + slot * table_width, position, own)
        values = load_heads(heads[3], own, group, 0, S).to(tl.float32)
        store_heads(into[3], stored, group, 0, finite_drafts(values, (token < confirmed)[:, None]), S)
    if paths is not None:
        token = confirmed - 1 + load_node(paths, index, token - confirmed)[1]
    if steps is not None:
        rotation = find_rotation(steps, position + token, PAIRS, S)
    for is_key in tl.static_range(1 if steps is None and weights is None else 0, 2):
        for member in range(1 if is_key else S.members):
            x = load_heads(heads[2 * is_key], own, group, member, S).to(tl.float32)
            if weights is not None:
                x = x * device.rsqrt(mean(x * x, S) + eps) * load_gain(weights[is_key], ZERO_CENTERED, S)
            if steps is not None:
                x = turn(x, rotation, 1.0, PAIRS)
            store_heads(into[2 * is_key], stored if is_key else own, group, member, x, S)


@triton.jit
def rotate_backward_kernel(
    segments: tl.tensor,
    spans: tl.tensor,
    heads: tl.tuple,
    upstream: tl.tuple,
    grads: tl.tuple,
    partials: tl.tensor | None,
    steps: tl.tensor | None,
    weights: tl.tuple | None,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    D: tl.constexpr = S.head_tile
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    first, tokens, position, _, _, _ = find_tile(segments, spans, index, TOKENS)
    if tokens <= 0:
        return
    token, channel = tl.arange(0, TOKENS), tl.arange(0, D)
    own = first, token, token < tokens
    if steps is not None:
        rotation = find_rotation(steps, position + token, PAIRS, S)
    for is_key in tl.static_range(2):
        gain_grad = tl.zeros((TOKENS, D), tl.float32)
        for member in range(1 if is_key else S.members):
            dy = load_heads(upstream[2 * is_key], own, group, member, S).to(tl.float32)
            if steps is not None:
                dy = turn(dy, rotation, -1.0, PAIRS)
            if weights is not None:
                x = load_heads(heads[2 * is_key], own, group, member, S).to(tl.float32)
                scale = device.rsqrt(mean(x * x, S) + eps)
                normed = x * scale
                gain_grad += dy * normed
                dy *= load_gain(weights[is_key], ZERO_CENTERED, S)
                dy = (dy - normed * mean(dy * normed, S)) * scale
            store_heads(grads[2 * is_key], own, group, member, dy, S)
        if weights is not None:
            at = (tl.program_id(0).to(tl.int64) * 2 + is_key) * S.head_dim
            tl.store(partials + at + channel, device.column_sum(gain_grad), channel < S.head_dim)


def _launch_settings(
    rotary: Tensor | None, norm: HeadNorm | None, shape: AttentionShape, tokens: int
) -> tuple[tuple[object, ...], int]:
    weights, eps, zero_centered = (None, 0.0, False) if norm is None else (norm[:2], norm.eps, norm.zero_centered)
    arguments = (rotary, weights, eps, 0 if rotary is None else len(rotary), zero_centered, shape, tokens)
    return arguments, min(max(tokens * shape.head_tile // 256, 1), 8)


def rotate(
    segments: Tensor,
    spans: Tensor | None,
    heads: Heads,
    into: Heads,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    pages: Tensor | None,
    max_step: int,
    shape: AttentionShape,
    paths: Tensor | None = None,
) -> None:
    tokens = triton.next_power_of_2(max_step) if spans is None else ROTATE_TOKENS
    arguments, warps = _launch_settings(rotary, norm, shape, tokens)
    launch(
        rotate_kernel,
        ((len(segments) if spans is None else count_tiles(spans, tokens)) * shape.groups,),
        *(segments, spans, paths, all_spaced(heads), all_spaced(into), pages, 0 if pages is None else pages.shape[1]),
        *(max_step, *arguments),
        early=True,
        num_warps=warps,
    )


def rotate_backward(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    upstream: Heads,
    grads: Heads,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    shape: AttentionShape,
) -> Tensor | None:
    programs = count_tiles(spans, ROTATE_TOKENS) * shape.groups
    partials = None if norm is None else spans.new_zeros(programs, 2 * shape.head_dim, dtype=torch.float32)
    arguments, warps = _launch_settings(rotary, norm, shape, ROTATE_TOKENS)
    views = map(all_spaced, (heads, upstream, grads))
    launch(rotate_backward_kernel, (programs,), segments, spans, *views, partials, *arguments, num_warps=warps)
    return None if norm is None or partials is None else launch_sum_partials(partials, norm.q_weight.dtype).view(2, -1)
