"""Turn one slice of the logits into their gradient, in place."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch
from .softmax import IGNORED_TARGET, load_inverse_temperature, logprob

TILE = 4096


@triton.jit(do_not_specialize=["targets", "temperature", "upstream", "first_token"])
def differentiate_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    temperature: tl.tensor,
    tops: tl.tensor,
    log_masses: tl.tensor,
    upstream: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    first_token: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    logits += row * row_stride
    values = tl.load(logits + columns, columns < width).to(tl.float32)
    target = tl.load(targets + row)
    inverse = load_inverse_temperature(temperature, row)
    probabilities = device.exp(logprob(values, tl.load(tops + row), tl.load(log_masses + row), inverse))
    # A target too large for int32 may wrap around onto a column, but its row is NaN already.
    one_hot = tl.where(columns == (target - first_token).to(tl.int32), 1.0, 0.0)
    gradient = (one_hot - probabilities) * (tl.load(upstream + row) * inverse)
    gradient = tl.where(target == IGNORED_TARGET, 0.0, gradient)
    tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < width)


def differentiate(
    logits: Tensor,
    first_token: int,
    targets: Tensor,
    temperature: Tensor | None,
    top: Tensor,
    log_mass: Tensor,
    upstream: Tensor,
) -> None:
    rows, width = logits.shape
    tensors = logits, targets, temperature, top, log_mass, upstream
    launch(differentiate_kernel, (rows, triton.cdiv(width, TILE)), *tensors, logits.stride(0), width, first_token, TILE)
