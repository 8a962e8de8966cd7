"""Describe all of a drafter's passes at once: one program follows one entry of a committed step."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..attention.tiles import PAGE_TOKENS
from ..batch import MAX_STEP
from ..sequences import columns
from ..sequences.layout_kernel import store_segment
from .tables import Ahead, Following

BLOCK = 512


@triton.jit
def _store_segments(
    table: tl.tensor,
    start: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    confirmed: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> None:
    """The first `used` of an entry's rows, and the rest as padding. Without any, all are padding."""
    live = used > 0
    used, position = tl.where(live, used, rows), tl.where(live, position, 0)
    slot, confirmed = tl.where(live, slot, -1), tl.where(live, confirmed, rows)
    store_segment(table, start, used, slot, position, position, confirmed)
    if SEGMENTS > 1:
        store_segment(table + columns.SEGMENT_COLUMNS, start + used, rows - used, -1, 0, 0, rows - used)


@triton.jit(
    do_not_specialize=["capacity", "pass_stride", "width", "depths", "passes", "pass_rows", "offset", "stride", "fan"]
)
def follow_kernel(
    history: tl.tensor,
    fields: tl.tensor,
    settings: tl.tensor,
    plan: tl.tensor,
    verified: tl.tensor,
    heads: tl.tensor | None,
    tokens: tl.tensor,
    sources: tl.tensor,
    segments: tl.tensor,
    slots: tl.tensor,
    ahead: tl.tensor,
    last_rows: tl.tensor,
    anchors: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seeds: tl.tensor,
    sample_indices: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    pass_stride: tl.tensor,
    width: tl.tensor,
    depths: tl.tensor,
    passes: tl.tensor,
    pass_rows: tl.tensor,
    offset: tl.tensor,
    stride: tl.tensor,
    fan: tl.tensor,
    SEGMENTS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    entry = tl.program_id(0)
    start = tl.load(plan + entry * columns.PLAN_COLUMNS + columns.PLAN_START)
    allotted = tl.load(plan + entry * columns.PLAN_COLUMNS + columns.PLAN_ROWS)
    verified += entry * SEGMENTS * columns.SEGMENT_COLUMNS
    slot, position = tl.load(verified + columns.SLOT), tl.load(verified + columns.POSITION)
    confirmed = tl.load(verified + columns.CONFIRMED)

    fields += slot * columns.FIELDS
    length = tl.load(fields + columns.FIELD_LENGTH, slot >= 0, 0).to(tl.int32)
    limit = tl.load(fields + columns.FIELD_LIMIT, slot >= 0, 0).to(tl.int32)
    used = tl.load(fields + columns.FIELD_POSITION, slot >= 0, 0).to(tl.int32) - position
    drafting = (position + used + 1 == length) & (length + 1 < limit)

    history += slot.to(tl.int64) * capacity
    for first in range(0, allotted, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        tl.store(tokens + start + rows, tl.load(history + position + 1 + rows, rows < used, 0), rows < allotted)
        read = rows.to(tl.int64)
        if heads is not None:
            moved = (rows >= confirmed) & (rows < used)
            head = tl.load(heads + entry * width + (rows - confirmed + 1), moved, 0)
            read = tl.where(moved, head - entry * width + confirmed - 1, read)
        tl.store(sources + start + rows, start + read, rows < allotted)
    segments += entry * SEGMENTS * columns.SEGMENT_COLUMNS
    _store_segments(segments, start, used, allotted, slot, position, used, SEGMENTS)

    tl.store(slots + entry, tl.where(drafting, slot, -1))
    end = tl.cdiv(limit - 1, PAGE_TOKENS) * PAGE_TOKENS
    for index in range(passes):
        at = length + offset + index * stride
        table = ahead + index * pass_stride + entry * columns.SEGMENT_COLUMNS
        backed = tl.where(drafting & (at + pass_rows <= end), pass_rows, 0)
        _store_segments(table, entry * pass_rows, backed, pass_rows, slot, at, 1, 1)

    lanes = tl.arange(0, LANES)
    row, inside, needed = entry * fan + lanes, lanes < fan, drafting & (lanes < fan)
    field, setting = fields + tl.zeros_like(lanes), settings + slot * columns.SETTINGS + tl.zeros_like(lanes)
    tl.store(last_rows + row, tl.where(needed, start + used - 1, 0), inside)
    tl.store(anchors + row, tl.load(history + length - 1 + tl.zeros_like(lanes), needed, 0), inside)
    tl.store(temperature + row, tl.load(setting + columns.TEMPERATURE, needed, 0.0), inside)
    tl.store(top_k + row, tl.load(field + columns.FIELD_TOP_K, needed, 0), inside)
    tl.store(top_p + row, tl.load(setting + columns.TOP_P, needed, 1.0), inside)
    tl.store(min_p + row, tl.load(setting + columns.MIN_P, needed, 0.0), inside)
    tl.store(seeds + row, tl.load(field + columns.FIELD_SEED, needed, 0), inside)
    tl.store(sample_indices + row, tl.load(field + columns.FIELD_SAMPLE, needed, 0), inside)
    for depth in range(depths):
        tl.store(positions + depth * tl.num_programs(0) * fan + row, tl.where(needed, length + depth, 0), inside)


def follow_step(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    verified: Tensor,
    heads: Tensor | None,
    rows: int,
    ahead: Ahead,
) -> Following:
    following = Following.empty(len(plan), rows, len(verified), ahead, history.device)
    launch(
        follow_kernel,
        (len(plan),),
        *(history, fields, settings, plan, verified, heads, *following),
        *(history.shape[1], following.ahead.stride(0), 0 if heads is None else heads.shape[1], *ahead),
        SEGMENTS=len(verified) // len(plan),
        LANES=MAX_STEP,
        BLOCK=BLOCK,
        num_warps=4,
        num_stages=1,
        early=True,
    )
    return following
