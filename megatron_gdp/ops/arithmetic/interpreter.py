"""Run the kernels on CPU tensors in Triton's interpreter, with the arithmetic of the eager primitives.

TRITON_INTERPRET=1 must be set before Triton is imported.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from . import backend, device, eager

_UNARY = ("exp2", "rsqrt", "log", "log1p")
_stock_cast = InterpreterBuilder.cast_impl
_stock_splat = InterpreterBuilder.create_splat
_stock_patch_tensor = interpreter._patch_lang_tensor


def _tensor(handle: TensorHandle) -> Tensor:
    tensor = torch.from_numpy(np.array(handle.data, order="C"))
    return tensor.view(torch.bfloat16) if handle.dtype.scalar == tl.bfloat16 else tensor


def _dot(_: Any, a: TensorHandle, b: TensorHandle, accumulator: TensorHandle, *options: Any) -> TensorHandle:
    return TensorHandle(eager.dot(_tensor(a), _tensor(b), _tensor(accumulator)).numpy(), tl.float32)


def _fma(_: Any, *operands: TensorHandle) -> TensorHandle:
    return TensorHandle(eager.fma(*map(_tensor, operands)).numpy(), tl.float32)


def _cast(builder: Any, source: TensorHandle, target: tl.dtype) -> TensorHandle:
    if target.scalar == tl.bfloat16:
        return TensorHandle(_tensor(source).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_tensor(source).float().numpy(), tl.float32)
    return _stock_cast(builder, source, target)


def _splat(builder: Any, block: Any, scalar: TensorHandle) -> TensorHandle:
    # A comparison keeps the type of its operands, and Triton 3.9 refuses a mask of integers.
    return _stock_splat(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[tl.tensor], tl.tensor]:
    return lambda x: tl.tensor(TensorHandle(function(_tensor(x.handle)).numpy(), tl.float32), x.type)


def _sum(reduction: Any, x: tl.tensor) -> tl.tensor:
    # numpy starts a sum from +0, and so would lose the sign of -0 + -0.
    data = x.handle.data
    start = -0.0 if data.dtype.kind == "f" else 0
    return reduction.to_tensor(np.sum(data, reduction.axis, keepdims=reduction.keep_dims, initial=start), x.dtype)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    _stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    # The launch has already patched triton.language; doing it again on every call is most of the run time.
    return function.rewrite()(*args, **kwargs)


@contextmanager
def interpreting() -> Iterator[None]:
    """Inside, ops on CPU tensors run their kernels, and references use the tensor-core model."""
    if not triton.knobs.runtime.interpret:
        raise RuntimeError("set TRITON_INTERPRET=1 before importing Triton to run kernels on a CPU")
    patches = [
        (backend, "interpreted", True),
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "create_fma", _fma),
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_splat", _splat),
        (interpreter.ReduceOps, "sum", _sum),
        (InterpretedFunction, "__call__", _call_device_function),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (tl.target_info, "cuda_capability_geq", lambda *_: False),
        *((device, name, _unary(getattr(eager, name))) for name in _UNARY),
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for target, name, replacement in patches:
            stack.enter_context(patch.object(target, name, replacement))
        # Triton's own device functions reach the builtins through triton.language.core.
        stack.callback(interpreter._patch_lang(tl.standard.cdiv.fn).restore)
        yield
