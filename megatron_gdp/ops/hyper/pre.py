"""The second kernel of a sublayer's pre: the gates, the collapsed input and its norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from ..norm import groups
from .gates import inverse_rms, pick, pre_gates, scaled_logits
from .layout import InputNorm, Mixing
from .project import launch_project
from .sinkhorn import as_matrix, columns_of, sinkhorn, store_matrix
from .streams import load_each, weighted_sum

CHANNELS_PER_WARP = 512
MAX_WARPS = 16
MAX_REGISTERS = 128  # without a limit the assembler aims lower, and takes the parts a few at a time
MIXED_ROWS = 8  # whose mix one program finds
PARTS_IN_FLIGHT = tl.constexpr(32)


@triton.jit
def _logits(
    parts: tl.tensor,
    inside: tl.tensor,
    eps: tl.tensor,
    LENGTH: tl.constexpr,
    LOGITS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """`parts` [rows, columns] points to the first part of each sum. The parts are added in turn."""
    COLUMNS: tl.constexpr = parts.shape[1]
    column, totals = tl.arange(0, COLUMNS)[None, :], tl.zeros(parts.shape, tl.float32)
    for first in range(0, SPLITS, PARTS_IN_FLIGHT):
        loaded: tl.tuple = ()
        for index in tl.static_range(min(SPLITS, PARTS_IN_FLIGHT)):
            wanted = inside & (column <= LOGITS) & (first + index < SPLITS)
            loaded += (tl.load(parts + (first + index) * COLUMNS, wanted, 0.0),)
        tl.debug_barrier()  # else the assembler delays each load, the caller's too, until its value is needed
        for index in tl.static_range(len(loaded)):
            totals += loaded[index]
    factor = inverse_rms(pick(totals, LOGITS), eps, LENGTH)
    return tl.where(column < LOGITS, totals * factor, factor)


@triton.jit(do_not_specialize=["rows", "iterations"])
def pre_kernel(
    streams: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    scales: tl.tuple,
    gain: tl.tensor,
    normed: tl.tensor,
    mix: tl.tensor,
    logits: tl.tensor,
    collapsed: tl.tensor | None,
    rows: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The first programs find the mix of ROWS rows each. Every other one collapses a row, which needs only pre."""
    LOGITS: tl.constexpr = COUNT * (COUNT + 2)
    mixers, column = tl.cdiv(rows, ROWS), tl.arange(0, COLUMNS)[None, :]
    await_inputs()
    if tl.program_id(0) < mixers:
        row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        block = _logits(parts + row * (SPLITS * COLUMNS) + column, row < rows, eps, COUNT * WIDTH, LOGITS, SPLITS)
        tl.store(logits + row * (LOGITS + 1) + column, block, (row < rows) & (column <= LOGITS))
        scaled, mixed = scaled_logits(block, bias, scales, COUNT), mix + row * (LOGITS - COUNT)
        tl.store(mixed - COUNT + column, device.sigmoid(scaled) * 2.0, (row < rows) & (column // COUNT == 1))
        matrix = sinkhorn(as_matrix(columns_of(scaled)[2 * COUNT :], COUNT), iterations)
        store_matrix(mixed + COUNT, matrix, row < rows, 1)
    else:
        own = (tl.program_id(0) - mixers).to(tl.int64)
        channel = tl.arange(0, PADDED)[None, :]
        inside = channel < WIDTH
        values = load_each(streams + own * (COUNT * WIDTH) + channel, inside, COUNT, WIDTH)
        gains = groups.load_gain(gain, 1, channel, inside, 0, ZERO_CENTERED)
        line = _logits(parts + own * (SPLITS * COLUMNS) + column, own < rows, eps, COUNT * WIDTH, LOGITS, SPLITS)
        pre = pre_gates(scaled_logits(line, bias, scales, COUNT), COUNT)
        rounded = weighted_sum(values, pre).to(normed.dtype.element_ty)
        if collapsed is not None:
            tl.store(collapsed + own * WIDTH + channel, rounded, inside)
        result = rounded.to(tl.float32)
        result = result * groups.inverse_rms(result, norm_eps, WIDTH) * gains
        tl.store(normed + own * WIDTH + channel, result.to(normed.dtype.element_ty), inside)


def launch_pre(
    streams: Tensor, mixing: Mixing, norm: InputNorm, iterations: int, keep_collapsed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    (rows, count, width), size = streams.shape, len(mixing.weight)
    parts = launch_project(streams.flatten(1), mixing.weight)
    normed = streams.new_empty(rows, width)
    mix, logits = (streams.new_empty(rows, columns, dtype=torch.float32) for columns in (size - count, size + 1))
    collapsed = torch.empty_like(normed) if keep_collapsed else None
    padded, (_, splits, columns) = triton.next_power_of_2(width), parts.shape
    launch(
        pre_kernel,
        (triton.cdiv(rows, MIXED_ROWS) + rows,),
        *(streams, parts, mixing.bias, mixing.scales, norm.weight, normed, mix, logits, collapsed),
        *(rows, iterations, mixing.eps, norm.eps),
        *(count, width, padded, splits, columns, norm.zero_centered, MIXED_ROWS),
        num_warps=min(MAX_WARPS, max(1, padded // CHANNELS_PER_WARP)),
        maxnreg=MAX_REGISTERS,
        early=True,
    )
    return normed, mix, logits, collapsed
