"""Activations with any leading dimensions, seen as a matrix of rows."""

import triton
import triton.language as tl
from torch import Tensor

from .checks import FLOATS, check_tensor


def check_rows(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor, dtypes=FLOATS)
    if tensor.dim() == 0:
        raise ValueError(f"{name} has shape []; expected [..., channels]")


def as_rows(tensor: Tensor) -> Tensor:
    """[..., channels] -> [rows, channels], without a copy where the strides allow."""
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


@triton.jit
def load_row(matrix: tl.tensor, strides: tl.tuple, row: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(matrix + row * strides[0] + channel * strides[1], inside, 0.0).to(tl.float32)


@triton.jit
def store_row(
    matrix: tl.tensor, strides: tl.tuple, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, values: tl.tensor
) -> None:
    tl.store(matrix + row * strides[0] + channel * strides[1], values.to(matrix.dtype.element_ty), inside)
