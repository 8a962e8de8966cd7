"""Stand-ins for Transformer Engine's GEMM and its fused GELU. The parameters have its names and its order."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import FLOATS, check_table, check_tensor
from ..ops.gelu import gelu as gelu_rows
from ..ops.gemm import matmul
from ..ops.partial_sums import sum_partials
from ..ops.rows import as_rows
from .arguments import check_unquantized, given, shaped_like, torch_dtype, unsupported
from .calls import count

# Added to a product before it is rounded. Transformer Engine's Linear has no argument that could carry it here.
RESIDUAL: ContextVar[Tensor | None] = ContextVar("residual", default=None)


def _operands(A: Tensor, transA: bool, B: Tensor, transB: bool) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Views whose product is the result, and its shape. Transformer Engine counts in cuBLAS's column-major order."""
    check_tensor("B", B, None, (A.dtype,), A.device)
    left, right = as_rows(B).t() if transB else as_rows(B), as_rows(A).t() if transA else as_rows(A)
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"A has shape {list(A.shape)} and B {list(B.shape)}, with transA={transA} and transB={transB}; "
            f"expected the summed axes to be equally long, not {right.shape[0]} and {left.shape[1]}"
        )
    return left, right, (*(B.shape[-1:] if transB else B.shape[:-1]), right.shape[1])


def _scaled_product(left: Tensor, right: Tensor, bias: Tensor | None, alpha: float, beta: float, out: Tensor) -> None:
    """out <- alpha * left @ right + bias + beta * out, rounded once. With a beta of 0, `out` is not read."""
    if alpha == 1 and beta in (0, 1):
        residual = RESIDUAL.get()
        matmul(left, right, bias=bias, addend=out if beta else residual, out=out)
        return
    total = matmul(left, right, out_dtype=torch.float32).mul_(alpha)
    if bias is not None:
        total += bias
    if beta:
        total += out.float() * beta
    out.copy_(total)


@torch.no_grad()
def generic_gemm(
    A: Tensor,
    transA: bool,
    B: Tensor,
    transB: bool,
    D: Tensor | None,
    quantizer: object,
    output_dtype: Any,
    bias: Tensor | None,
    bias_type: object,
    gelu: bool | None,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: object,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: object = None,
    comm_type: object = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> list[Tensor | None]:
    """The result, the bias's gradient, the GELU's input and an extra output that only overlap has.

    TN is a forward (A is the weight and B is x), NN an input gradient (the weight, dy) and NT a weight gradient
    (x, dy). With `grad`, `bias` only asks for the sum of B's rows, and `gelu` multiplies by the slope at `gelu_in`.
    """
    if comm_overlap is not None or comm_type is not None or extra_output is not None or bulk_overlap:
        raise unsupported(
            "communication overlap (comm_overlap, comm_type, extra_output or bulk_overlap is set)",
            "use tp_comm_overlap=False in Megatron, and none of a layer's ub_* options",
        )
    check_unquantized(quantizer, A=A, B=B, D=D)
    left, right, shape = _operands(A, transA, B, transB)
    dtype = (A if D is None else D).dtype if output_dtype is None else torch_dtype("output_dtype", output_dtype)
    beta = float(accumulate) if beta is None else beta
    if beta and (D is None or not accumulate):
        raise ValueError(f"beta is {beta}, with nothing to apply it to; expected 0, or accumulate=True and a tensor D")
    if D is not None:
        check_table("D", D, shape, dtype, A.device)
    added = None if grad else given(bias)
    if added is not None:
        check_tensor("bias", added, shape[-1:], FLOATS, A.device)
    if gelu and grad:
        if gelu_in is None or bias is not None:
            raise unsupported("gelu and grad without gelu_in, or with bias", "pass gelu_in, and bias=None")
        check_tensor("gelu_in", gelu_in, shape, FLOATS, A.device)

    out = A.new_empty(shape, dtype=dtype) if D is None else D
    _scaled_product(left, right, added, alpha, beta, as_rows(out))
    count("weight_gradient" if transB else "forward" if transA else "input_gradient")
    if not gelu:
        return [out, sum_partials(as_rows(B), dtype) if grad and bias is not None else None, None, None]
    if grad:
        assert gelu_in is not None
        result, before = bgrad_dgelu_fused(out, gelu_in.to(dtype), None)[1], None
    else:
        result, before = bias_gelu_fused(out, None), out if D is None else out.clone()
    return [result if D is None else D.copy_(result), None, before, None]


# Transformer Engine gives these two to torch.compile, whose code and rounding change as it meets more shapes.
@torch.no_grad()
def bias_gelu_fused(inp: Tensor, bias: Tensor | None) -> Tensor:
    return shaped_like(gelu_rows(as_rows(inp), given(bias), None), inp)


@torch.no_grad()
def bgrad_dgelu_fused(grad_output: Tensor, inp: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor]:
    bias = given(bias)
    gradient = gelu_rows(as_rows(inp), bias, as_rows(grad_output))
    return None if bias is None else sum_partials(gradient, gradient.dtype), shaped_like(gradient, inp)
