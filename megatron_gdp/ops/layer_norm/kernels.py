"""The LayerNorm kernels and their launchers. A program holds a whole row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..norm.groups import block_channels, block_shape, inverse_rms, load_gain, mean
from ..norm.reference import ROWS_PER_PARTIAL
from ..partial_sums import launch_sum_partials
from ..rows import load_row, store_row

ELEMENTS_PER_WARP = 512


@triton.jit
def _centre(values: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.where(inside, values - mean(values, CHANNELS), 0.0)


@triton.jit
def layer_norm_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    x_strides: tl.tuple,
    weight_stride: tl.tensor,
    bias_stride: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel, inside = block_channels(0, CHANNELS, CHANNELS, 1, WIDTH)
    await_inputs()
    centred = _centre(load_row(x, x_strides, row, channel, inside), inside, CHANNELS)
    gain = load_gain(weight, weight_stride, channel, inside, 0, ZERO_CENTERED)
    result = centred * inverse_rms(centred, eps, CHANNELS) * gain
    if bias is not None:
        result += tl.load(bias + channel * bias_stride, inside, 0.0).to(tl.float32)
    store_row(y, (CHANNELS, 1), row, channel, inside, result)


@triton.jit(do_not_specialize=["rows"])
def layer_norm_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS_PER_PARTIAL: tl.constexpr,
) -> None:
    """A program walks down the rows of one partial sum of the weight's gradient."""
    partial = tl.program_id(0).to(tl.int64)
    channel, inside = block_channels(0, CHANNELS, CHANNELS, 1, WIDTH)
    gain = load_gain(weight, weight_stride, channel, inside, 0, ZERO_CENTERED)
    dgain = tl.zeros((1, WIDTH), tl.float32)
    first = partial * ROWS_PER_PARTIAL
    for offset in range(tl.minimum(rows - first, ROWS_PER_PARTIAL).to(tl.int32)):
        row = first + offset
        upstream = load_row(dy, dy_strides, row, channel, inside)
        centred = _centre(load_row(x, x_strides, row, channel, inside), inside, CHANNELS)
        scale = inverse_rms(centred, eps, CHANNELS)
        normed, dnormed = centred * scale, upstream * gain
        dgain += upstream * normed
        dcentred = (dnormed - normed * mean(dnormed * normed, CHANNELS)) * scale
        store_row(dx, (CHANNELS, 1), row, channel, inside, _centre(dcentred, inside, CHANNELS))
    store_row(partials, (CHANNELS, 1), partial, channel, inside, dgain)


def launch_layer_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> Tensor:
    rows, channels = x.shape
    y = x.new_empty(rows, channels)
    _, width, warps = block_shape(channels, ELEMENTS_PER_WARP)
    launch(
        layer_norm_forward_kernel,
        (rows,),
        *(x, weight, bias, y, x.stride(), weight.stride(0), 0 if bias is None else bias.stride(0)),
        *(eps, channels, width, zero_centered),
        num_warps=warps,
        early=True,
    )
    return y


def launch_layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    rows, channels = x.shape
    dx = x.new_empty(rows, channels)
    partials = x.new_empty(triton.cdiv(rows, ROWS_PER_PARTIAL), channels, dtype=torch.float32)
    _, width, warps = block_shape(channels, ELEMENTS_PER_WARP)
    launch(
        layer_norm_backward_kernel,
        (len(partials),),
        *(dy, x, weight, dx, partials, dy.stride(), x.stride(), weight.stride(0)),
        *(rows, eps, channels, width, zero_centered, ROWS_PER_PARTIAL),
        num_warps=warps,
    )
    return dx, launch_sum_partials(partials, weight.dtype)
