"""Attention for short segments: the splits run side by side, and a second kernel merges them in order.

A row of these kernels is one of a segment's tokens in one of a group's heads, so a group reads its pages once. Both
start while the kernel before them still runs, and read the segment table, which is older, before they wait for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from ..arithmetic import eager
from ..arithmetic.launch import await_inputs, launch
from ..paths.kernel import load_node, offset_at, owned
from ..segments.kernel import step_part
from . import layout, settings, softmax
from .hopper.step import group_split_kernel
from .hopper.tiles import describe, keys_and_values
from .layout import AttentionShape, Heads
from .rotate import rotate
from .softmax import LOWEST_TOP, SPLIT_PAGES
from .tiles import PAGE_TOKENS, all_spaced, load_heads, spaced, store_heads

MANY, FEW = tl.constexpr(16), tl.constexpr(8)  # splits that are merged at a time


@triton.jit
def place(index: tl.tensor, S: tl.constexpr, MAX_STEP: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """The segment, the group and the rows of a program."""
    TILES: tl.constexpr = (MAX_STEP * S.members + ROWS - 1) // ROWS
    return index // (TILES * S.groups), index // TILES % S.groups, index % TILES * ROWS


@triton.jit
def parts_at(parts: tl.tuple, split: tl.tensor, row: tl.tensor, S: tl.constexpr, MAX_STEP: tl.constexpr) -> tl.tuple:
    at = split * (MAX_STEP * S.members) + row
    return parts[0] + at, parts[1] + at, parts[2] + at[:, None] * S.head_tile + tl.arange(0, S.head_tile)[None, :]


@triton.jit
def absorb_paths(
    state: tl.tuple,
    heads: tl.tuple,
    tree: tl.tuple,
    table: tl.tensor,
    page: tl.tensor,
    token: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """A page that holds drafts: each path gathers its own into their positions, and only its rows see the page."""
    queries, k, v = heads
    paths, segment, drafts, confirmed, end = tree
    depth, offset = tl.arange(0, PAGE_TOKENS) + page * PAGE_TOKENS - drafts, token - confirmed
    causal = depth[None, :] < load_node(paths, segment, offset)[1][:, None]
    # A draft is stored at its position or a few later.
    here, following = tl.load(table + page), tl.load(table + page + 1, (page + 1) * PAGE_TOKENS < end, 0)
    for draft in tl.range(tl.maximum(end - drafts, 1), num_stages=1, disable_licm=True):
        route, length, owns = load_node(paths, segment, draft)
        if owns != 0 and page * PAGE_TOKENS < drafts + length:
            stored = drafts + offset_at(route, depth)
            home = tl.where(stored // PAGE_TOKENS == page, here, following).to(tl.int64)
            at = here * 0, home * PAGE_TOKENS + stored % PAGE_TOKENS, depth < length
            keys, values = load_heads(k, at, group, 0, S), load_heads(v, at, group, 0, S)
            scores = softmax.causal_scores(queries, keys, causal & owned(owns, offset)[:, None])
            state = softmax.absorb(state, scores, values, scale)
    return state


@triton.jit(do_not_specialize=["table_width"])
def split_kernel(
    segments: tl.tensor,
    paths: tl.tensor | None,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    pages: tl.tensor,
    parts: tl.tuple,
    table_width: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    MAX_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
) -> None:
    segment, group, first = place(tl.program_id(0), S, MAX_STEP, ROWS)
    start, tokens, slot, position, _, confirmed = step_part(segments, segment, MAX_STEP, 1)
    await_inputs()
    end, row, inner = position + tokens, first + tl.arange(0, ROWS), tl.arange(0, PAGE_TOKENS)
    last_page = tl.cdiv(end, PAGE_TOKENS)
    if (slot < 0) | (first >= tokens * S.members) | (tl.program_id(1) * SPLIT_PAGES >= last_page):
        return
    token = row // S.members
    queries = load_heads(q, (start, token, token < tokens), group, row % S.members, S)
    own = (segment * S.groups + group).to(tl.int64) * tl.cdiv(table_width, SPLIT_PAGES)
    common = last_page if paths is None else (position + confirmed) // PAGE_TOKENS  # pages that every path shares
    for split in range(tl.program_id(1), tl.cdiv(last_page, SPLIT_PAGES), tl.num_programs(1)):
        state = softmax.begin(ROWS, S)
        for page in range(split * SPLIT_PAGES, tl.minimum((split + 1) * SPLIT_PAGES, common)):
            key = inner + page * PAGE_TOKENS
            at = tl.load(pages + slot * table_width + page) * PAGE_TOKENS, inner, key < end
            keys, values = load_heads(k, at, group, 0, S), load_heads(v, at, group, 0, S)
            visible = key[None, :] < end if BIDIRECTIONAL else key[None, :] <= (position + token)[:, None]
            state = softmax.absorb(state, softmax.causal_scores(queries, keys, visible), values, scale)
        if paths is not None:
            tree, table = (paths, segment, position + confirmed, confirmed, end), pages + slot * table_width
            beyond = tl.minimum((split + 1) * SPLIT_PAGES, last_page)
            for page in tl.range(tl.maximum(split * SPLIT_PAGES, common), beyond, num_stages=1, disable_licm=True):
                state = absorb_paths(state, (queries, k, v), tree, table, page, token, group, scale, S)
        top, mass, total = softmax.close(state)
        tops, masses, totals = parts_at(parts, own + split, row, S, MAX_STEP)
        tl.store(tops, top, token < tokens)
        tl.store(masses, mass, token < tokens)
        tl.store(totals, total, (token < tokens)[:, None])


@triton.jit
def merge_several(
    merged: tl.tuple,
    at: tl.tuple,
    split: tl.tensor,
    splits: tl.tensor | None,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """COUNT splits from `split` on, in one trip to memory. Masks are slow, and without `splits` there are none."""
    tops, masses, totals = at[0] + split * ROWS, at[1] + split * ROWS, at[2] + tl.cast(split, tl.int64) * (ROWS * D)
    loaded: tl.tuple = ()
    for later in tl.static_range(COUNT):
        top, mass, total = tops + later * ROWS, masses + later * ROWS, totals + later * ROWS * D
        if splits is None:
            loaded += ((tl.load(top), tl.load(mass), tl.load(total)),)
        else:
            used = later < splits - split
            loaded += ((tl.load(top, used, LOWEST_TOP), tl.load(mass, used, 0.0), tl.load(total, used, 0.0)),)
    tl.debug_barrier()  # or the assembler saves registers by putting loads off
    for later in tl.static_range(COUNT):
        merged = softmax.merge(merged, loaded[later])
    return merged


@triton.jit(do_not_specialize=["table_width"])
def merge_kernel(
    segments: tl.tensor,
    gate: tl.tuple | None,
    parts: tl.tuple,
    out: tl.tuple,
    table_width: tl.tensor,
    S: tl.constexpr,
    MAX_STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # All that is older than the splits has finished by now, so the next kernel may already start loading.
    if tl.target_info.cuda_capability_geq(9, 0):
        cuda.gdc_launch_dependents()
    segment, group, first = place(tl.program_id(0), S, MAX_STEP, ROWS)
    start, tokens, slot, position, _, _ = step_part(segments, segment, MAX_STEP, 1)
    await_inputs()
    D: tl.constexpr = S.head_tile
    if slot < 0:
        zeros = tl.zeros((ROWS, D), tl.float32)
        for lowest in range(first, tokens * S.members, (MAX_STEP * S.members + ROWS - 1) // ROWS * ROWS):
            idle = lowest + tl.arange(0, ROWS)
            token = idle // S.members
            store_heads(out, (start, token.to(tl.int64), token < tokens), group, idle % S.members, zeros, S)
    elif first < tokens * S.members:
        # Each channel of a row merges by itself, so threads exchange nothing.
        SPLIT_ROWS: tl.constexpr = MAX_STEP * S.members
        element, splits = tl.arange(0, ROWS * D), tl.cdiv(position + tokens, SPLIT_PAGES * PAGE_TOKENS)
        own = (segment * S.groups + group).to(tl.int64) * tl.cdiv(table_width, SPLIT_PAGES) * SPLIT_ROWS
        own += tl.minimum(first + element // D, tokens * S.members - 1)
        at, whole = (parts[0] + own, parts[1] + own, parts[2] + own * D + element % D), splits // MANY * MANY
        zero = tl.zeros(element.shape, tl.float32)
        merged = zero + LOWEST_TOP, zero, zero
        for split in tl.range(0, whole, MANY, num_stages=1):
            merged = merge_several(merged, at, split, None, MANY, SPLIT_ROWS, D)
        for split in tl.range(whole, splits, FEW, num_stages=1):
            merged = merge_several(merged, at, split, splits, FEW, SPLIT_ROWS, D)
        row, result = first + tl.arange(0, ROWS), tl.reshape(softmax.normalize(merged[1], merged[2]), (ROWS, D))
        softmax.finish(
            result, gate, out, (start, row // S.members, row < tokens * S.members), group, row % S.members, S
        )


def _lanes(programs: int, splits: int) -> int:
    return min(splits, max(settings.FEWEST_LANES, settings.STEP_PROGRAMS // max(programs, 1)))


def step(
    segments: Tensor,
    heads: Heads,
    pages: Tensor,
    out: Tensor,
    max_step: int,
    shape: AttentionShape,
    scale: float,
    paths: Tensor | None = None,
    bidirectional: bool = False,
    fresh: Heads | None = None,
) -> None:
    q, gate, k, v = all_spaced(heads)
    rows, width, groups = max_step * shape.members, pages.shape[1], len(segments) * shape.groups
    splits = triton.cdiv(width, layout.SPLIT_PAGES)
    parts = tuple(out.new_empty(groups, splits, rows, size, dtype=torch.float32) for size in (1, 1, shape.head_tile))
    shared = (pages, parts, width, scale * eager.LOG2_E, shape, max_step)

    fits = paths is None and rows <= settings.GROUP_STEP_ROWS
    if fits and settings.on_hopper(settings.GROUP_STEP, shape.head_dim, out):
        at_once = settings.GROUP_STEP[shape.head_dim][groups > settings.FEW_GROUPS]
        launch(
            group_split_kernel,
            (groups, _lanes(groups, splits)),
            *(segments, q, (k, v), keys_and_values(fresh), describe(heads.k), describe(heads.v), *shared),
            *(max(triton.next_power_of_2(rows), 8), bidirectional, at_once),
            early=True,
        )
    else:
        if fresh is not None:
            rotate(segments, None, fresh, heads, None, None, pages, max_step, shape)
        chosen = settings.choose(settings.STEP, shape.head_tile)
        tile = chosen.rows * (1 if rows <= chosen.rows else 2)
        if paths is not None and tile * shape.head_tile > settings.TREE_TILE:
            chosen = chosen._replace(warps=2 * chosen.warps)
        programs = groups * triton.cdiv(rows, tile)
        arguments = (segments, paths, q, k, v, *shared, tile, bidirectional)
        launch(split_kernel, (programs, _lanes(programs, splits)), *arguments, early=True, **chosen.options(paged=True))

    tile = min(triton.next_power_of_2(rows), settings.MERGE_TILE // shape.head_tile)
    launch(
        merge_kernel,
        (groups * triton.cdiv(rows, tile),),
        *(segments, gate, parts, spaced(out), width, shape, max_step, tile),
        early=True,
        num_warps=max(tile * shape.head_tile // 32, 1),
        maxnreg=settings.MERGE_REGISTERS,
    )
