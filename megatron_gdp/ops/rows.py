"""Activations with any leading dimensions, seen as a matrix of rows."""

from torch import Tensor

from .checks import FLOATS, check_tensor


def check_rows(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor, dtypes=FLOATS)
    if tensor.dim() == 0:
        raise ValueError(f"{name} has shape []; expected [..., channels]")


def as_rows(tensor: Tensor) -> Tensor:
    """[..., channels] -> [rows, channels], without a copy where the strides allow."""
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
