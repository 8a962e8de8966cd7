"""Copies between host and device that do not wait for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

type Values = Sequence[Any] | NDArray[Any]


def _staged(values: Values, dtype: torch.dtype, device: torch.device) -> Tensor:
    """PyTorch keeps a pinned source alive until the copy from it has run."""
    source = torch.as_tensor(values, dtype=dtype, device="cpu").contiguous()
    return source.pin_memory() if device.type == "cuda" else source


def upload(target: Tensor, values: Values) -> None:
    """Queue a copy into a contiguous tensor."""
    target.copy_(_staged(values, target.dtype, target.device), non_blocking=True)


def uploaded(values: Values, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _staged(values, dtype, device).to(device, non_blocking=True)


def scatter(target: Tensor, rows: Values, values: Values) -> None:
    """Queue `target[rows] = values`, for distinct rows."""
    target.index_copy_(0, uploaded(rows, torch.int64, target.device), uploaded(values, target.dtype, target.device))


class Download:
    """A queued copy of a tensor. Later work on the stream may overwrite the source at once."""

    def __init__(self, source: Tensor) -> None:
        self._host = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
        self._host.copy_(source, non_blocking=True)
        self._copied = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host
