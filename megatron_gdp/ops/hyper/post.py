"""The kernels that combine streams channel by channel: a sublayer's post, and their plain sum."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from .streams import channel_blocks, load_each, own_block, weighted_sum


@triton.jit
def post_kernel(
    streams: tl.tensor,
    update: tl.tensor,
    mix: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = own_block(WIDTH, BLOCK)
    inside, place, gates = channel < WIDTH, row * (COUNT * WIDTH) + channel, mix + row * (COUNT + COUNT * COUNT)
    await_inputs()
    values = load_each(streams + place, inside, COUNT, WIDTH)
    change = tl.load(update + row * WIDTH + channel, inside, 0.0).to(tl.float32)
    results: tl.tuple = ()
    for stream in tl.static_range(COUNT):
        carried = weighted_sum(values, load_each(gates + COUNT + stream, True, COUNT, COUNT))
        results += ((carried + change * tl.load(gates + stream)).to(out.dtype.element_ty),)
    tl.debug_barrier()  # `out` may be `streams`: every thread has loaded before any stores
    for stream in tl.static_range(COUNT):
        tl.store(out + place + stream * WIDTH, results[stream], inside)


def launch_post(streams: Tensor, update: Tensor, mix: Tensor, out: Tensor) -> None:
    rows, count, width = streams.shape
    blocks, block, warps = channel_blocks(width)
    launch(post_kernel, (rows * blocks,), streams, update, mix, out, count, width, block, num_warps=warps, early=True)


@triton.jit
def total_kernel(
    streams: tl.tensor, out: tl.tensor, factor: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, channel = own_block(WIDTH, BLOCK)
    await_inputs()
    values = load_each(streams + row * (COUNT * WIDTH) + channel, channel < WIDTH, COUNT, WIDTH)
    total = values[0]
    for stream in tl.static_range(1, COUNT):
        total += values[stream]
    tl.store(out + row * WIDTH + channel, (total * factor).to(out.dtype.element_ty), channel < WIDTH)


def launch_total(streams: Tensor, factor: float) -> Tensor:
    rows, count, width = streams.shape
    out = streams.new_empty(rows, width)
    blocks, block, warps = channel_blocks(width)
    launch(total_kernel, (rows * blocks,), streams, out, factor, count, width, block, num_warps=warps, early=True)
    return out
