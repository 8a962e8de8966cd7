"""The n-gram match: one program scans one sequence."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch

BLOCK = 1024


@triton.jit(do_not_specialize=["capacity", "length_stride", "slot_stride", "shortest"])
def match_kernel(
    history: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    drafts: tl.tensor,
    capacity: tl.tensor,
    length_stride: tl.tensor,
    slot_stride: tl.tensor,
    shortest: tl.tensor,
    LONGEST: tl.constexpr,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    entry = tl.program_id(0)
    slot = tl.load(slots + entry * slot_stride).to(tl.int64)
    length = tl.load(lengths + slot * length_stride, slot >= 0, 0).to(tl.int32)
    tokens = history + slot * capacity

    # A match's size goes above its end in one key, so that the maximum is the longest match and then the latest.
    keys = tl.zeros((BLOCK,), tl.int64)
    for first in range(1, length, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matching = ends < length
        sizes = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            inside = (ends >= back) & (ends < length)
            wanted = tl.load(tokens + length - back, length >= back, 0)
            matching &= inside & (tl.load(tokens + ends - back, inside, 0) == wanted)
            sizes += matching.to(tl.int32)
        keys = tl.maximum(keys, (sizes.to(tl.int64) << 32) + ends)
    best = tl.max(keys)
    end = best.to(tl.int32)

    lanes = tl.arange(0, LANES)
    period = tl.maximum(length - end, 1)
    continuation = tl.load(tokens + end + lanes % period, (lanes < COUNT) & (best >> 32 >= shortest), -1)
    tl.store(drafts + entry * COUNT + lanes, continuation, lanes < COUNT)


def match(history: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int) -> Tensor:
    drafts = history.new_empty((len(slots), count))
    launch(
        match_kernel,
        (len(slots),),
        history,
        lengths,
        slots,
        drafts,
        history.shape[1],
        lengths.stride(0),
        slots.stride(0),
        shortest,
        LONGEST=longest,
        COUNT=count,
        LANES=triton.next_power_of_2(count),
        BLOCK=BLOCK,
        num_warps=8,
        num_stages=1,
        early=True,
    )
    return drafts
