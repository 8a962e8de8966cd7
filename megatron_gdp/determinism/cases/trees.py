"""Trees of drafts through every op, and attention within a bidirectional block."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops import convolution
from ...ops.arena import Arena, Rings
from ...ops.arena import kernel as arena_kernel
from ...ops.arena import reference as arena_reference
from ...ops.attention import PAGE_TOKENS, AttentionShape
from ...ops.attention import twins as attention_twins
from ...ops.attention.hopper.step import group_split_kernel
from ...ops.attention.rotate import rotate_kernel
from ...ops.attention.step import merge_kernel, split_kernel
from ...ops.batch import MAX_STEP, Column
from ...ops.convolution.forward_kernel import activate_kernel
from ...ops.gdp import settings, twins
from ...ops.gdp.hopper.step import warp_step_kernel
from ...ops.gdp.layout import Geometry
from ...ops.gdp.step import mix_step_kernel, step_kernel
from ...ops.paths import op as paths_op
from ...ops.paths.kernel import trace_kernel
from ...ops.paths.reference import pack_route, trace_paths
from ...ops.sequences import Layout, commit_kernel, layout_kernel, penalty_kernels, reference
from ...ops.sequences import op as sequences_op
from ..entry import Case, Entry
from ..forcing import choices
from . import attention, gdp, sequences
from .convolution import layer
from .gdp import AWKWARD, BF16, LARGE, SMALL


def _parents(rows: int, drafts: int = MAX_STEP - 1) -> Tensor:
    """Trees from bushy to deep."""
    index = torch.arange(drafts)
    return (index - 1 - (torch.rand(rows, drafts) ** (1 + 3 * torch.rand(rows, 1)) * (index + 1)).long()).int()


def _paths(segments: Tensor) -> Tensor:
    return trace_paths(segments, _parents(len(segments)).to(segments.device))


def _trace(drafts: int, device: torch.device) -> tuple[Any, ...]:
    segments = gdp.cached_segments(SMALL, 8, 20, device)[0]
    parents = _parents(len(segments), drafts)
    return segments, torch.where(torch.rand(parents.shape) < 0.1, parents * 9, parents).to(device)


def _moves(paged: bool, device: torch.device) -> tuple[Any, ...]:
    routes = [[], [0, 1], [6], [1, 2, 3, 4, 5, 6], [0, 2, 5]]
    sizes = [(PAGE_TOKENS, 8), (PAGE_TOKENS, 600)] if paged else [(10, 1), (24, 512), (24, 1030)]
    arena = Arena([torch.empty(1, *size, device="meta") for size in sizes], 2 * len(routes), device)
    moves = [(slot - 1, 58 + slot, pack_route(route), len(route)) for slot, route in enumerate(routes)]
    pages = torch.randperm(2 * len(routes)).view(-1, 2).int().to(device) if paged else None
    return arena.words.random_(), Rings(arena, arena.tensors).pieces, arena.words.new_tensor(moves), pages


def _gdp(shape: Geometry, dtype: torch.dtype, max_step: int, requests: int, device: torch.device) -> tuple[Any, ...]:
    segments, stream, out, memory, *_ = gdp.cached(shape, dtype, max_step, requests, device)
    return segments, stream.q, out, memory, max_step, shape, 0.3, _paths(segments)


def _convolution(shape: Geometry, full: bool, device: torch.device) -> tuple[Any, ...]:
    segments, rows = gdp.cached_segments(shape, 8, 3, device)
    segments[-1, Column.CONFIRMED], segments[-2, Column.POSITION] = 3, 1
    projected, weights, out, _, at = layer(rows, shape, BF16, full, device)
    projected[-2, ::3], projected[-2, 1::3] = math.nan, math.inf
    history = torch.randn(len(segments), 10, at.b - at.v, device=device).to(BF16) if full else None
    memory = gdp.random_memory(len(segments), 8, shape, BF16, device)
    return segments, None, projected, weights, out, memory, history, 8, shape, at, _paths(segments)


def _attend(
    tree: bool, max_step: int, shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device
) -> tuple[Any, ...]:
    passes = [(at, max_step) for at in (0, 60, 62, 63, longest - 21)] + [(9, 1), (70, 3), (5, 20)]
    segments, _, heads, seen, pages = attention.paged_pass(passes, max_step, shape, dtype, device)
    segments[2, Column.CONFIRMED] = 2
    paths = _paths(segments) if tree else None
    out = attention.blank_heads(heads).q
    return segments, seen, pages, out, max_step, shape, 0.3, paths, not tree, attention.unwritten(heads)


def _rotate(shape: AttentionShape, dtype: torch.dtype, longest: int, device: torch.device) -> tuple[Any, ...]:
    segments, _, heads, seen, pages = attention.paged_pass(attention.mixed_passes(8, longest), 8, shape, dtype, device)
    into, transforms = (
        seen._replace(q=attention.blank_heads(heads).q),
        attention.random_transforms(shape, dtype, device),
    )
    return segments, None, heads, into, *transforms, pages, 8, shape, _paths(segments)


def _lay_out(width: int, decodes: int, device: torch.device) -> tuple[Any, ...]:
    *arguments, chain = sequences.layout_arguments(width, decodes, 9, True, device)
    parents = _parents(*chain.shape)
    return *arguments, torch.where(torch.rand(chain.shape) < 0.1, parents * 3 + 1, parents).to(device), True


def _laid_out(width: int, decodes: int, device: torch.device) -> tuple[tuple[Any, ...], Layout]:
    arguments = _lay_out(width, decodes, device)
    return arguments[:3], reference.lay_out(*arguments)


def _commit(width: int, decodes: int, device: torch.device) -> tuple[Any, ...]:
    tables, layout = _laid_out(width, decodes, device)
    picked = torch.randint_like(layout.head_rows, sequences.VOCAB_SIZE)
    return *tables[:2], *layout[:3], picked, -torch.rand_like(layout.top_p), layout.paths


def _penalize(width: int, decodes: int, device: torch.device) -> tuple[Any, ...]:
    tables, layout = _laid_out(width, decodes, device)
    return torch.randn(len(layout.head_rows), 128, device=device).to(BF16), *tables, *layout[:3], layout.paths


def _entry(name: str, kernels: list[Any], pair: Any, cases: list[Case], **more: Any) -> Entry:
    return Entry(f"trees.{name}", kernels, pair.kernel, pair.reference, cases, **more)


def _steps(arguments: Any, decodes: int) -> list[Case]:
    return [
        Case("two-drafts", partial(arguments, 3, 6)),
        Case("seven-drafts", partial(arguments, 8, decodes)),
        Case("full-step", partial(arguments, 8, 256), gpu_only=True),
    ]


ENTRIES = [
    _entry("trace", [trace_kernel], paths_op.trace, [Case(f"{n}-drafts", partial(_trace, n)) for n in (3, 7)]),
    Entry(
        "trees.keep_paths",
        [arena_kernel.keep_paths_kernel],
        arena_kernel.keep_paths,
        arena_reference.keep_paths,
        [Case("rings", partial(_moves, False)), Case("pages", partial(_moves, True))],
    ),
    _entry(
        "convolution",
        [activate_kernel],
        convolution.forward,
        [
            Case("small", partial(_convolution, SMALL, True)),
            Case("bare", partial(_convolution, AWKWARD, False), gpu_only=True),
            Case("800m", partial(_convolution, LARGE, True), gpu_only=True),
        ],
    ),
    _entry(
        "gdp_step",
        [mix_step_kernel, step_kernel, warp_step_kernel],
        twins.step,
        [
            Case("small", partial(_gdp, SMALL, BF16, 8, 3)),
            *(Case(name, partial(_gdp, shape, dtype, 8, 5), True) for name, shape, dtype, _ in gdp.SHAPES[1:]),
            Case("800m-many", partial(_gdp, LARGE, BF16, 4, 34), gpu_only=True, sanitize=True),
        ],
        settings=[
            *choices(settings, "tree_step", [settings.tree_step(LARGE, n) for n in (1, 256)], ["small"]),
            *gdp.settings_by_count("warp_step", "800m-many", LARGE, 3),
        ],
    ),
    _entry("rotate", [rotate_kernel], attention_twins.rotate, attention.cases_by_shape("", _rotate, slice(1, 3))),
    _entry(
        "attention_step",
        [split_kernel, group_split_kernel, merge_kernel],
        attention_twins.step,
        [
            *attention.cases_by_shape("", partial(_attend, True, 8)),
            *attention.cases_by_shape(" bidirectional", partial(_attend, False, 7), slice(0, 3, 2)),
            Case("gated block", partial(_attend, False, 4, attention.GATED, torch.float16, 600), True, sanitize=True),
        ],
    ),
    _entry("lay_out", [layout_kernel.layout_kernel], sequences_op.lay_out, _steps(_lay_out, 22)),
    _entry(
        "penalize",
        [penalty_kernels.tally_kernel, penalty_kernels.penalize_kernel],
        sequences_op.penalize,
        _steps(_penalize, 8)[1:],
    ),
    _entry("commit", [commit_kernel.commit_kernel], sequences_op.commit_paths, _steps(_commit, 33)),
]
