"""The parameters of a hyper-connection, and the tensors that its kernels hand to each other.

With n streams, a sublayer has 2n + n² logits a row (pre, post, and C row by row) and an hc_head has n. Per row:

    logits    fp32: W x / rms(x), and then 1 / rms(x)
    mix       fp32 [n + n²]: post, and then C
    factors   fp32 [n + 1]: pre, and then the share of x that its gradient loses through the rms
"""

from typing import NamedTuple

import triton
from torch import Tensor

STREAM_COUNTS = (2, 4)
GATE_EPS = 1e-6

# These fix the bits. Element i of a sum "in lanes" is added, in turn, to lane i % lanes; a tree then sums the lanes.
SPLIT = 512  # elements of x in one part of W x; the parts are added in turn
SQUARE_LANES = 64
HEAD_LANES = 1024
DOT_LANES = 128
REMAINDER_SCALE = 256.0  # lifts what rounding W to 16 bits left over clear of fp16's subnormals


class Mixing(NamedTuple):
    """What turns a row's streams into gates. The tensors are fp32."""

    weight: Tensor  # [logits, n * width]
    bias: Tensor  # [logits]
    scales: tuple[Tensor, ...]  # each [1]: of pre, post and C, or the only one of an hc_head
    eps: float = 1e-6  # added to mean(x²)


class InputNorm(NamedTuple):
    """The RMSNorm before a sublayer."""

    weight: Tensor
    eps: float
    zero_centered: bool = False


def padded_logits(logits: int) -> int:
    """Columns for the logits and one more, in a size that a tensor core takes."""
    return max(16, triton.next_power_of_2(logits + 1))
