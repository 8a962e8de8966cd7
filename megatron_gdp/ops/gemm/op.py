"""Checked entry points and autograd for the GEMM."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..arithmetic.backend import Twins
from ..checks import FLOATS, check_tensor
from ..partial_sums import sum_partials
from ..rows import as_rows, check_rows
from .kernel import launch_gemm
from .main_grad import main_grad_of, mark_accumulated
from .reference import gemm_reference

gemm = Twins(launch_gemm, gemm_reference)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
    out = a.new_empty(a.shape[0], b.shape[1])
    gemm(a, b, out, bias, addend)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, accumulate_main_grad: bool
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        # Saved-tensor hooks may hand back a copy of the weight, which would lack main_grad.
        ctx.parameter = weight if accumulate_main_grad else None
        ctx.bias_dtype = None if bias is None else bias.dtype
        return _product(x, weight.t(), bias, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_residual, _ = ctx.needs_input_grad
        dx = _product(dy, weight) if wants_x else None
        dweight = None
        if wants_weight and ctx.parameter is not None:
            main_grad = main_grad_of(ctx.parameter)
            gemm(dy.t(), x, main_grad, None, main_grad)
            dweight = mark_accumulated(ctx.parameter)
        elif wants_weight:
            dweight = _product(dy.t(), x)
        dbias = sum_partials(dy, ctx.bias_dtype) if wants_bias else None
        return dx, dweight, dbias, dy if wants_residual else None, None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    accumulate_main_grad: bool = False,
) -> Tensor:
    """x[..., k] @ weight[n, k].T + bias[n] + residual[..., n], summed in fp32 and rounded once to x's dtype.

    fp32 operands are multiplied in full precision, never as TF32. With `accumulate_main_grad` the backward adds the
    weight's gradient to `weight.main_grad` without rounding it first, as Megatron's DistributedDataParallel expects.
    """
    check_rows("x", x)
    check_tensor("weight", weight, ("out_features", x.shape[-1]), (x.dtype,), x.device)
    shape = (*x.shape[:-1], weight.shape[0])
    if bias is not None:
        check_tensor("bias", bias, shape[-1:], FLOATS, x.device)
    if residual is not None:
        check_tensor("residual", residual, shape, FLOATS, x.device)
        residual = as_rows(residual)
    if accumulate_main_grad and weight.requires_grad and torch.is_grad_enabled():
        main_grad_of(weight)
    if torch.is_grad_enabled():
        y = _Linear.apply(as_rows(x), weight, bias, residual, accumulate_main_grad)
    else:
        y = _product(as_rows(x), weight.t(), bias, residual)
    return y if x.dim() == 2 else y.view(shape)


def _check_out(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None) -> None:
    if out.numel() == 0:
        return
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; expected no stride of 0")
    for name, operand in (("a", a), ("b", b)):
        if operand.data_ptr() == out.data_ptr():
            raise ValueError(f"out shares memory with {name}; expected a separate tensor (only addend may be out)")
    if addend is not None and addend.data_ptr() == out.data_ptr() and not addend.is_set_to(out):
        raise ValueError(f"addend overlaps out with strides {addend.stride()}; expected out itself or separate memory")


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """a[m, k] @ b[k, n] + bias[n] + addend[m, n] for any strides, with the bits of `linear` and no autograd.

    `addend` may be `out` itself, to accumulate. The result has the dtype of `out`, else `out_dtype`, else that of `a`.
    """
    check_tensor("a", a, ("m", "k"), FLOATS)
    check_tensor("b", b, (a.shape[1], "n"), (a.dtype,), a.device)
    shape = (a.shape[0], b.shape[1])
    if bias is not None:
        check_tensor("bias", bias, shape[1:], FLOATS, a.device)
    if addend is not None:
        check_tensor("addend", addend, shape, FLOATS, a.device)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise ValueError(f"out_dtype is {out_dtype}; expected {' or '.join(map(str, FLOATS))}")
    if out is None:
        out = a.new_empty(shape, dtype=out_dtype)
    else:
        check_tensor("out", out, shape, FLOATS if out_dtype is None else (out_dtype,), a.device)
        _check_out(out, a, b, addend)
    gemm(a, b, out, bias, addend)
    return out
