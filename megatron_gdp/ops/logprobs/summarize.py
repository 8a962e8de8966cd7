"""Reduce one slice of the logits to its blocks' maxima and masses, and pick out the targets' logits."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from .softmax import BLOCK, load_inverse_temperature, summarize_tile

TILE = 4096


@triton.jit(do_not_specialize=["targets", "temperature", "first_token"])
def summarize_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    temperature: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    target_logits: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    first_token: tl.tensor,
    block_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += row * row_stride
    column = tl.load(targets + row) - first_token
    first_block = row * block_count + first_token // BLOCK
    inverse = load_inverse_temperature(temperature, row)
    summarize_tile(logits, width, tile, inverse, maxima + first_block, masses + first_block, TILE)
    if (column >= tile * TILE) & (column < tl.minimum((tile + 1) * TILE, width)):
        tl.store(target_logits + row, tl.load(logits + column).to(tl.float32))


def summarize(
    logits: Tensor,
    first_token: int,
    targets: Tensor,
    temperature: Tensor | None,
    maxima: Tensor,
    masses: Tensor,
    target_logits: Tensor,
) -> None:
    rows, width = logits.shape
    tensors = logits, targets, temperature, maxima, masses, target_logits
    sizes = logits.stride(0), width, first_token, maxima.shape[1]
    launch(summarize_kernel, (rows, triton.cdiv(width, TILE)), *tensors, *sizes, TILE)
