"""What the two norm kernels share: a program holds whole groups, one to a row of its block."""

import triton
import triton.language as tl

from ..arithmetic import device


def block_shape(group_size: int, elements_per_warp: int) -> tuple[int, int, int]:
    """Groups in a block, its padded width, and warps. A group that fits one warp is summed without a barrier."""
    width = 1 << (group_size - 1).bit_length()
    return max(1, elements_per_warp // width), width, min(16, max(1, width // elements_per_warp))


@triton.jit
def block_channels(
    block: tl.tensor, channels: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The [GROUPS, WIDTH] channels of a block, and which of them exist."""
    first = (block * GROUPS + tl.arange(0, GROUPS)).to(tl.int64)[:, None] * GROUP_SIZE
    offset = tl.arange(0, WIDTH)[None, :]
    return first + offset, (first < channels) & (offset < GROUP_SIZE)


@triton.jit
def load_gain(
    weight: tl.tensor,
    stride: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    PERIOD: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    """PERIOD is the length of a weight that all groups share, and otherwise 0."""
    if PERIOD:
        channel %= PERIOD
    gain = tl.load(weight + channel * stride, inside, 0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    return gain


@triton.jit
def mean(x: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    total = device.row_sum(x)
    # A lone sum becomes a scalar. As a tensor it lends its layout to the row, and every thread holds every channel.
    return (total.item() if x.shape[0] == 1 else total[:, None]) * (1.0 / GROUP_SIZE)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    return device.rsqrt(mean(x * x, GROUP_SIZE) + eps)
