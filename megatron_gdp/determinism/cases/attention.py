"""Attention: whole sequences with their gradients, and passes over pages."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.attention import PAGE_TOKENS, AttentionCache, AttentionShape, HeadNorm, rotary_steps, settings, twins
from ...ops.attention.backward import key_gradients_kernel, query_gradients_kernel
from ...ops.attention.hopper.prefill import group_prefill_kernel
from ...ops.attention.hopper.step import group_split_kernel
from ...ops.attention.layout import SPAN_TOKENS, Heads
from ...ops.attention.prefill import prefill_kernel
from ...ops.attention.rotate import rotate_backward_kernel, rotate_kernel
from ...ops.attention.step import merge_kernel, split_kernel
from ...ops.segments.reference import plan_spans
from ..entry import Batching, Case, Entry, Setting
from ..forcing import choices, constants
from .gdp import packed_segments

BF16, FP16 = torch.bfloat16, torch.float16
SMALL, AWKWARD = AttentionShape(2, 1, 32), AttentionShape(6, 2, 40, gated=True)
GATED = AttentionShape(6, 2, 64, gated=True)  # wide enough for the Hopper schedules
# Name, shape, dtype, tokens of the longest sequence, and whether it needs a GPU. They reach every launch setting.
SHAPES = [
    ("small", SMALL, BF16, 530, False),
    ("awkward-fp16", AWKWARD, FP16, 70, False),
    ("800m", AttentionShape(16, 8, 64), BF16, 1100, True),
    ("wide-groups", AttentionShape(12, 1, 128), BF16, 1100, True),
    ("qwen", AttentionShape(8, 2, 256, gated=True), BF16, 700, True),
]


def _heads(rows: int, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> Heads:
    """Rows of many sizes, so that some softmaxes are flat and others sharp."""
    projected = torch.randn(rows, shape.projection_width, device=device) * 2 * torch.rand(rows, 1, device=device)
    return Heads.of(projected.to(dtype), shape)


def blank_heads(heads: Heads) -> Heads:
    return Heads._make(None if x is None else x.new_full(x.shape, math.nan) for x in heads)


def random_transforms(
    shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, HeadNorm | None]:
    pairs = shape.head_dim // (8 if shape.gated else 2)
    rotary = rotary_steps(1e4 ** -torch.linspace(0, 1, pairs)).to(device)
    q_weight, k_weight = torch.randn(2, shape.head_dim, device=device).to(dtype)
    return rotary, None if shape == SMALL else HeadNorm(q_weight, k_weight, 1e-6, zero_centered=shape.gated)


def _packed(longest: int, device: torch.device) -> tuple[Tensor, Tensor, int]:
    lengths = (3, longest, 0, 1, 64)
    segments = packed_segments(lengths, device)
    return segments, plan_spans(segments, sum(lengths), SPAN_TOKENS, 0, 1), sum(lengths)


def paged_pass(
    passes: Sequence[tuple[int, int]], max_step: int, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Heads, Heads, Tensor]:
    """Padding and then `passes` of (position, count), on shuffled pages with NaN wherever no token is."""
    ends = [position + count for position, count in passes]
    width = max(ends) // PAGE_TOKENS + 1
    pages = torch.randperm(len(passes) * width).view(-1, width).int().to(device)
    cache = AttentionCache.allocate(shape, pages.numel(), dtype, device)
    unused = torch.arange(width * PAGE_TOKENS, device=device) >= torch.tensor(ends, device=device)[:, None]
    for pool in cache.tensors():
        stale = unused.view(-1, PAGE_TOKENS, 1, 1)
        pool[pages.flatten()] = torch.randn(pool.shape, device=device).to(dtype).masked_fill(stale, math.nan)
    starts = list(itertools.accumulate((count for _, count in passes), initial=11))
    table = [(0, 11, -1, 0, 0, 11)] + [
        (starts[slot], count, slot, position, position, 1 if count <= max_step else count)
        for slot, (position, count) in enumerate(passes)
    ]
    segments, heads = torch.tensor(table, dtype=torch.int32, device=device), _heads(starts[-1], shape, dtype, device)
    return segments, plan_spans(segments, starts[-1], SPAN_TOKENS, max_step, 1), heads, cache.beside(heads), pages


def unwritten(heads: Heads) -> Heads | None:
    """New keys and values for a kernel to write to the pages. Those of one shape are there already."""
    return None if heads.v.shape[-1] == 128 else heads


def mixed_passes(max_step: int, longest: int) -> list[tuple[int, int]]:
    steps = [(0, 1), (63, max_step), (longest - 20, 0), (511, max_step), (longest, 1)]
    return [(0, max_step + 1), *steps, (max(longest - 100, 5), 131)]


def _whole(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, spans, rows = _packed(longest, device)
    heads, lse = _heads(rows, shape, dtype, device), torch.full((shape.heads, rows), math.nan, device=device)
    return segments, spans, heads, None, blank_heads(heads).q, lse, 0, shape, shape.head_dim**-0.5


def _prefill(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, spans, heads, seen, pages = paged_pass(mixed_passes(4, longest), 4, shape, dtype, device)
    return segments, spans, seen, pages, blank_heads(heads).q, None, 4, shape, 0.3, unwritten(heads)


def _step(
    max_step: int, shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device
) -> tuple[Any, ...]:
    segments, _, heads, seen, pages = paged_pass(mixed_passes(max_step, longest), max_step, shape, dtype, device)
    heads.v[::3, :, :, 0] = math.inf  # which a draft must not store
    return segments, seen, pages, blank_heads(heads).q, max_step, shape, 0.3, None, False, unwritten(heads)


def _crowded_step(device: torch.device) -> tuple[Any, ...]:
    """So many sequences that each program of the long one takes several splits."""
    shape = AttentionShape(16, 8, 64)
    segments, _, heads, seen, pages = paged_pass([(5000, 1), *((n, 1) for n in range(70))], 1, shape, BF16, device)
    return segments, seen, pages, blank_heads(heads).q, 1, shape, 0.125, None, False, heads


def _backward(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, spans, heads, _, out, lse, *_, scale = arguments = _whole(shape, dtype, longest // 2 + 40, device)
    twins.prefill.reference(*arguments)
    return segments, spans, heads, out, lse, torch.randn_like(out), blank_heads(heads), shape, scale


def _rotate(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, spans, rows = _packed(70, device)
    heads = _heads(rows, shape, dtype, device)
    return segments, spans, heads, blank_heads(heads), *random_transforms(shape, dtype, device), None, 0, shape


def _store(
    steps: bool, plain: bool, shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device
) -> tuple[Any, ...]:
    segments, spans, heads, seen, pages = paged_pass(mixed_passes(3, longest), 3, shape, dtype, device)
    heads.v[:, :, :, 0], heads.v[:, :, :, 1] = math.inf, math.nan
    transforms = (None, None) if plain else random_transforms(shape, dtype, device)
    return (
        segments,
        None if steps else spans,
        heads,
        seen._replace(q=blank_heads(heads).q),
        *transforms,
        pages,
        3,
        shape,
    )


def _rotate_backward(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, spans, heads, grads, *transforms = _rotate(shape, dtype, longest, device)[:6]
    return segments, spans, heads, _heads(len(heads.q), shape, dtype, device), grads, *transforms, shape


def cases_by_shape(
    suffix: str, arguments: Callable[..., tuple[Any, ...]], shapes: slice = slice(None), batch: Batching | None = None
) -> list[Case]:
    return [
        Case(name + suffix, partial(arguments, *sizes), gpu_only, batch=batch)
        for name, *sizes, gpu_only in SHAPES[shapes]
    ]


def _replanned(max_step: int, segments: Tensor, spans: Tensor | None, heads: Heads, *rest: Any) -> tuple[Any, ...]:
    spans = None if spans is None else plan_spans(segments, len(heads.q), SPAN_TOKENS, max_step, 1)
    return segments, spans, heads, *rest


def _batching(max_step: int | None, *rows: str, **more: Any) -> Batching:
    """`rows` are selectors among the arguments. With a `max_step`, the second argument holds the spans."""
    rebuild = None if max_step is None else partial(_replanned, max_step)
    return Batching([f"arguments{selector}" for selector in rows], "arguments[0]", rebuild=rebuild, **more)


def _launches(cases: Sequence[str], *tables: dict[int, settings.Launch]) -> list[Setting]:
    """Those of every head width, tried on a narrow head, which fits them all."""
    return choices(settings, "choose", (launch for table in tables for launch in table.values()), cases)


_PAGED = _batching(4, "[2][0]", "[2][1]", "[4]", "[9]", state=["arguments[2][2]", "arguments[2][3]"])
_STORED = _batching(3, "[2]", "[3][0]", "[3][1]", state=["arguments[3][2]", "arguments[3][3]"])


def _entry(name: str, kernels: Sequence[Any], cases: Sequence[Case], **more: Any) -> Entry:
    pair = getattr(twins, name)
    return Entry(f"attention.{name}", kernels, pair.kernel, pair.reference, cases, **more)


ENTRIES = [
    _entry(
        "prefill",
        [prefill_kernel, group_prefill_kernel],
        [
            *cases_by_shape("", _whole),
            *cases_by_shape(" paged", _prefill, batch=_PAGED),
            Case("gated-fp16 paged", partial(_prefill, GATED, FP16, 600), gpu_only=True, batch=_PAGED, sanitize=True),
        ],
        settings=[
            *_launches(["awkward-fp16", "small paged"], settings.PREFILL),
            *choices(settings, "on_hopper", [False], ["800m paged", "wide-groups"]),
        ],
        batch=_batching(0, "[2]", "[4]", "[5]", axes={"arguments[5]": 1}),
    ),
    _entry(
        "step",
        [split_kernel, group_split_kernel, merge_kernel],
        [
            *cases_by_shape(" decode", partial(_step, 1), slice(0, None, 2)),
            *cases_by_shape(" verify", partial(_step, 4), slice(2, 3)),
            *cases_by_shape(" widest verify", partial(_step, 8), slice(1, None)),
            Case("gated-fp16 verify", partial(_step, 3, GATED, FP16, 9000), gpu_only=True, sanitize=True),
            Case("wide-groups decode", partial(_step, 1, *SHAPES[3][1:4]), gpu_only=True),
            Case("crowded", _crowded_step, gpu_only=True),
        ],
        settings=[
            *_launches(["small decode"], settings.STEP),
            *choices(settings, "on_hopper", [False], ["800m verify"]),
            constants(settings, ["800m verify"], FEW_GROUPS=1024),
            constants(settings, ["wide-groups decode", "qwen decode"], FEW_GROUPS=0),
            constants(settings, ["small decode", "800m verify"], STEP_PROGRAMS=1, FEWEST_LANES=1),
        ],
        batch=_batching(None, "[1][0]", "[1][1]", "[3]", "[9]", state=["arguments[1][2]", "arguments[1][3]"]),
    ),
    _entry(
        "backward",
        [query_gradients_kernel, key_gradients_kernel],
        cases_by_shape("", _backward),
        settings=_launches(["awkward-fp16"], settings.QUERY_GRADIENTS, settings.KEY_GRADIENTS),
        batch=_batching(0, "[2]", "[3]", "[4]", "[5]", "[6]", axes={"arguments[4]": 1}),
    ),
    _entry(
        "rotate",
        [rotate_kernel],
        [
            *cases_by_shape("", _rotate, batch=_batching(0, "[2]", "[3]")),
            *cases_by_shape(" steps", partial(_store, True, False)),
            *cases_by_shape(" prefills", partial(_store, False, False), slice(2)),
            *cases_by_shape(" plain steps", partial(_store, True, True), slice(0, 3, 2)),
            *cases_by_shape(" plain prefills", partial(_store, False, True), slice(0, 3, 2)),
        ],
        batch=_STORED,
    ),
    _entry(
        "rotate_backward",
        [rotate_backward_kernel],
        cases_by_shape("", _rotate_backward),
        batch=_batching(0, "[2]", "[3]", "[4]"),
    ),
]
