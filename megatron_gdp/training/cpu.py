"""What Megatron's data parallelism, schedule and optimizer need in order to run without a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizer tells dtypes apart by names such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@contextlib.contextmanager
def cpu_as_cuda() -> Iterator[None]:
    with torch.device("cpu"):  # torch notes its factories at the first use of a device context, and must not note ours
        torch.empty(0)
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: torch.device("cpu"), current_stream=lambda: None),
        mock.patch.multiple(torch, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros)),
        mock.patch.object(Tensor, "type", _type),
    ):
        yield
