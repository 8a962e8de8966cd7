"""Merge each row's blocks into its target's logprob."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from .softmax import IGNORED_TARGET, INFINITY, load_inverse_temperature, load_row, logprob, merge_blocks


@triton.jit(do_not_specialize=["targets", "temperature"])
def normalize_kernel(
    maxima: tl.tensor,
    masses: tl.tensor,
    target_logits: tl.tensor,
    targets: tl.tensor,
    temperature: tl.tensor,
    logprobs: tl.tensor,
    tops: tl.tensor,
    log_masses: tl.tensor,
    block_count: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    inverse = load_inverse_temperature(temperature, row)
    row_maxima = load_row(maxima, row, block_count, -INFINITY, BLOCKS)
    top, log_mass = merge_blocks(row_maxima, load_row(masses, row, block_count, 0.0, BLOCKS), inverse)
    target_logit = tl.load(target_logits + row)
    log_mass = tl.where(target_logit != target_logit, float("nan"), log_mass)
    result = logprob(target_logit, top, log_mass, inverse)
    result = tl.where(result != result, float("nan"), result)
    tl.store(logprobs + row, tl.where(tl.load(targets + row) == IGNORED_TARGET, 0.0, result))
    tl.store(tops + row, top)
    tl.store(log_masses + row, log_mass)


def normalize(
    maxima: Tensor, masses: Tensor, target_logits: Tensor, targets: Tensor, temperature: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, block_count = maxima.shape
    logprobs, top, log_mass = (maxima.new_empty(rows) for _ in range(3))
    tensors = maxima, masses, target_logits, targets, temperature, logprobs, top, log_mass
    launch(normalize_kernel, (rows,), *tensors, block_count, triton.next_power_of_2(block_count))
    return logprobs, top, log_mass
