"""The gated delta product: whole sequences with their gradients, prefills and steps."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.batch import Batch
from ...ops.gdp import settings, twins
from ...ops.gdp.hopper.gradients import group_gradients_kernel
from ...ops.gdp.hopper.scan import group_scan_kernel
from ...ops.gdp.hopper.step import warp_step_kernel
from ...ops.gdp.layout import Geometry, Memory, Stream, geometry
from ...ops.gdp.pair_gradients import pair_gradients_kernel
from ...ops.gdp.prepare import prepare_kernel
from ...ops.gdp.reverse_scan import reverse_scan_kernel
from ...ops.gdp.scan import scan_kernel
from ...ops.gdp.state_gradients import state_gradients_kernel
from ...ops.gdp.step import mix_step_kernel, step_kernel
from ...ops.segments import cut_piece, plan_spans
from ...ops.segments import kernel as segment_kernels
from ..entry import Batching, Case, Entry, Setting
from ..forcing import choices

BF16, FP16 = torch.bfloat16, torch.float16
SMALL = geometry(2, 1, 32, 32, 3, False)
AWKWARD = geometry(2, 2, 40, 80, 2, True)
LARGE = geometry(32, 8, 128, 64, 3, False)
# Name, shape, dtype, and whether it needs a GPU. Together they reach every launch setting.
SHAPES = [
    ("small", SMALL, BF16, False),
    ("awkward-precise", AWKWARD, BF16, False),
    ("m4-fp16", geometry(2, 1, 64, 64, 4, False), FP16, False),
    ("800m", LARGE, BF16, True),
    ("800m-precise", geometry(32, 8, 128, 64, 3, True), BF16, True),
    ("m1-qwen", geometry(4, 2, 128, 128, 1, False), BF16, True),
    ("widest", geometry(2, 1, 256, 256, 2, True), BF16, True),
]


def random_stream(tokens: int, shape: Geometry, dtype: torch.dtype, device: torch.device) -> Stream:
    """Correlated unit keys, decays from none to a reset, and beta up to its limit."""
    q, k, v, g, beta = (x.normal_() for x in Stream.empty(tokens, shape, torch.float32, device))
    q, k = F.normalize(q, dim=-1), F.normalize(k + torch.randn_like(k[:1]), dim=-1)
    g = -(3 * g - 3).exp()
    beta = (4 * beta).sigmoid() * (2 if shape.precise else 1)
    return Stream(q.to(dtype), k.to(dtype), v.to(dtype), g, beta)


def packed_segments(lengths: Sequence[int], device: torch.device) -> Tensor:
    return Batch.from_offsets(torch.tensor([0, *itertools.accumulate(lengths)], device=device)).segments


def cached_segments(shape: Geometry, max_step: int, requests: int, device: torch.device) -> tuple[Tensor, int]:
    """A pass with padding, an unused row, prefills and steps from all over a chunk; and its number of rows."""
    size = shape.chunk_tokens
    # Count, position, settled and confirmed.
    prefills = [(count, at, at, count) for count, at in ((3 * size + 2, 0), (2 * size, size + 3), (max_step + 1, size))]
    steps = [
        (max_step - index // 3 % max_step, settled + index % max_step, settled, 1)
        for index, settled in enumerate(range(size - 3, size - 3 + requests))
    ]
    rows = [(19, 0, 0, 1), *prefills, (1, 0, 0, 1), (0, 0, 0, 0), *steps]
    starts = [0, *itertools.accumulate(row[0] for row in rows)]
    slots = [-1, *range(len(rows) - 1)[::-1]]
    table = [(start, row[0], slot, *row[1:]) for start, slot, row in zip(starts, slots, rows, strict=False)]
    return torch.tensor(table, dtype=torch.int32, device=device), starts[-1]


def random_memory(slots: int, max_step: int, shape: Geometry, dtype: torch.dtype, device: torch.device) -> Memory:
    memory = Memory.zeros(slots, max_step, shape, dtype, device)
    memory.rounded_state.copy_(memory.state.normal_())
    for ring, new in zip(memory[2:], random_stream(slots * memory.ring, shape, dtype, device)[1:], strict=True):
        ring.copy_(new.view_as(ring))
    return memory


def sequences(shape: Geometry, dtype: torch.dtype, states: bool, device: torch.device) -> tuple[Any, ...]:
    lengths = [
        1,
        shape.block_tokens,
        0,
        (7 if device.type == "cuda" else 2) * shape.block_tokens + shape.chunk_tokens + 3,
    ]
    stream = random_stream(sum(lengths), shape, dtype, device)
    out_grad = torch.randn(sum(lengths), shape.heads, shape.value_dim, device=device).to(dtype)
    initial, final_grad = torch.randn(2, len(lengths), shape.heads, shape.value_dim, shape.key_dim, device=device)
    return (
        packed_segments(lengths, device),
        stream,
        out_grad,
        *((initial, final_grad) if states else (None, None)),
        shape,
    )


def there_and_back(
    side: str,
    segments: Tensor,
    stream: Stream,
    out_grad: Tensor,
    initial: Tensor | None,
    final_grad: Tensor | None,
    shape: Geometry,
) -> tuple[Any, ...]:
    blocks = getattr(plan_spans, side)(segments, len(stream.q), shape.block_tokens, 0, shape.chunk_tokens)
    states = initial is not None
    out, final, saved = getattr(twins.forward, side)(segments, blocks, stream, initial, shape, 0.3, states, True)
    kept = (segments, blocks, stream.for_backward(), saved)
    return out, final, getattr(twins.backward, side)(*kept, out_grad, final_grad, shape, 0.3, states)


def cached(shape: Geometry, dtype: torch.dtype, max_step: int, requests: int, device: torch.device) -> tuple[Any, ...]:
    segments, rows = cached_segments(shape, max_step, requests, device)
    stream = random_stream(rows, shape, dtype, device)
    out = torch.full((rows, shape.heads, shape.value_dim), 7.0, dtype=dtype, device=device)
    return segments, stream, out, random_memory(len(segments), max_step, shape, dtype, device), max_step, shape


def step(
    side: str, segments: Tensor, stream: Stream, out: Tensor, memory: Memory, max_step: int, shape: Geometry
) -> None:
    getattr(twins.step, side)(segments, stream.q, out, memory, max_step, shape, 0.3)


def prefill(
    side: str, segments: Tensor, stream: Stream, out: Tensor, memory: Memory, max_step: int, shape: Geometry
) -> None:
    blocks = getattr(plan_spans, side)(segments, len(out), shape.block_tokens, max_step, shape.chunk_tokens)
    getattr(twins.prefill, side)(segments, blocks, stream, out, memory, max_step, shape, 0.3)


def both_sides(name: str, kernels: Sequence[Any], run: Callable[..., Any], cases: Sequence[Case], **more: Any) -> Entry:
    return Entry(name, kernels, partial(run, "kernel"), partial(run, "reference"), cases, **more)


def settings_by_shape(*choosers: str) -> list[Setting]:
    """What any shape is given, tried on the small one, which fits them all."""
    values = {name: [getattr(settings, name)(shape) for _, shape, *_ in SHAPES] for name in choosers}
    return [setting for name in choosers for setting in choices(settings, name, values[name], ["small"])]


def settings_by_count(chooser: str, case: str, shape: Geometry, *more: Any) -> list[Setting]:
    """What any number of requests or programs is given."""
    values = [getattr(settings, chooser)(shape, 1 << power, *more) for power in range(12)]
    return choices(settings, chooser, values, [case])


def portable(*cases: str) -> list[Setting]:
    """The schedule that other chips run."""
    return choices(settings, "on_hopper", [False], cases)


STEPS = ("800m-decode", "800m-verify")
FROM_MEMORY = Batching(["arguments[1]", "arguments[2]"], "arguments[0]", state=["arguments[3]"])


ENTRIES = [
    Entry(
        "spans",
        [segment_kernels.plan_kernel],
        plan_spans.kernel,
        plan_spans.reference,
        [
            Case("packed", lambda device: (packed_segments([0, 3, 2700, 20, 0, 41], device), 2764, 20, 0, 10)),
            Case("cached", lambda device: (*cached_segments(SMALL, 4, 5, device), 20, 4, 10)),
        ],
    ),
    Entry(
        "pieces",
        [segment_kernels.piece_kernel],
        cut_piece.kernel,
        cut_piece.reference,
        [
            Case("packed", lambda device: (packed_segments([0, 3, 700, 20, 0, 41], device), 64, 728, 0, 10)),
            Case("cached", lambda device: (cached_segments(SMALL, 4, 5, device)[0], 16, 80, 4, 10)),
        ],
    ),
    both_sides(
        "gdp_chunk",
        [
            prepare_kernel,
            scan_kernel,
            reverse_scan_kernel,
            pair_gradients_kernel,
            state_gradients_kernel,
            group_scan_kernel,
            group_gradients_kernel,
        ],
        there_and_back,
        [Case(name, partial(sequences, shape, dtype, shape.precise), large) for name, shape, dtype, large in SHAPES],
        settings=[
            *settings_by_shape("scan", "pair_gradients", "state_gradients"),
            *settings_by_count("group_scan", "800m", LARGE),
            *portable("800m"),
        ],
        batch=Batching(
            ["arguments[1]", "arguments[2]", "result[0]", "result[2][0]"],
            "arguments[0]",
            sequences=["arguments[3]", "arguments[4]", "result[1]", "result[2][1]"],
        ),
    ),
    both_sides(
        "gdp_prefill",
        [prepare_kernel, scan_kernel, group_scan_kernel],
        prefill,
        [
            Case("awkward-precise", partial(cached, AWKWARD, BF16, 4, 1)),
            Case("800m", partial(cached, LARGE, BF16, 4, 1), gpu_only=True, sanitize=True),
        ],
        settings=settings_by_count("group_scan", "800m", LARGE),
        batch=FROM_MEMORY,
    ),
    both_sides(
        "gdp_step",
        [mix_step_kernel, step_kernel, warp_step_kernel],
        step,
        [
            *(Case(name, partial(cached, shape, dtype, 8, 5), large) for name, shape, dtype, large in SHAPES),
            Case("800m-decode", partial(cached, LARGE, BF16, 1, 34), gpu_only=True),
            Case("800m-verify", partial(cached, LARGE, BF16, 4, 34), gpu_only=True),
        ],
        settings=[
            *settings_by_count("mix_step", "small", SMALL),
            *settings_by_count("step", "small", SMALL),
            *(setting for case in STEPS for setting in settings_by_count("warp_step", case, LARGE, 1)),
            *portable("800m-verify"),
        ],
        batch=FROM_MEMORY,
    ),
]
