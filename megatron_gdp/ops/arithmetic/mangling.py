"""A guard against a fault in Triton 3.6, which names a device function's copies after their flattened arguments.

Calls with tuples of lengths (2, 14) and (4, 12) would share the first one's body. Here the name also holds the nesting.
"""

import contextvars
from typing import Any

import triton.language as tl
from triton.compiler import code_generator

_call, _mangle = code_generator.CodeGenerator.call_JitFunction, code_generator.mangle_fn
_nesting = contextvars.ContextVar("nesting", default="")


def _spelled(value: Any) -> str:
    return f"T{''.join(map(_spelled, value))}E" if isinstance(value, tl.tuple | tuple | list) else "v"


def _call_with_nesting(generator: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
    _nesting.set(_spelled(args) + "".join(name + _spelled(value) for name, value in kwargs.items()))
    return _call(generator, function, args, kwargs, *rest, **options)


code_generator.CodeGenerator.call_JitFunction = _call_with_nesting
code_generator.mangle_fn = lambda *parts: _mangle(*parts) + _nesting.get()
