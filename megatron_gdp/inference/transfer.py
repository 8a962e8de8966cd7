"""Copies between host and device that do not wait for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(target: Tensor, values: Sequence[Any]) -> None:
    """Queue a copy into a contiguous tensor. PyTorch keeps the pinned source alive until it has run."""
    source = torch.tensor(values, dtype=target.dtype, device="cpu")
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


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
