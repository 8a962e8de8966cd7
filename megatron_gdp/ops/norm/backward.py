"""The backward kernel of the norms, and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch
from ..partial_sums import launch_sum_partials
from ..rows import load_row, store_row
from .groups import block_channels, block_shape, inverse_rms, load_gain, mean
from .reference import ROWS_PER_PARTIAL

ELEMENTS_PER_WARP = 512
STAGES = 3
WIDEST_STAGED = 4096  # the rows in flight of a wider group would not fit in shared memory


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor | None,
    weight: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    partials: tl.tensor,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    gate_strides: tl.tuple,
    weight_stride: tl.tensor,
    dgate_strides: tl.tuple,
    rows: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr,
    PERIOD: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS_PER_PARTIAL: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program walks one block of channels down the rows of one partial sum of the weight's gradient."""
    blocks = tl.cdiv(channels, GROUPS * GROUP_SIZE)
    partial = (tl.program_id(0) // blocks).to(tl.int64)
    channel, inside = block_channels(tl.program_id(0) % blocks, channels, GROUP_SIZE, GROUPS, WIDTH)
    gain = load_gain(weight, weight_stride, channel, inside, PERIOD, ZERO_CENTERED)
    dgain = tl.zeros((GROUPS, WIDTH), tl.float32)
    first = partial * ROWS_PER_PARTIAL
    for offset in tl.range(tl.minimum(rows - first, ROWS_PER_PARTIAL).to(tl.int32), num_stages=STAGES):
        row = first + offset
        inputs = load_row(x, x_strides, row, channel, inside)
        upstream = load_row(dy, dy_strides, row, channel, inside)
        values, dscaled = inputs, upstream
        if gate is not None:
            gates = load_row(gate, gate_strides, row, channel, inside)
            opening = device.silu(gates)
            if NORM_BEFORE_GATE:
                dscaled = upstream * opening
            else:
                values = inputs * opening
        scale = inverse_rms(values, eps, GROUP_SIZE)
        normed = values * scale
        dgain += dscaled * normed
        dnormed = dscaled * gain
        dinputs = (dnormed - normed * mean(dnormed * normed, GROUP_SIZE)) * scale
        if gate is not None:
            if NORM_BEFORE_GATE:
                dopening = upstream * (normed * gain)
            else:
                dopening = dinputs * inputs
                dinputs *= opening
            store_row(dgate, dgate_strides, row, channel, inside, dopening * device.silu_slope(gates))
        store_row(dx, (channels, 1), row, channel, inside, dinputs)
    store_row(partials, (channels, 1), partial, channel, inside, dgain)


def launch_norm_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    gate_grad: Tensor | None,
    group_size: int,
    eps: float,
    norm_before_gate: bool,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    rows, channels = x.shape
    dx = x.new_empty(rows, channels)
    partials = x.new_empty(triton.cdiv(rows, ROWS_PER_PARTIAL), channels, dtype=torch.float32)
    groups, width, warps = block_shape(group_size, ELEMENTS_PER_WARP)
    launch(
        norm_backward_kernel,
        (len(partials) * triton.cdiv(channels, groups * group_size),),
        *(dy, x, gate, weight, dx, gate_grad, partials),
        *(dy.stride(), x.stride(), (0, 0) if gate is None else gate.stride(), weight.stride(0)),
        (0, 0) if gate_grad is None else gate_grad.stride(),
        *(
            rows,
            channels,
            eps,
            group_size,
            groups,
            width,
            norm_before_gate,
            len(weight) % channels,
            zero_centered,
            ROWS_PER_PARTIAL,
        ),
        STAGES if width <= WIDEST_STAGED else 1,
        num_warps=warps,
    )
    return dx, launch_sum_partials(partials.view(-1, len(weight)), weight.dtype)
