"""The SwiGLU kernels and their launchers. A program takes BLOCK gates of one row, and their values."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from ..rows import load_row, store_row

BLOCK = 1024
WARPS = 4


@triton.jit
def _place(width: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks = tl.cdiv(width, BLOCK)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), channel.to(tl.int64)


@triton.jit
def swiglu_forward_kernel(
    x: tl.tensor, y: tl.tensor, x_strides: tl.tuple, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, channel = _place(width, BLOCK)
    inside = channel < width
    await_inputs()
    gates = load_row(x, x_strides, row, channel, inside)
    values = load_row(x, x_strides, row, width + channel, inside)
    store_row(y, (width, 1), row, channel, inside, device.silu(gates) * values)


@triton.jit
def swiglu_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = _place(width, BLOCK)
    inside = channel < width
    upstream = load_row(dy, dy_strides, row, channel, inside)
    gates = load_row(x, x_strides, row, channel, inside)
    values = load_row(x, x_strides, row, width + channel, inside)
    store_row(dx, (2 * width, 1), row, channel, inside, upstream * values * device.silu_slope(gates))
    store_row(dx, (2 * width, 1), row, width + channel, inside, upstream * device.silu(gates))


def launch_swiglu_forward(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    y = x.new_empty(rows, width)
    grid = (rows * triton.cdiv(width, BLOCK),)
    launch(swiglu_forward_kernel, grid, x, y, x.stride(), width, BLOCK, num_warps=WARPS, early=True)
    return y


def launch_swiglu_backward(dy: Tensor, x: Tensor) -> Tensor:
    rows, width = dy.shape
    dx = x.new_empty(x.shape)
    grid = (rows * triton.cdiv(width, BLOCK),)
    launch(swiglu_backward_kernel, grid, dy, x, dx, dy.stride(), x.stride(), width, BLOCK, num_warps=WARPS)
    return dx
