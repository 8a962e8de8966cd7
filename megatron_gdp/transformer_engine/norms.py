"""Stand-ins for Transformer Engine's RMSNorm and LayerNorm. The parameters have its names and its order.

Its forward saves each row's 1/σ for its backward, which is not given eps. Ours recomputes σ and needs eps, so eps
travels in that place, as a float64 tensor on the CPU: it survives saved-tensor hooks and is read without a wait.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops.checks import FLOATS, check_tensor
from ..ops.layer_norm import layer_norm_backward, layer_norm_forward
from ..ops.norm import gated_norm_backward, gated_norm_forward
from ..ops.norm.op import MAX_GROUP_SIZE
from ..ops.partial_sums import sum_partials
from ..ops.rows import as_rows
from .arguments import check_unquantized, given, shaped_like, torch_dtype, unsupported
from .calls import count


def _checked_rows(x: Tensor, weight: Tensor, out: Tensor | None, quantizer: object, dtype: torch.dtype) -> Tensor:
    """x in a dtype from which the result is rounded only once."""
    check_unquantized(quantizer, input=x, weight=weight, ln_out=out)
    check_tensor("weight", weight, x.shape[-1:], FLOATS, x.device)
    if out is not None:
        check_tensor("ln_out", out, x.shape, (dtype,), x.device)
    if not 1 <= len(weight) <= MAX_GROUP_SIZE:
        raise unsupported(f"a norm of {len(weight)} channels", f"use 1 to {MAX_GROUP_SIZE}")
    return as_rows(x if x.dtype == dtype else x.float())


def _results(y: Tensor, x: Tensor, out: Tensor | None, dtype: torch.dtype, eps: float) -> list[Tensor | None]:
    count("norm")
    y = shaped_like(y, x).to(dtype)
    return [y if out is None else out.copy_(y), None, torch.tensor([eps], dtype=torch.float64, device="cpu")]


def _saved_eps(rsigma: Tensor) -> float:
    if rsigma.dtype != torch.float64:
        raise unsupported(
            "the backward of a norm whose forward ran outside it",
            "run that forward inside the context, or the backward outside",
        )
    count("norm_gradient")
    return rsigma.item()


@torch.no_grad()
def rmsnorm_fwd(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: Tensor | None,
    quantizer: object,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor | None]:
    dtype = torch_dtype("otype", otype)
    rows = _checked_rows(input, weight, ln_out, quantizer, dtype)
    y = gated_norm_forward(rows, None, weight, len(weight), float(eps), False, zero_centered_gamma)
    return _results(y, input, ln_out, dtype, eps)


@torch.no_grad()
def layernorm_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    ln_out: Tensor | None,
    quantizer: object,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor | None]:
    dtype, bias = torch_dtype("otype", otype), given(bias)
    rows = _checked_rows(input, weight, ln_out, quantizer, dtype)
    if bias is not None:
        check_tensor("bias", bias, weight.shape, FLOATS, input.device)
    return _results(layer_norm_forward(rows, weight, bias, float(eps), zero_centered_gamma), input, ln_out, dtype, eps)


@torch.no_grad()
def rmsnorm_bwd(
    dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    options = (len(gamma), _saved_eps(rsigma), False, zero_centered_gamma)
    dx, dgamma = gated_norm_backward(as_rows(dz), as_rows(x), None, gamma, None, *options)
    return [shaped_like(dx, x), dgamma]


@torch.no_grad()
def rmsnorm_bwd_add(
    dz: Tensor, x: Tensor, add: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    dx, dgamma = rmsnorm_bwd(dz, x, rsigma, gamma, sm_margin, zero_centered_gamma)
    return [dx.add_(add.reshape(dx.shape)), dgamma]


@torch.no_grad()
def layernorm_bwd(
    dz: Tensor, x: Tensor, mu: object, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    dy = as_rows(dz)
    dx, dgamma = layer_norm_backward(dy, as_rows(x), gamma, _saved_eps(rsigma), zero_centered_gamma)
    return [shaped_like(dx, x), dgamma, sum_partials(dy, gamma.dtype)]
