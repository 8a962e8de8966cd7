"""Argument checks shared by the ops. They read no tensor's values, so they never wait for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def _matches(sizes: torch.Size, shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for axis, want in enumerate(shape):  # noqa: SIM110  (a generator takes three times as long)
        if not isinstance(want, str) and want != sizes[axis]:
            return False
    return True


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise an error that names the argument. A string in `shape` names an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if shape is not None and not _matches(tensor.shape, shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(map(str, shape))}]")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {device}, like the other arguments")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on device {tensor.device}; expected a CUDA device or the CPU")


def check_table(name: str, table: Tensor, shape: Sequence[int | str], dtype: torch.dtype, device: torch.device) -> None:
    """For a tensor that kernels index without its strides."""
    check_tensor(name, table, shape, [dtype], device)
    if not table.is_contiguous():
        raise ValueError(f"{name} has strides {table.stride()}; expected a contiguous tensor")
