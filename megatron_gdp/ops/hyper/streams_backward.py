"""The backward kernel that writes the streams' whole gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from .streams import load_each, weighted_sum

TILE = (32, 64, 8, 3)  # rows, channels, warps and stages
SPAN = 1024  # channels that one program walks


@triton.jit(do_not_specialize=["rows"])
def streams_backward_kernel(
    streams: tl.tensor,
    dcollapsed: tl.tensor,
    dproducts: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    dnext: tl.tensor | None,
    mix: tl.tensor | None,
    dstreams: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row = ((tl.program_id(0) // SPANS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    start, logit, present = tl.program_id(0) % SPANS * SPAN, tl.arange(0, COLUMNS), row < rows
    dlogits = tl.load(dproducts + row * COLUMNS + logit[None, :], present, 0.0)
    shares = load_each(factors + row * (COUNT + 1), present, COUNT + 1, 1)
    if dnext is not None:
        matrix = load_each(mix + row * (COUNT + COUNT * COUNT) + COUNT, present, COUNT * COUNT, 1)
    # Staged loads pass through shared memory, and so reach the product's register layout at no further cost.
    for first in tl.range(start, tl.minimum(start + SPAN, WIDTH), BLOCK, num_stages=STAGES):
        channel = (tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK))[None, :]
        inside, place = present & (channel < WIDTH), row * (COUNT * WIDTH) + channel
        weighed = (logit[:, None] < LOGITS) & (channel < WIDTH)
        weights = load_each(weight + logit[:, None] * (COUNT * WIDTH) + channel, weighed, COUNT, WIDTH)
        upstream = tl.load(dcollapsed + row * WIDTH + channel, inside, 0.0).to(tl.float32)
        values = load_each(streams + place, inside, COUNT, WIDTH)
        if dnext is not None:
            carried = load_each(dnext + place, inside, COUNT, WIDTH)
        for stream in tl.static_range(COUNT):
            gradient = upstream * shares[stream] - values[stream] * shares[COUNT]
            if dnext is not None:
                gradient += weighted_sum(carried, matrix[stream * COUNT :])
            # Adding zero makes every zero positive, whatever sign the tensor core gave it.
            gradient = tl.dot(dlogits, weights[stream].to(dlogits.dtype), gradient) + 0.0
            tl.store(dstreams + place + stream * WIDTH, gradient.to(dstreams.dtype.element_ty), inside)


def launch_streams_backward(
    streams: Tensor,
    dcollapsed: Tensor,
    dproducts: Tensor,
    factors: Tensor,
    weight: Tensor,
    dnext: Tensor | None,
    mix: Tensor | None,
) -> Tensor:
    (rows, count, width), (tile_rows, block, warps, stages) = streams.shape, TILE
    dstreams = torch.empty_like(streams)
    launch(
        streams_backward_kernel,
        (triton.cdiv(rows, tile_rows) * triton.cdiv(width, SPAN),),
        *(streams, dcollapsed, dproducts, factors, weight, dnext, mix, dstreams),
        *(rows, count, width, len(weight), dproducts.shape[1], tile_rows, block, SPAN, stages),
        num_warps=warps,
    )
    return dstreams
