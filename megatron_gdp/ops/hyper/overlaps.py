"""The backward kernel that takes dot products of a row's streams: the gradients of its gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch
from .layout import DOT_LANES
from .streams import load_each, weighted_sum


@triton.jit
def overlaps_kernel(
    streams: tl.tensor,
    vector: tl.tensor,
    others: tl.tensor | None,
    mix: tl.tensor | None,
    overlaps: tl.tensor,
    collapsed: tl.tensor | None,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One warp takes a row, so that no sum needs a barrier."""
    row = tl.program_id(0).to(tl.int64)
    if mix is not None:
        post = load_each(mix + row * (COUNT + COUNT * COUNT), True, COUNT, 1)
    sums: tl.tuple = ()
    for _ in tl.static_range(OVERLAPS):
        sums += (tl.zeros((1, LANES), tl.float32),)
    for first in tl.range(0, WIDTH, LANES, num_stages=3):
        channel = first + tl.arange(0, LANES)[None, :]
        inside, place = channel < WIDTH, row * (COUNT * WIDTH) + channel
        right = load_each(streams + place, inside, COUNT, WIDTH)
        left = load_each(vector + row * WIDTH + channel, inside, 1, 0)
        if others is not None:
            left += load_each(others + place, inside, COUNT, WIDTH)
        added: tl.tuple = ()
        for index in tl.static_range(OVERLAPS):
            added += (sums[index] + left[index // COUNT] * right[index % COUNT],)
        sums = added
        if mix is not None:
            total = weighted_sum(right, post)
            tl.store(collapsed + row * WIDTH + channel, total.to(streams.dtype.element_ty), inside)
    for index in tl.static_range(OVERLAPS):
        tl.store(overlaps + row * OVERLAPS + index, device.row_sum(sums[index]).item())


def launch_overlaps(
    streams: Tensor, vector: Tensor, others: Tensor | None, mix: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    rows, count, width = streams.shape
    size = count if others is None else count + count * count
    overlaps = streams.new_empty(rows, size, dtype=torch.float32)
    collapsed = None if mix is None else streams.new_empty(rows, width)
    launch(
        overlaps_kernel,
        (rows,),
        *(streams, vector, others, mix, overlaps, collapsed, count, width, size, DOT_LANES),
        num_warps=1,
    )
    return overlaps, collapsed
