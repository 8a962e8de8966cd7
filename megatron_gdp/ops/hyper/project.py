"""The first kernel of a sublayer's pre: W x and Σx², in parts that run side by side however few the rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from . import layout

SPLIT = tl.constexpr(layout.SPLIT)
DEPTH = tl.constexpr(layout.SQUARE_LANES)
REMAINDER_SCALE = tl.constexpr(layout.REMAINDER_SCALE)

FEW_ROWS = 256
# Rows, warps and stages. With few rows most of a part is in flight at once; with many, rows share each load of W.
NARROW, WIDE = (16, 4, 8), (128, 8, 4)


@triton.jit(do_not_specialize=["rows"])
def project_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    LENGTH: tl.constexpr,
    LOGITS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """parts[rows, SPLITS, COLUMNS] <- the products of one part of x, and after them the sum of its squares."""
    split = tl.program_id(0) % SPLITS
    row = ((tl.program_id(0) // SPLITS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    leading, trailing = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, DEPTH), tl.float32)
    await_inputs()
    for first in range(0, SPLIT, DEPTH):
        element = split * SPLIT + first + tl.arange(0, DEPTH)
        inside = element < LENGTH
        values = tl.load(x + row * LENGTH + element[None, :], (row < rows) & inside[None, :], 0.0)
        weights = tl.load(weight + column * LENGTH + element[:, None], (column < LOGITS) & inside[:, None], 0.0)
        rounded = weights.to(values.dtype)
        remainder = ((weights - rounded.to(tl.float32)) * REMAINDER_SCALE).to(values.dtype)
        leading = tl.dot(values, rounded, leading)
        trailing = tl.dot(values, remainder, trailing)
        squares += values.to(tl.float32) * values.to(tl.float32)
    part = parts + (row * SPLITS + split) * COLUMNS
    tl.store(part + column, leading + trailing * (1.0 / REMAINDER_SCALE), (row < rows) & (column < LOGITS))
    tl.store(part + LOGITS, device.row_sum(squares)[:, None], row < rows)


def launch_project(x: Tensor, weight: Tensor) -> Tensor:
    (rows, length), logits = x.shape, len(weight)
    splits, columns = triton.cdiv(length, layout.SPLIT), layout.padded_logits(logits)
    parts = x.new_empty(rows, splits, columns, dtype=torch.float32)
    block, warps, stages = NARROW if rows <= FEW_ROWS else WIDE
    launch(
        project_kernel,
        (triton.cdiv(rows, block) * splits,),
        *(x, weight, parts, rows, length, logits, splits, columns, block),
        num_warps=warps,
        num_stages=stages,
        early=True,
    )
    return parts
