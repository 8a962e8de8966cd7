"""The eager twin of the GEMM kernels."""

import torch
from torch import Tensor

from ..arithmetic import eager


@torch.no_grad()
def gemm_reference(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, addend: Tensor | None) -> None:
    """out[m, n] <- (a[m, k] @ b[k, n] + bias[n]) + addend[m, n], in fp32 until the store."""
    total = eager.dot(a, b).add_(0.0)
    if bias is not None:
        total += bias
    if addend is not None:
        total += addend
    out.copy_(total)
