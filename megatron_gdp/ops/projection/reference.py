"""The eager twin of the projection kernel: the twins of the ops that it stands for, one after another."""

from torch import Tensor

from ..gemm.reference import gemm_reference
from ..hyper import InputNorm
from ..norm.reference import norm_forward_reference
from ..swiglu.reference import swiglu_forward_reference


def project_reference(
    x: Tensor, weight: Tensor, norm: InputNorm | None, gated: bool, residual: Tensor | None
) -> Tensor:
    if norm is not None:
        x = norm_forward_reference(x, None, norm.weight, x.shape[1], norm.eps, False, norm.zero_centered)
    out = x.new_empty(len(x), len(weight))
    gemm_reference(x, weight.T, out, None, residual)
    return swiglu_forward_reference(out) if gated else out
