"""Sum the rows of a matrix in one fixed order: how every gradient that is shared by many tokens is finished.

Row i is added, in turn, to lane i % LANES; the lanes are then summed by a tree.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import device, eager
from .arithmetic.backend import Twins
from .arithmetic.launch import launch
from .rows import load_row

LANES = 256  # fixes the bits
SECTOR_BYTES = 32


@triton.jit(do_not_specialize=["rows"])
def sum_partials_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    LANES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    lanes = tl.zeros((LANES, BLOCK_COLUMNS), tl.float32)
    for first in tl.range(0, rows, LANES, num_stages=4):
        row = (first + tl.arange(0, LANES)).to(tl.int64)[:, None]
        inside = (row < rows) & (column < columns)[None, :]
        lanes += load_row(partials, strides, row, column[None, :], inside)
    tl.store(out + column, device.column_sum(lanes).to(out.dtype.element_ty), column < columns)


def launch_sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = partials.shape
    out = partials.new_empty(columns, dtype=dtype)
    block = SECTOR_BYTES // partials.element_size()
    grid = (triton.cdiv(columns, block),)
    launch(sum_partials_kernel, grid, partials, out, partials.stride(), rows, columns, LANES, block)
    return out


def sum_partials_reference(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """[n, columns] of any float dtype -> [columns] of `dtype`; zeros if n is 0."""
    rows, columns = partials.shape
    # Lanes start at +0 and so never hold -0: leaving out the ones that stay empty changes no bit.
    lanes = partials.new_zeros(min(max(rows, 1), LANES), columns, dtype=torch.float32)
    for block in partials.split(LANES):
        lanes[: len(block)] += block
    return eager.column_sum(lanes).to(dtype)


sum_partials = Twins(launch_sum_partials, sum_partials_reference)
