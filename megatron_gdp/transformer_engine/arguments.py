"""Reading Transformer Engine's arguments, and refusing those that our kernels cannot honour."""

from typing import Any

import torch
from torch import Tensor

from ..ops.rows import check_rows

DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def unsupported(what: str, instead: str) -> ValueError:
    return ValueError(f"batch_invariant_gemms() does not support {what}; {instead}")


def quantized(found: str) -> ValueError:
    return unsupported(
        f"FP8 or any other quantization ({found})", "use bf16, fp16 or fp32 layers without an FP8 or FP4 recipe"
    )


def check_unquantized(quantizer: object, **operands: Any) -> None:
    if quantizer is not None:
        raise quantized(f"quantizer is a {type(quantizer).__name__}")
    for name, operand in operands.items():
        if operand is None:
            continue
        # A quantized tensor reports the dtype that it stands for, and dispatches its operations itself.
        if getattr(type(operand), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
            raise quantized(f"{name} is a {type(operand).__name__}")
        check_rows(name, operand)


def torch_dtype(name: str, dtype: Any) -> torch.dtype:
    """`dtype` is a member of either of Transformer Engine's DType enums."""
    if dtype.name not in DTYPES:
        raise quantized(f"{name} is {dtype.name}")
    return DTYPES[dtype.name]


def given(tensor: Tensor | None) -> Tensor | None:
    """Transformer Engine also spells an absent bias as an empty tensor."""
    return tensor if tensor is not None and tensor.numel() else None


def shaped_like(rows: Tensor, model: Tensor) -> Tensor:
    """Not a view: Transformer Engine frees a result by replacing its data, which a view's base would outlive."""
    return rows.resize_(model.shape)
