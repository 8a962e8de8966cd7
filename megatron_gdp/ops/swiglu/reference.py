"""The eager twins of the SwiGLU kernels."""

import torch
from torch import Tensor

from ..arithmetic import eager


def swiglu_forward_reference(x: Tensor) -> Tensor:
    """[rows, gates | values] -> silu(gates) * values."""
    gates, values = x.float().tensor_split(2, -1)
    return (eager.silu(gates) * values).to(x.dtype).contiguous()


def swiglu_backward_reference(dy: Tensor, x: Tensor) -> Tensor:
    gates, values = x.float().tensor_split(2, -1)
    upstream = dy.float()
    return torch.cat([upstream * values * eager.silu_slope(gates), upstream * eager.silu(gates)], -1).to(x.dtype)
