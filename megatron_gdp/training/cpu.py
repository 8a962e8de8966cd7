"""What Megatron's parallelism, schedules and optimizer need in order to run without a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import optimizer, utils
from megatron.core.optimizer import clip_grads, distrib_optimizer
from megatron.core.optimizer import optimizer as optimizer_base
from torch import Tensor

SCALING: dict[str, Any] = {
    "multi_tensor_applier": utils.local_multi_tensor_applier,
    "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
}
NORM: dict[str, Any] = {"l2_norm_impl": utils.local_multi_tensor_l2_norm, "multi_tensor_scale_tensor_impl": None}
NOT_FUSED: dict[str, Any] = dict.fromkeys(("HAVE_APEX_OR_TE", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER"), False)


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
        mock.patch.multiple(torch.cuda, synchronize=lambda: None, is_current_stream_capturing=lambda: False),
        mock.patch.multiple(torch, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros)),
        mock.patch.multiple(Tensor, type=_type, cuda=lambda tensor: tensor),
        # With Transformer Engine or apex installed, Megatron would take their optimizer and its CUDA kernels.
        mock.patch.object(optimizer, "USING_PYTORCH_OPTIMIZER", True),
        mock.patch.multiple(distrib_optimizer, **NOT_FUSED),
        mock.patch.multiple(clip_grads, **SCALING, **NORM),
        mock.patch.multiple(optimizer_base, **SCALING),
    ):
        yield
