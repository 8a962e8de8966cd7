"""Megatron's protocol for a backward that adds a weight's gradient to `weight.main_grad` itself."""

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor


def main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise ValueError(
            "accumulate_main_grad is True but weight has no main_grad; "
            "wrap the model in Megatron's DistributedDataParallel, or pass accumulate_main_grad=False"
        )
    check_tensor("weight.main_grad", main_grad, weight.shape, FLOATS, weight.device)
    return main_grad


def mark_accumulated(weight: Tensor) -> Tensor | None:
    """Record that main_grad holds the gradient, and return what to hand autograd in its place."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    # DistributedDataParallel starts a bucket's reduction from a hook that needs some gradient. This one has no storage.
    if weight.grad is None:
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
    return None
