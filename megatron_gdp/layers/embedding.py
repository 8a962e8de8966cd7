"""An embedding lookup whose gradient repeats bit for bit. torch's own may add rows with atomics on CUDA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.gemm import mark_accumulated
from .weights import has_main_grad


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    # Each adds in a fixed order only on its own device: index_put_ sorts on CUDA, and index_add_ loops on the CPU.
    return total.index_put_((tokens,), rows, accumulate=True) if total.is_cuda else total.index_add_(0, tokens, rows)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.weight = weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
        (tokens,), weight = ctx.saved_tensors, ctx.weight
        if not has_main_grad(weight):
            total = torch.zeros_like(weight, dtype=torch.float32)
            return None, _add_rows(total, tokens, gradient.float()).to(weight.dtype)
        _add_rows(weight.main_grad, tokens, gradient.float())
        return None, mark_accumulated(weight)


def embed(tokens: Tensor, weight: Tensor) -> Tensor:
    """Rows of `weight` [vocabulary, hidden] for `tokens` [rows]. Their gradients are summed in fp32."""
    return _Embed.apply(tokens, weight)
