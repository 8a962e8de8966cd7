"""The GELU kernel, for the forward and the gradient, and its launcher."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch
from ..rows import load_row, store_row
from . import reference

LINEAR, CUBIC = tl.constexpr(reference.LINEAR), tl.constexpr(reference.CUBIC)
BLOCK = 1024


@triton.jit
def gelu_kernel(
    x: tl.tensor,
    bias: tl.tensor | None,
    dy: tl.tensor | None,
    out: tl.tensor,
    x_strides: tl.tuple,
    bias_stride: tl.tensor,
    dy_strides: tl.tuple,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    await_inputs()
    values = load_row(x, x_strides, row, channel, inside)
    if bias is not None:
        values += tl.load(bias + channel * bias_stride, inside, 0.0).to(tl.float32)
    cubic = values * values * CUBIC
    gate = device.sigmoid(values * (cubic + LINEAR))
    if dy is None:
        result = values * gate
    else:
        slope = gate * (1.0 + values * (1.0 - gate) * (cubic * 3.0 + LINEAR))
        result = load_row(dy, dy_strides, row, channel, inside) * slope
    store_row(out, (channels, 1), row, channel, inside, result)


def launch_gelu(x: Tensor, bias: Tensor | None, dy: Tensor | None) -> Tensor:
    rows, channels = x.shape
    out = x.new_empty(rows, channels)
    strides = (x.stride(), 0 if bias is None else bias.stride(0), (0, 0) if dy is None else dy.stride())
    launch(gelu_kernel, (rows, triton.cdiv(channels, BLOCK)), x, bias, dy, out, *strides, channels, BLOCK, early=True)
    return out
