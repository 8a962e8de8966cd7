"""Causal convolution, SiLU, L2 norm and gates in eager PyTorch: the kernels' specification, and the CPU back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arithmetic import eager
from ..gdp.layout import L2_EPS, Geometry, Memory, Stream
from ..partial_sums import sum_partials
from ..paths.reference import finite_drafts, lineages
from ..segments.reference import Part, plan_spans, split
from .layout import GRADIENT_SPAN, TAPS, Front, Weights, channel_major


def places(parts: Sequence[Part], device: torch.device) -> Tensor:
    """For every token of the parts: its row, its place in its part, the tokens after it, its slot and its position."""
    table = torch.tensor([part[:4] for part in parts], dtype=torch.int64, device=device).view(-1, 4)
    start, count, slot, position = table.repeat_interleave(table[:, 1], 0).T
    first = (table[:, 1].cumsum(0) - table[:, 1]).repeat_interleave(table[:, 1])
    done = torch.arange(len(first), device=device) - first
    return torch.stack([start + done, done, count - done - 1, slot, position + done])


def distances(parts: Sequence[Part], paths: Tensor) -> Tensor:
    """[TAPS, tokens]: how many rows before each token of a tree its window's tokens lie."""
    table = [
        [line[-1] - offset for offset in [*range(-TAPS, 0), *line][-TAPS:]]
        for part, nodes in zip(parts, paths, strict=True)
        for line in (lineages(part, nodes) if part.slot >= 0 else ())
    ]
    return torch.tensor(table, dtype=torch.int64, device=paths.device).view(-1, TAPS).T


def window(x: Tensor, place: Tensor, history: Tensor | None, backs: Tensor | None = None) -> list[Tensor]:
    """Each token's input and the three before it, oldest first."""
    row, done, _, slot, position = place
    inputs = []
    for back in reversed(range(TAPS)) if backs is None else backs:
        earlier = x[(row - back).clamp(min=0)]
        earlier[done < back] = 0
        if history is not None:
            kept = (done < back) & (position >= back)
            earlier[kept] = history[slot[kept], (position - back)[kept] % history.shape[1]]
        inputs.append(earlier.float())
    return inputs


def convolve(inputs: Sequence[Tensor], weight: Tensor | None) -> Tensor:
    if weight is None:
        return inputs[-1]
    taps = weight[:, 0].float().T.contiguous()
    return inputs[0] * taps[0] + inputs[1] * taps[1] + inputs[2] * taps[2] + inputs[3] * taps[3]


def inverse_length(x: Tensor) -> Tensor:
    return eager.rsqrt(eager.row_sum(x * x) + L2_EPS)[..., None]


def log_decay(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -(eager.exp(a_log) * eager.softplus(a + dt_bias))


def activate(
    projected: Tensor,
    weights: Weights,
    place: Tensor,
    history: Tensor | None,
    backs: Tensor | None,
    shape: Geometry,
    at: Front,
) -> Stream:
    """The recurrence's inputs for the tokens of `place`, each with one leading axis of tokens."""
    active = eager.silu(convolve(window(projected[:, at.v : at.b], place, history, backs), weights.conv))
    vectors = active[:, at.k - at.v :].unflatten(1, (-1, shape.groups, shape.key_dim))
    vectors = (vectors * inverse_length(vectors)).to(projected.dtype)
    v = active[:, : at.k - at.v].unflatten(1, (-1, shape.heads, shape.value_dim)).to(projected.dtype)
    b, a = projected[place[0], at.b : at.a].float(), projected[place[0], at.a :].float()
    g = torch.zeros_like(a)
    if weights.a_log is not None and weights.dt_bias is not None:
        g = log_decay(a, weights.a_log, weights.dt_bias).clamp(min=-at.decay_floor)
    beta = eager.sigmoid(b) * at.max_beta
    return Stream(vectors[:, -1], vectors[:, :-1], v, g, beta.unflatten(1, (-1, shape.heads)))


def forward(
    segments: Tensor,
    blocks: Tensor | None,
    projected: Tensor,
    weights: Weights,
    out: Stream,
    memory: Memory | None,
    history: Tensor | None,
    max_step: int,
    shape: Geometry,
    at: Front,
    paths: Tensor | None = None,
) -> None:
    """Activate the prefill parts into `out`, or without `blocks` the step parts, of which only q goes there.

    The rings of `memory` get each step part, and the open chunk that a prefill part ends in. `history`, [slots, ring,
    channels], gets the last inputs of the convolution. A draft's inputs are made finite.
    """
    parts = split(segments, max_step, shape.chunk_tokens)[blocks is not None]
    place = places([part for part in parts if part.slot >= 0], projected.device)
    row, _, after, slot, position = place
    backs = None if paths is None else distances(parts, paths)
    stream = activate(projected, weights, place, history, backs, shape, at)
    if blocks is None and max_step > 1:
        drafted = [done >= part.confirmed for part in parts if part.slot >= 0 for done in range(part.tokens)]
        stream = Stream(*(finite_drafts(x, row.new_tensor(drafted, dtype=torch.bool)) for x in stream))
    for new, target in zip(stream, out if blocks is not None else out[:1], strict=False):
        target.view(len(projected), *new.shape[1:])[row] = new
    if memory is not None:
        kept = position >= (0 if blocks is None else (position + after + 1) // shape.chunk_tokens * shape.chunk_tokens)
        for new, ring in zip(stream[1:], memory[2:], strict=True):
            ring[slot[kept], position[kept] % memory.ring] = new[kept]
    if history is not None:
        kept = after < history.shape[1]
        history[slot[kept], position[kept] % history.shape[1]] = projected[row[kept], at.v : at.b]


def by_span(x: Tensor, spans: Tensor) -> Tensor:
    """[tokens, c] -> [spans, GRADIENT_SPAN, c], padded with zeros."""
    token = torch.arange(GRADIENT_SPAN, device=x.device)
    live = token < spans[:, 1:2]
    return x[(spans[:, :1] + token) * live].masked_fill_(~live[..., None], 0.0)


def convolution_backward(
    x: Tensor, weight: Tensor | None, grads: Stream, place: Tensor, spans: Tensor, shape: Geometry
) -> tuple[Tensor, Tensor | None]:
    tokens, values = len(x), shape.householder * shape.heads * shape.value_dim
    inputs = window(x, place, None)
    mixed = convolve(inputs, weight)
    vectors = eager.silu(mixed[:, values:]).unflatten(1, (-1, shape.key_dim))
    scale = inverse_length(vectors)
    units = vectors * scale
    unit_grads = torch.cat([grads.k.view(tokens, -1, shape.key_dim), grads.q], 1).float()
    vector_grads = (unit_grads - units * eager.row_sum(unit_grads * units)[..., None]) * scale
    mixed_grad = torch.cat([grads.v.view(tokens, values).float(), vector_grads.flatten(1)], 1) * eager.silu_slope(mixed)
    if weight is None:
        return mixed_grad, None
    mixed_grad = mixed_grad.to(x.dtype).float()  # so that its products are exact, as the forward's are
    later = [mixed_grad.roll(-ahead, 0).masked_fill_(place[2, :, None] < ahead, 0.0) for ahead in reversed(range(TAPS))]
    partials = mixed.new_zeros(len(spans), TAPS, x.shape[1])
    for tap, tap_input in enumerate(inputs):
        for products in by_span(tap_input * mixed_grad, spans).unbind(1):
            partials[:, tap] += products
    return convolve(later, weight), channel_major(sum_partials.reference(partials.flatten(1), weight.dtype))


def backward(
    segments: Tensor,
    projected: Tensor,
    weights: Weights,
    grads: Stream,
    projected_grad: Tensor,
    shape: Geometry,
    at: Front,
) -> Weights:
    """Write every column of `projected_grad` but z's, and return the parameters' gradients."""
    place = places(split(segments, 0, shape.chunk_tokens)[1], projected.device)
    spans = plan_spans(segments, len(projected), GRADIENT_SPAN, 0, shape.chunk_tokens)
    x_grad, conv_grad = convolution_backward(projected[:, at.v : at.b], weights.conv, grads, place, spans, shape)
    projected_grad[:, at.v : at.b] = x_grad
    gate, a = eager.sigmoid(projected[:, at.b : at.a].float()), projected[:, at.a :].float()
    projected_grad[:, at.b : at.a] = grads.beta.view_as(gate) * (gate * (1.0 - gate) * at.max_beta)
    if weights.a_log is None or weights.dt_bias is None:
        projected_grad[:, at.a :] = 0
        return Weights(conv_grad, None, None)
    g = log_decay(a, weights.a_log, weights.dt_bias)
    g_grad = grads.g.masked_fill(g < -at.decay_floor, 0.0)
    a_grad = g_grad * -(eager.exp(weights.a_log) * eager.sigmoid(a + weights.dt_bias))
    projected_grad[:, at.a :] = a_grad
    partials = eager.column_sum(by_span(torch.cat([g_grad * g, a_grad], 1), spans))
    return Weights(conv_grad, *sum_partials.reference(partials, torch.float32).chunk(2))
