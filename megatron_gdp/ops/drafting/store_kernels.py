"""Carry drafts from the end of one step to the start of the next: one program moves one entry's."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..batch import MAX_STEP
from .tables import Store


@triton.jit(do_not_specialize=["column_stride", "capacity"])
def keep_kernel(
    slots: tl.tensor,
    columns: tl.tuple,
    parents: tl.tensor | None,
    confidences: tl.tensor | None,
    store: tl.tuple,
    column_stride: tl.tensor,
    capacity: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    entry, lanes = tl.program_id(0), tl.arange(0, LANES)
    slot = tl.load(slots + entry)
    tokens, links, chances = tl.full((LANES,), -1, tl.int32), lanes - 1, (lanes < COUNT).to(tl.float32)
    for index in tl.static_range(COUNT):
        tokens = tl.where(lanes == index, tl.load(columns[index] + entry * column_stride).to(tl.int32), tokens)
    if parents is not None:
        links = tl.load(parents + entry * COUNT + lanes, lanes < COUNT, -1)
    if confidences is not None:
        chances = tl.load(confidences + entry * COUNT + lanes, lanes < COUNT, 0.0)
    at, inside = slot * capacity + lanes, (slot >= 0) & (lanes < capacity)
    tl.store(store[0] + at, tokens, inside)
    tl.store(store[1] + at, links, inside)
    tl.store(store[2] + at, chances, inside)


@triton.jit(do_not_specialize=["slots", "slot_stride", "capacity", "count"])
def recall_kernel(
    slots: tl.tensor,
    store: tl.tuple,
    tokens: tl.tensor,
    parents: tl.tensor,
    slot_stride: tl.tensor,
    capacity: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    entry, lanes = tl.program_id(0), tl.arange(0, LANES)
    slot = tl.load(slots + entry * slot_stride)
    at, inside = slot * capacity + lanes, lanes < count
    tl.store(tokens + entry * count + lanes, tl.load(store[0] + at, inside & (slot >= 0), -1), inside)
    tl.store(parents + entry * count + lanes, tl.load(store[1] + at, inside & (slot >= 0), -1), inside)


def keep_drafts(
    slots: Tensor, columns: list[Tensor], parents: Tensor | None, confidences: Tensor | None, store: Store
) -> None:
    # Without drafts the kernel reads no column.
    stride, capacity = columns[0].stride(0) if columns else 0, store.tokens.shape[1]
    arguments = slots, tuple(columns or [slots]), parents, confidences, tuple(store), stride, capacity
    launch(keep_kernel, (len(slots),), *arguments, len(columns), MAX_STEP, num_warps=1, early=True)


def recall_drafts(slots: Tensor, store: Store, count: int) -> tuple[Tensor, Tensor]:
    tokens, parents = (store.tokens.new_empty(len(slots), count) for _ in range(2))
    arguments = slots, tuple(store), tokens, parents, slots.stride(0), store.tokens.shape[1], count
    launch(recall_kernel, (len(slots),), *arguments, MAX_STEP, num_warps=1, early=True)
    return tokens, parents
