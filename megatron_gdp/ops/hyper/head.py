"""The hc_head kernel: logits, gates and the collapsed row in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from .gates import inverse_rms, pre_gates, scaled_logits
from .layout import HEAD_LANES, Mixing
from .streams import load_each, weighted_sum

FEW_ROWS = 128
# Rows and stages. A program reads all of W, so many rows share it, and a lone one keeps more of it in flight.
NARROW, WIDE = (1, 8), (4, 3)
LANES_PER_WARP = 128
BLOCK_CHANNELS = 2048
MAX_REGISTERS = 128  # lets two programs share a multiprocessor


@triton.jit(do_not_specialize=["rows"])
def head_kernel(
    streams: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tuple,
    out: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = COUNT * WIDTH
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    gate = tl.arange(0, COUNT)[None, :]
    products: tl.tuple = ()
    squares: tl.tuple = ()
    for _ in tl.static_range(ROWS):
        products += (tl.zeros((COUNT, LANES), tl.float32),)
        squares += (tl.zeros((1, LANES), tl.float32),)
    await_inputs()
    for first in tl.range(0, LENGTH, LANES, num_stages=STAGES):
        element = first + tl.arange(0, LANES)[None, :]
        weights = tl.load(weight + tl.arange(0, COUNT)[:, None] * LENGTH + element, element < LENGTH, 0.0)
        next_products: tl.tuple = ()
        next_squares: tl.tuple = ()
        for index in tl.static_range(ROWS):
            present = (element < LENGTH) & (first_row + index < rows)
            x = tl.load(streams + (first_row + index) * LENGTH + element, present, 0.0).to(tl.float32)
            next_products += (products[index] + weights * x,)
            next_squares += (squares[index] + x * x,)
        products, squares = next_products, next_squares
    for index in tl.static_range(ROWS):
        row = first_row + index
        if row < rows:
            factor = inverse_rms(device.row_sum(squares[index]).item(), eps, LENGTH)
            normalized = device.row_sum(products[index])[None, :] * factor
            tl.store(logits + row * (COUNT + 1) + gate, normalized)
            tl.store(logits + row * (COUNT + 1) + COUNT, factor)
            gates = pre_gates(scaled_logits(normalized, bias, scales, COUNT), COUNT)
            for start in range(0, WIDTH, BLOCK):
                channel = start + tl.arange(0, BLOCK)
                total = weighted_sum(load_each(streams + row * LENGTH + channel, channel < WIDTH, COUNT, WIDTH), gates)
                tl.store(out + row * WIDTH + channel, total.to(out.dtype.element_ty), channel < WIDTH)


def launch_head(streams: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor]:
    rows, count, width = streams.shape
    out, logits = streams.new_empty(rows, width), streams.new_empty(rows, count + 1, dtype=torch.float32)
    lanes = min(HEAD_LANES, triton.next_power_of_2(count * width))
    block, stages = NARROW if rows <= FEW_ROWS else WIDE
    launch(
        head_kernel,
        (triton.cdiv(rows, block),),
        *(streams, mixing.weight, mixing.bias, mixing.scales, out, logits, rows, mixing.eps),
        *(count, width, lanes, min(BLOCK_CHANNELS, triton.next_power_of_2(width)), block, stages),
        num_warps=max(1, lanes // LANES_PER_WARP),
        maxnreg=MAX_REGISTERS,
        early=True,
    )
    return out, logits
