"""A draft layer's input in one launch: a program norms a token's embedding and a state, with the bits of `rms_norm`."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..norm.forward import ELEMENTS_PER_WARP
from ..norm.groups import block_channels, block_shape, inverse_rms, load_gain
from ..rows import load_row, store_row


@triton.jit(do_not_specialize=["tokens"])
def join_kernel(
    tokens: tl.tensor,
    sources: tl.tuple,
    strides: tl.tuple,
    weights: tl.tuple,
    joined: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel, inside = block_channels(0, SIZE, SIZE, 1, WIDTH)
    await_inputs()
    embedded = load_row(sources[0], strides[0], tl.load(tokens + row), channel, inside)
    halves = embedded, load_row(sources[1], strides[1], row, channel, inside)
    for half in tl.static_range(2):
        gain = load_gain(weights[half], 1, channel, inside, 0, ZERO_CENTERED)
        normed = halves[half] * inverse_rms(halves[half], eps, SIZE) * gain
        store_row(joined + half * SIZE, (2 * SIZE, 1), row, channel, inside, normed)


def join_normed(
    tokens: Tensor, table: Tensor, states: Tensor, weights: tuple[Tensor, Tensor], eps: float, zero_centered: bool
) -> Tensor:
    rows, size = states.shape
    joined, (_, width, warps) = states.new_empty(rows, 2 * size), block_shape(size, ELEMENTS_PER_WARP)
    arguments = tokens, (table, states), (table.stride(), states.stride()), weights, joined, eps
    launch(join_kernel, (rows,), *arguments, size, width, zero_centered, num_warps=warps, early=True)
    return joined
