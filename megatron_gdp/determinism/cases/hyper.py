"""Cases for the kernels of the hyper-connections."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.hyper import InputNorm, Mixing, backward_reference, head, post, pre, project, reference
from ...ops.hyper.gates_backward import gates_backward_kernel, launch_gates_backward
from ...ops.hyper.layout import padded_logits
from ...ops.hyper.overlaps import launch_overlaps, overlaps_kernel
from ...ops.hyper.streams_backward import launch_streams_backward, streams_backward_kernel
from ..entry import ROW_BY_ROW, Batching, Entry, cases_for
from ..forcing import constants


@dataclass(frozen=True)
class _Shape:
    rows: int
    count: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    iterations: int = 20
    variant: bool = False  # in place and for inference; in the backward, of an hc_head
    gpu_only: bool = False

    def activation(self, device: torch.device, *middle: int) -> Tensor:
        """Row 0 is zero, and row 1 large."""
        values = torch.randn(self.rows, *middle, self.width, device=device)
        values[0] = 0.0
        values[1] *= 60.0
        return values.to(self.dtype)

    def streams(self, device: torch.device) -> Tensor:
        return self.activation(device, self.count)

    def per_row(self, device: torch.device, columns: int) -> Tensor:
        return torch.randn(self.rows, columns, device=device)

    def mix(self, device: torch.device) -> Tensor:
        return self.per_row(device, self.count * (self.count + 1))

    def mixing(self, device: torch.device, of_head: bool) -> Mixing:
        """The first two biases saturate a gate each way, and the last a row of the softmax."""
        size, length = self.count * (1 if of_head else self.count + 2), self.count * self.width
        bias = torch.randn(size, device=device)
        if not of_head:
            bias[:1], bias[self.count : self.count + 1], bias[-1:] = 40.0, -120.0, 100.0
        scales = tuple(torch.rand(1, device=device) + 0.5 for _ in range(1 if of_head else 3))
        return Mixing(torch.randn(size, length, device=device) * length**-0.5, bias, scales)


def _pre(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    norm = InputNorm(torch.randn(shape.width, device=device).to(shape.dtype), 1e-5, shape.variant)
    return shape.streams(device), shape.mixing(device, False), norm, shape.iterations, not shape.variant


def _post(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    streams = shape.streams(device)
    return streams, shape.activation(device), shape.mix(device), streams if shape.variant else shape.streams(device)


def _head(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    return shape.streams(device), shape.mixing(device, True)


def _total(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    return shape.streams(device), 1.0 / shape.count


def _next_and_mix(shape: _Shape, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if shape.variant else (shape.streams(device), shape.mix(device))


def _overlaps(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    return shape.streams(device), shape.activation(device), *_next_and_mix(shape, device)


def _gates_backward(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    mixing, dmix = shape.mixing(device, shape.variant), None if shape.variant else shape.mix(device)
    logits = shape.per_row(device, len(mixing.weight) + 1)
    return logits, shape.per_row(device, shape.count), dmix, mixing, shape.iterations, shape.dtype


def _streams_backward(shape: _Shape, device: torch.device) -> tuple[Any, ...]:
    weight = shape.mixing(device, shape.variant).weight
    dproducts = shape.per_row(device, padded_logits(len(weight))).to(shape.dtype)
    per_row = shape.streams(device), shape.activation(device), dproducts, shape.per_row(device, shape.count + 1)
    return *per_row, weight, *_next_and_mix(shape, device)


_SHAPES = {
    "two streams": _Shape(3, 2, 300, torch.float16, iterations=2),
    "four streams": _Shape(9, 4, 128),
    "odd width, variant": _Shape(3, 4, 1027, iterations=1, variant=True),
    "many rows": _Shape(301, 4, 1024, gpu_only=True),
    "wide, variant": _Shape(35, 4, 5120, variant=True, gpu_only=True),
}


def _rows(*places: int) -> Batching:
    return Batching([*(f"arguments[{place}]" for place in places), "result"])


ENTRIES = [
    Entry(
        "hyper.pre",
        [project.project_kernel, pre.pre_kernel],
        pre.launch_pre,
        reference.pre_reference,
        cases_for(_SHAPES, _pre),
        settings=[constants(project, ["two streams", "many rows"], FEW_ROWS=rows) for rows in (0, math.inf)],
        batch=_rows(0),
    ),
    Entry(
        "hyper.post",
        [post.post_kernel],
        post.launch_post,
        reference.post_reference,
        cases_for(_SHAPES, _post),
        batch=Batching(["arguments"]),
    ),
    Entry(
        "hyper.head",
        [head.head_kernel],
        head.launch_head,
        reference.head_reference,
        cases_for(_SHAPES, _head),
        settings=[constants(head, ["two streams", "many rows"], FEW_ROWS=rows) for rows in (0, math.inf)],
        batch=_rows(0),
    ),
    Entry(
        "hyper.total",
        [post.total_kernel],
        post.launch_total,
        reference.total_reference,
        cases_for(_SHAPES, _total),
        batch=ROW_BY_ROW,
    ),
    Entry(
        "hyper.overlaps",
        [overlaps_kernel],
        launch_overlaps,
        backward_reference.overlaps_reference,
        cases_for(_SHAPES, _overlaps),
        batch=ROW_BY_ROW,
    ),
    Entry(
        "hyper.gates_backward",
        [gates_backward_kernel],
        launch_gates_backward,
        backward_reference.gates_backward_reference,
        cases_for(_SHAPES, _gates_backward),
        batch=_rows(0, 1, 2),
    ),
    Entry(
        "hyper.streams_backward",
        [streams_backward_kernel],
        launch_streams_backward,
        backward_reference.streams_backward_reference,
        cases_for(_SHAPES, _streams_backward),
        batch=_rows(0, 1, 2, 3, 5, 6),
    ),
]
