"""Putting the stand-ins in place and taking them out, and bringing them back for work that a forward left for later."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import seams
from .calls import Calls, counting

_lock = threading.RLock()
_originals: list[seams.Patch] = []


@contextlib.contextmanager
def _patched(counters: Sequence[Calls]) -> Iterator[None]:
    """For the whole process, since autograd has threads of its own. The last to leave restores, in any order."""
    with _lock:
        if not counting:
            for owner, name, value in list(_patches()):  # every check comes before the first change
                _originals.append((owner, name, vars(owner)[name]))
                setattr(owner, name, value)
        counting.extend(counters)
    try:
        yield
    finally:
        with _lock:
            for calls in counters:
                counting.remove(calls)
            while _originals and not counting:
                setattr(*_originals.pop())


def _resumed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run as if inside the contexts that are open now."""
    counters = list(set(counting))
    return _patched(counters)(function) if counters else function


@functools.cache
def _with_resumed_backward(function: Any) -> type:
    def forward(ctx: Any, *arguments: Any) -> Any:
        seams.refuse_fp8()
        if ctx is not None:  # without autograd, Transformer Engine calls this directly
            ctx.resumed_backward = _resumed(function.backward)
        return function.forward(ctx, *arguments)

    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.resumed_backward(ctx, *gradients)

    return type(function.__name__, (function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


@functools.cache
def _with_resumed_argument(method: Any, index: int) -> Any:
    def call(*arguments: Any, **options: Any) -> Any:
        if index < len(arguments):
            arguments = (*arguments[:index], _resumed(arguments[index]), *arguments[index + 1 :])
        return method(*arguments, **options)

    return staticmethod(call) if isinstance(method, staticmethod) else call


def _patches() -> Iterator[seams.Patch]:
    seams.check_unpatched()
    yield from seams.kernel_patches()
    for module, name in seams.FUNCTIONS.items():
        function = seams.find(module, name)
        yield sys.modules[module], name, _with_resumed_backward(function)
    for module, name, method, index in seams.DEFERRING:
        if module in sys.modules:
            deferring = seams.find(module, f"{name}.{method}")
            yield seams.find(module, name), method, _with_resumed_argument(deferring, index)


@contextlib.contextmanager
def batch_invariant_gemms() -> Iterator[Calls]:
    """Run Transformer Engine's GEMMs, norms and fused GELU on our kernels, and count the calls.

    It holds on every thread. The backward of a forward made inside it, with any recomputation and delayed weight
    gradient, also runs on our kernels and is counted, even after the context has been left.
    """
    seams.require_transformer_engine()
    calls = Calls()
    with _patched([calls]):
        yield calls
