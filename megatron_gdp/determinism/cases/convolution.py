"""The convolution, L2 norm and gates: whole sequences with their gradients, and passes from a cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops import convolution
from ...ops.convolution import forward_kernel
from ...ops.convolution.backward_kernel import activate_backward_kernel
from ...ops.convolution.forward_kernel import activate_kernel
from ...ops.convolution.layout import TAPS, Front, Weights, front
from ...ops.gdp.layout import Geometry, Memory, Stream
from ...ops.segments import plan_spans
from ..entry import Batching, Case
from ..forcing import constants
from .gdp import (
    AWKWARD,
    BF16,
    FP16,
    LARGE,
    SMALL,
    both_sides,
    cached_segments,
    packed_segments,
    random_memory,
    random_stream,
)

# Name, shape, dtype, whether there are a convolution and a decay, and whether it needs a GPU.
SHAPES = [
    ("awkward", AWKWARD, BF16, True, False),
    ("bare-fp16", SMALL, FP16, False, False),
    ("800m", LARGE, BF16, True, True),
]


def layer(rows: int, shape: Geometry, dtype: torch.dtype, full: bool, device: torch.device) -> tuple[Any, ...]:
    at = front(shape, 2.0 if shape.precise else 1.0, 5.0)
    conv = torch.randn(at.b - at.v, 1, TAPS, device=device).to(dtype)
    weights = Weights(conv, *torch.randn(2, shape.heads, device=device)) if full else Weights(None, None, None)
    projected = (3 * torch.randn(rows, at.width, device=device)).to(dtype)
    return projected, weights, random_stream(rows, shape, dtype, device), shape, at


def sequences(shape: Geometry, dtype: torch.dtype, full: bool, device: torch.device) -> tuple[Any, ...]:
    lengths = [2, 0, 66, 1, 5]
    return packed_segments(lengths, device), *layer(sum(lengths), shape, dtype, full, device)


def there_and_back(
    side: str, segments: Tensor, projected: Tensor, weights: Weights, grads: Stream, shape: Geometry, at: Front
) -> tuple[Any, ...]:
    blocks = getattr(plan_spans, side)(segments, len(projected), shape.block_tokens, 0, shape.chunk_tokens)
    out, projected_grad = Stream(*map(torch.empty_like, grads)), torch.ones_like(projected)
    getattr(convolution.forward, side)(segments, blocks, projected, weights, out, None, None, 0, shape, at)
    return (
        out,
        projected_grad,
        getattr(convolution.backward, side)(segments, projected, weights, grads, projected_grad, shape, at),
    )


def cached(shape: Geometry, dtype: torch.dtype, full: bool, device: torch.device) -> tuple[Any, ...]:
    segments, rows = cached_segments(shape, 4, 3, device)
    history = torch.randn(len(segments), 6, front(shape, 1.0, 1.0).b - shape.heads * shape.value_dim, device=device)
    memory = random_memory(len(segments), 4, shape, dtype, device)
    return segments, memory, history.to(dtype) if full else None, *layer(rows, shape, dtype, full, device)


def steps_then_prefills(
    side: str,
    segments: Tensor,
    memory: Memory,
    history: Tensor | None,
    projected: Tensor,
    weights: Weights,
    out: Stream,
    shape: Geometry,
    at: Front,
) -> None:
    spans = getattr(plan_spans, side)(segments, len(projected), shape.block_tokens, 4, shape.chunk_tokens)
    for blocks in (None, spans):
        getattr(convolution.forward, side)(segments, blocks, projected, weights, out, memory, history, 4, shape, at)


ENTRIES = [
    both_sides(
        "convolution",
        [activate_kernel, activate_backward_kernel],
        there_and_back,
        [Case(name, partial(sequences, shape, dtype, full), large) for name, shape, dtype, full, large in SHAPES],
        batch=Batching(["arguments[1]", "arguments[3]", "result[0]", "result[1]"], "arguments[0]"),
    ),
    both_sides(
        "convolution_cached",
        [activate_kernel],
        steps_then_prefills,
        [Case(name, partial(cached, shape, dtype, full), large) for name, shape, dtype, full, large in SHAPES],
        settings=[
            constants(forward_kernel, ["awkward", "800m"], SPAN_SETTINGS=each, VERIFY_SETTINGS=each)
            for each in (forward_kernel.SPAN_SETTINGS, forward_kernel.DECODE_SETTINGS, forward_kernel.VERIFY_SETTINGS)
        ],
        batch=Batching(["arguments[3]", "arguments[5]"], "arguments[0]", state=["arguments[1]", "arguments[2]"]),
    ),
]
