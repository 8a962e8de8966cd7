"""Lay out a step: one program turns one entry of the plan into token rows, segments and sampler settings."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..batch import MAX_STEP
from ..paths.kernel import BITS, NODES, climb, offset_at, pack_links, store_nodes
from . import columns
from .tables import Layout, segments_per_entry

BLOCK = 512


@triton.jit
def store_segment(
    segment: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    settled: tl.tensor,
    confirmed: tl.tensor,
) -> None:
    tl.store(segment + columns.START, start)
    tl.store(segment + columns.COUNT, count)
    tl.store(segment + columns.SLOT, slot)
    tl.store(segment + columns.POSITION, position)
    tl.store(segment + columns.SETTLED, settled)
    tl.store(segment + columns.CONFIRMED, confirmed)


@triton.jit
def _prune(known: tl.tensor, parents: tl.tensor) -> tl.tuple:
    """Of the drafts that are valid, like all their ancestors: how many, which (as a route), and their links."""
    drafts = tl.arange(0, NODES)
    valid = known & (parents >= -1) & (parents < drafts)
    members = climb(pack_links(parents, drafts, valid), NODES - 1)[2]
    kept = valid & ((members & tl.sum(tl.where(valid, 0, 2 << drafts))) == 0)
    places = tl.sum((kept[None, :] & (drafts[None, :] < drafts[:, None])).to(tl.int32), 1)
    parents = tl.sum((kept[None, :] & (drafts[None, :] <= parents[:, None])).to(tl.int32), 1) - 1
    order = tl.sum(tl.where(kept, drafts << places * BITS, 0))
    return tl.sum(kept.to(tl.int32)), order, pack_links(parents, places, kept)


@triton.jit(do_not_specialize=["capacity", "vocab_size"])
def layout_kernel(
    history: tl.tensor,
    fields: tl.tensor,
    settings: tl.tensor,
    plan: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    tokens: tl.tensor,
    segments: tl.tensor,
    picks: tl.tensor,
    head_rows: tl.tensor,
    positions: tl.tensor,
    seeds: tl.tensor,
    sample_indices: tl.tensor,
    top_k: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    logprob_temperature: tl.tensor,
    paths: tl.tensor | None,
    capacity: tl.tensor,
    vocab_size: tl.tensor,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    entry = tl.program_id(0)
    plan += entry * columns.PLAN_COLUMNS
    slot = tl.load(plan + columns.PLAN_SLOT)
    start = tl.load(plan + columns.PLAN_START)
    allotted = tl.load(plan + columns.PLAN_ROWS)

    fields += slot * columns.FIELDS
    length = tl.load(fields + columns.FIELD_LENGTH, slot >= 0, 0).to(tl.int32)
    limit = tl.load(fields + columns.FIELD_LIMIT, slot >= 0, 0).to(tl.int32)
    live = length < limit
    position = tl.load(fields + columns.FIELD_POSITION, live, 0).to(tl.int32)
    settled = tl.load(fields + columns.FIELD_SETTLED, live, 0).to(tl.int32)
    confirmed = tl.where(live, tl.minimum(length - position, allotted), 0)
    picking = live & (position + confirmed == length)

    depths = tl.arange(0, LANES)
    drafted = 0
    if WIDTH > 1:
        drafts += entry * (WIDTH - 1)
        proposed = tl.load(drafts + depths, depths < WIDTH - 1, -1)
        known = (proposed >= 0) & (proposed < vocab_size)
        if parents is not None and paths is None:
            known &= tl.load(parents + entry * (WIDTH - 1) + depths, depths < WIDTH - 1, 0) == depths - 1
        room = tl.where(picking, tl.minimum(allotted - confirmed, limit - length - 1), 0)
        if paths is None:
            drafted = tl.min(tl.where(known, LANES, depths))
        else:
            drafted, order, links = _prune(known, tl.load(parents + entry * (WIDTH - 1) + depths, known, -1))
        drafted = tl.minimum(drafted, room)
    count = confirmed + drafted

    history += slot.to(tl.int64) * capacity + position
    for first in range(0, allotted, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        ids = tl.load(history + rows, rows < confirmed, 0)
        if WIDTH > 1:
            source = rows - confirmed if paths is None else offset_at(order, rows - confirmed)
            ids += tl.load(drafts + source, (rows >= confirmed) & (rows < count), 0)
        tl.store(tokens + start + rows, ids, rows < allotted)

    segments += entry * SEGMENTS * columns.SEGMENT_COLUMNS
    used = tl.where(live, count, allotted)
    store_segment(segments, start, used, tl.where(live, slot, -1), position, settled, tl.where(live, confirmed, used))
    if SEGMENTS > 1:
        store_segment(segments + columns.SEGMENT_COLUMNS, start + used, allotted - used, -1, 0, 0, allotted - used)

    ahead = depths
    if paths is not None:
        lengths = store_nodes(paths, entry * SEGMENTS, links, drafted)
        store_nodes(paths, entry * SEGMENTS + 1, links, drafted * 0)
        ahead = tl.sum(tl.where(depths[None, :] + 1 == depths[:, None], lengths[None, :], 0), 1)

    # A head row that needs no token gets the settings that cost the sampler least.
    needed = picking & (depths <= drafted)
    head, inside = entry * WIDTH + depths, depths < WIDTH
    field, setting = fields + tl.zeros_like(depths), settings + slot * columns.SETTINGS + tl.zeros_like(depths)
    tl.store(picks + entry, tl.where(picking, drafted + 1, 0))
    tl.store(head_rows + head, tl.where(needed, start + confirmed - 1 + depths, 0), inside)
    tl.store(positions + head, tl.where(needed, length + ahead, 0), inside)
    tl.store(seeds + head, tl.load(field + columns.FIELD_SEED, needed, 0), inside)
    tl.store(sample_indices + head, tl.load(field + columns.FIELD_SAMPLE, needed, 0), inside)
    tl.store(top_k + head, tl.load(field + columns.FIELD_TOP_K, needed, 0), inside)
    tl.store(temperature + head, tl.load(setting + columns.TEMPERATURE, needed, 0.0), inside)
    tl.store(top_p + head, tl.load(setting + columns.TOP_P, needed, 1.0), inside)
    tl.store(min_p + head, tl.load(setting + columns.MIN_P, needed, 0.0), inside)
    tl.store(logprob_temperature + head, tl.load(setting + columns.LOGPROB_TEMPERATURE, needed, 1.0), inside)


def lay_out(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    rows: int,
    vocab_size: int,
    drafts: Tensor | None,
    parents: Tensor | None,
    tree: bool = False,
) -> Layout:
    width = 1 if drafts is None else 1 + drafts.shape[1]
    layout = Layout.empty(len(plan), rows, width, history.device, tree)
    launch(
        layout_kernel,
        (len(plan),),
        history,
        fields,
        settings,
        plan,
        drafts,
        parents,
        *layout,
        history.shape[1],
        vocab_size,
        WIDTH=width,
        SEGMENTS=segments_per_entry(width),
        LANES=MAX_STEP,
        BLOCK=BLOCK,
        num_warps=4,
        num_stages=1,
        early=True,
    )
    return layout
