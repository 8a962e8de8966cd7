"""The forward kernel of the norms, and its launcher."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch, prefetch
from ..rows import load_row, store_row
from .groups import block_channels, block_shape, inverse_rms, load_gain

ELEMENTS_PER_WARP = 512
MANY_ROWS = 2048  # above this, starting programs is the limit, so each takes twice as much
# At these sizes the projection that follows gains from loading its weights while the kernel before the norm still runs.
HURRIED_ROWS, HURRIED_CHANNELS = range(9, 129), 1024  # a mixer's gated norm is twice as wide


@triton.jit(do_not_specialize=["hurried"])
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
    hurried: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr,
    PERIOD: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    if tl.target_info.cuda_capability_geq(9, 0):  # noqa: SIM102
        if hurried:
            cuda.gdc_launch_dependents()
    blocks = tl.cdiv(channels, GROUPS * GROUP_SIZE)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    channel, inside = block_channels(tl.program_id(0) % blocks, channels, GROUP_SIZE, GROUPS, WIDTH)
    # The weight was last read a step ago, and the gate written before the mixer's states went through the cache.
    sectors = tl.program_id(0) % blocks * GROUPS * GROUP_SIZE + tl.arange(0, max(GROUPS * WIDTH // 16, 1)) * 16
    sectors = tl.minimum(sectors, channels - 1).to(tl.int64)
    prefetch(weight + (sectors % PERIOD if PERIOD else sectors) * weight_stride)
    if gate is not None:
        prefetch(gate + row * gate_strides[0] + sectors * gate_strides[1])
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
    out: Tensor | None = None,
) -> Tensor:
    rows, channels = x.shape
    y = x.new_empty(rows, channels) if out is None else out
    groups, width, warps = block_shape(group_size, ELEMENTS_PER_WARP * (2 if rows > MANY_ROWS else 1))
    hurried = rows in HURRIED_ROWS and channels <= HURRIED_CHANNELS * (1 if gate is None else 2)
    launch(
        norm_forward_kernel,
        (rows * -(-channels // (groups * group_size)),),
        *(x, gate, weight, y),
        *(x.stride(), (0, 0) if gate is None else gate.stride(), weight.stride(0)),
        *(channels, eps, int(hurried)),
        *(group_size, groups, width, norm_before_gate, len(weight) % channels, zero_centered),
        num_warps=warps,
        early=True,
    )
    return y
