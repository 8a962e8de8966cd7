"""The forward kernel of the norms, and its launcher."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from ..rows import load_row, store_row
from .groups import block_channels, block_shape, inverse_rms, load_gain

ELEMENTS_PER_WARP = 512
MANY_ROWS = 2048  # above this, starting programs is the limit, so each takes twice as much


@triton.jit
def norm_forward_kernel(
    x: tl.tensor,
    gate: tl.tensor | None,
    weight: tl.tensor,
    y: tl.tensor,
    x_strides: tl.tuple,
    gate_strides: tl.tuple,
    weight_stride: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr,
    PERIOD: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(channels, GROUPS * GROUP_SIZE)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    channel, inside = block_channels(tl.program_id(0) % blocks, channels, GROUP_SIZE, GROUPS, WIDTH)
    await_inputs()
    values = load_row(x, x_strides, row, channel, inside)
    gain = load_gain(weight, weight_stride, channel, inside, PERIOD, ZERO_CENTERED)
    if gate is not None:
        opening = device.silu(load_row(gate, gate_strides, row, channel, inside))
        if not NORM_BEFORE_GATE:
            values *= opening
    result = values * inverse_rms(values, eps, GROUP_SIZE) * gain
    if gate is not None and NORM_BEFORE_GATE:
        result *= opening
    store_row(y, (channels, 1), row, channel, inside, result)


def launch_norm_forward(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    group_size: int,
    eps: float,
    norm_before_gate: bool,
    zero_centered: bool = False,
) -> Tensor:
    rows, channels = x.shape
    y = x.new_empty(rows, channels)
    groups, width, warps = block_shape(group_size, ELEMENTS_PER_WARP * (2 if rows > MANY_ROWS else 1))
    launch(
        norm_forward_kernel,
        (rows * triton.cdiv(channels, groups * group_size),),
        *(x, gate, weight, y),
        *(x.stride(), (0, 0) if gate is None else gate.stride(), weight.stride(0)),
        *(channels, eps, group_size, groups, width, norm_before_gate, len(weight) % channels, zero_centered),
        num_warps=warps,
        early=True,
    )
    return y
