"""The gradient of the projection's v, k, q and gate columns, recomputing the activations on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch
from ..gdp.layout import Geometry, Stream
from ..partial_sums import sum_partials
from ..segments.kernel import load_span, plan_spans, prefill_part
from . import channels as shared
from .layout import GRADIENT_SPAN, TAPS, Front, Weights, channel_major

SETTINGS: dict[str, Any] = {"TILE": 512, "num_warps": 4, "AHEAD": 4}
SPAN = tl.constexpr(GRADIENT_SPAN)


@triton.jit
def vector_gradients(
    span: tl.tuple,
    tile: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    active_grad: tl.tensor,
    projected_grad: tl.tensor,
    tap_partials: tl.tensor,
    F: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Columns FIRST to END. An input's gradient is known LAG tokens later, so the walk runs that far past the span."""
    LAG: tl.constexpr = 0 if weight is None else 3
    index, start, count, before, remaining = span
    channels, inside = shared.tile_channels(tile, END - FIRST, WIDTH, PADDED, TILE)
    x, x_grad = projected + start * F.width + FIRST + channels, projected_grad + start * F.width + FIRST + channels
    active_grad += start * (END - FIRST) + channels
    zero = tl.zeros(channels.shape, tl.float32)
    later, sums = (zero, zero, zero), (zero, zero, zero, zero)
    if weight is not None:
        taps = shared.load_taps(weight + (FIRST - F.v) * 4, channels, inside)
        window = shared.load_window(x, before, inside & (count > 0), F.width)
    end = tl.where(count > 0, count + LAG, 0)
    known = tl.minimum(end, remaining)
    next_inputs = shared.load_ahead(x, 0, known, inside, F.width, AHEAD)
    next_grads = shared.load_ahead(active_grad, 0, known, inside, END - FIRST, AHEAD)
    for done in tl.range(0, end, AHEAD, num_stages=1):
        inputs, next_inputs = next_inputs, shared.load_ahead(x, done + AHEAD, known, inside, F.width, AHEAD)
        grads, next_grads = next_grads, shared.load_ahead(active_grad, done + AHEAD, known, inside, END - FIRST, AHEAD)
        for ahead in tl.static_range(AHEAD):
            token, newest, grad = done + ahead, inputs[ahead].to(tl.float32), grads[ahead].to(tl.float32)
            mixed = newest if weight is None else shared.convolve(window, newest, taps)
            if FIRST != F.v:
                active = device.silu(mixed)
                scale = shared.inverse_length(active)
                unit = active * scale
                grad = (grad - unit * device.row_sum(grad * unit)[:, None]) * scale
            grad *= device.silu_slope(mixed)
            if weight is not None:
                grad = tl.where(token < remaining, grad, 0.0).to(inputs[0].dtype).to(tl.float32)
                own = tl.where(token < count, grad, 0.0)
                sums = (
                    tl.fma(window[0], own, sums[0]),
                    tl.fma(window[1], own, sums[1]),
                    tl.fma(window[2], own, sums[2]),
                    tl.fma(newest, own, sums[3]),
                )
                window = (window[1], window[2], newest)
                grad, later = shared.convolve((grad, later[0], later[1]), later[2], taps), (grad, later[0], later[1])
            tl.store(x_grad + (token - LAG) * F.width, grad, mask=inside & (token >= LAG) & (token < end))
    if weight is not None:
        for tap in tl.static_range(4):
            tl.store(tap_partials + (index * 4 + tap) * (F.b - F.v) + (FIRST - F.v) + channels, sums[tap], mask=inside)


@triton.jit
def gate_gradients(
    span: tl.tuple,
    projected: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    g_grad: tl.tensor,
    beta_grad: tl.tensor,
    projected_grad: tl.tensor,
    decay_partials: tl.tensor,
    HEADS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    index, start, count, _, _ = span
    token = start + tl.arange(0, SPAN)[:, None]
    for first in tl.range(0, F.a - F.b, 8, num_stages=1):
        column = first + tl.arange(0, 8)[None, :]
        inside = (token < start + count) & (column < F.a - F.b)
        gate = device.sigmoid(
            tl.load(projected + token * F.width + F.b + column, mask=inside, other=0.0).to(tl.float32)
        )
        grad = tl.load(beta_grad + token * (F.a - F.b) + column, mask=inside, other=0.0)
        tl.store(
            projected_grad + token * F.width + F.b + column, grad * (gate * (1.0 - gate) * F.max_beta), mask=inside
        )
    for first in tl.range(0, HEADS, 8, num_stages=1):
        head = first + tl.arange(0, 8)
        inside = (token < start + count) & (head[None, :] < HEADS)
        a_grad = tl.zeros((SPAN, 8), tl.float32)
        if a_log is not None:
            rate, bias = shared.load_decay(a_log, dt_bias, head[None, :], HEADS)
            a = tl.load(projected + token * F.width + F.a + head[None, :], mask=inside, other=0.0).to(tl.float32) + bias
            g = rate * device.softplus(a)
            grad = tl.where(
                g < -F.decay_floor, 0.0, tl.load(g_grad + token * HEADS + head[None, :], mask=inside, other=0.0)
            )
            a_grad = tl.where(inside, grad * (rate * device.sigmoid(a)), 0.0)
            partials = decay_partials + index * 2 * HEADS + head
            tl.store(partials, device.column_sum(tl.where(inside, grad * g, 0.0)), mask=head < HEADS)
            tl.store(partials + HEADS, device.column_sum(a_grad), mask=head < HEADS)
        tl.store(projected_grad + token * F.width + F.a + head[None, :], a_grad, mask=inside)


@triton.jit
def activate_backward_kernel(
    segments: tl.tensor,
    spans: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    g_grad: tl.tensor,
    beta_grad: tl.tensor,
    projected_grad: tl.tensor,
    tap_partials: tl.tensor,
    decay_partials: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
    V_TILES: tl.constexpr,
    K_TILES: tl.constexpr,
    Q_TILES: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    TILES: tl.constexpr = V_TILES + K_TILES + Q_TILES + 1
    index, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    start, count, segment = load_span(spans, index)
    first, total, _, _ = prefill_part(segments, segment, 0, S.chunk_tokens)
    before = (start - first).to(tl.int32)
    span = (index.to(tl.int64), start, count, before, total - before)
    if tile < V_TILES:
        vector_gradients(
            span, tile, projected, weight, v_grad, projected_grad, tap_partials,
            F, F.v, F.k, S.value_dim, F.value_tile, TILE, AHEAD,
        )  # fmt: skip
    elif tile < V_TILES + K_TILES:
        vector_gradients(
            span, tile - V_TILES, projected, weight, k_grad, projected_grad, tap_partials,
            F, F.k, F.q, S.key_dim, S.key_tile, TILE, AHEAD,
        )  # fmt: skip
    elif tile < TILES - 1:
        vector_gradients(
            span, tile - V_TILES - K_TILES, projected, weight, q_grad, projected_grad, tap_partials,
            F, F.q, F.b, S.key_dim, S.key_tile, TILE, AHEAD,
        )  # fmt: skip
    else:
        gate_gradients(span, projected, a_log, dt_bias, g_grad, beta_grad, projected_grad, decay_partials, S.heads, F)


def backward(
    segments: Tensor,
    projected: Tensor,
    weights: Weights,
    grads: Stream,
    projected_grad: Tensor,
    shape: Geometry,
    at: Front,
) -> Weights:
    spans = plan_spans(segments, len(projected), GRADIENT_SPAN, 0, shape.chunk_tokens)
    tiles = shared.tile_counts(shape, at, SETTINGS["TILE"])
    tap_partials = grads.g.new_empty(len(spans), 0 if weights.conv is None else TAPS * (at.b - at.v))
    decay_partials = grads.g.new_empty(len(spans), 2 * shape.heads)
    arguments = (segments, spans, projected, *weights, *grads, projected_grad, tap_partials, decay_partials, shape, at)
    launch(activate_backward_kernel, (len(spans) * (sum(tiles) + 1),), *arguments, *tiles, **SETTINGS)
    conv_grad = None if weights.conv is None else channel_major(sum_partials.kernel(tap_partials, weights.conv.dtype))
    if weights.a_log is None:
        return Weights(conv_grad, None, None)
    return Weights(conv_grad, *sum_partials.kernel(decay_partials, torch.float32).chunk(2))
