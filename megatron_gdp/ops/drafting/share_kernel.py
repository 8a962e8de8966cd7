"""Share a step's rows among its entries by the confidence of their drafts. One program sees them all."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..sequences import columns

FEWEST_LANES = 256  # so that one compiled kernel serves the usual loads


@triton.jit(do_not_specialize=["entries", "spare", "capacity"])
def share_kernel(
    plan: tl.tensor,
    confidences: tl.tensor,
    shared: tl.tensor,
    entries: tl.tensor,
    spare: tl.tensor,
    capacity: tl.tensor,
    COUNT: tl.constexpr,
    DEPTHS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    entry, depth = tl.arange(0, LANES), tl.arange(0, DEPTHS)[None, :]
    inside = entry < entries
    slot = tl.load(plan + entry * columns.PLAN_COLUMNS + columns.PLAN_SLOT, inside, -1)
    survival, keys = tl.full((LANES,), 1.0, tl.float32), tl.full((LANES, DEPTHS), -1, tl.int32)
    for index in tl.static_range(COUNT):
        confidence = tl.load(confidences + slot * capacity + index, slot >= 0, 0.0)
        survival *= tl.where(confidence > 0, tl.minimum(confidence, 1.0), 0.0)
        # Floats that are not negative are ordered as their bits are.
        keys = tl.where((depth == index) & inside[:, None], survival.to(tl.int32, bitcast=True)[:, None], keys)

    cut = tl.zeros((), tl.int32)
    for bit in range(30):
        trial = cut + (0x20000000 >> bit)
        cut = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= spare, trial, cut)
    above, tied = tl.sum((keys > cut).to(tl.int32), 1), tl.sum((keys == cut).to(tl.int32), 1)
    left = spare - tl.sum(above, 0) - (tl.cumsum(tied, 0) - tied)
    rows = 1 + above + tl.minimum(tl.maximum(left, 0), tied)

    shared += entry * columns.PLAN_COLUMNS
    tl.store(shared + columns.PLAN_SLOT, slot, inside)
    tl.store(shared + columns.PLAN_START, tl.cumsum(rows, 0) - rows, inside)
    tl.store(shared + columns.PLAN_ROWS, rows, inside)


def share_rows(plan: Tensor, confidences: Tensor, rows: int, count: int) -> Tensor:
    shared, lanes = torch.empty_like(plan), max(triton.next_power_of_2(len(plan)), FEWEST_LANES)
    arguments = plan, confidences, shared, len(plan), rows - len(plan), confidences.shape[1]
    sizes = count, triton.next_power_of_2(count), lanes
    launch(share_kernel, (1,), *arguments, *sizes, num_warps=min(lanes // 32, 16), early=True)
    return shared
