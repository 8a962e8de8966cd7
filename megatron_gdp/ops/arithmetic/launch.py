"""The one way to launch a kernel, with the compiler options that the twins rely on."""

import contextvars
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from . import cache_keys, mangling  # noqa: F401
from .assembler import GUARDED
from .backend import first_tensor

# Gluon changes from release to release, so its kernels run only on the one whose bits were compared on a GPU.
RUNS_GLUON = triton.__version__.startswith("3.6.")
PROCESSORS = 132  # of the H100 and H200, which the launch settings are tuned for

_queued = contextvars.ContextVar[set[Any] | None]("queued", default=None)


@functools.cache
def _is_hopper(driver: triton.backends.DriverBase, device: int) -> bool:
    with torch.cuda.device(device):
        return driver.get_current_target().arch == 90


def runs_gluon(like: Tensor) -> bool:
    """Whether the Hopper schedules can run on this tensor's device."""
    interpreted = triton.knobs.runtime.interpret
    return RUNS_GLUON and not interpreted and _is_hopper(triton.runtime.driver.active, like.get_device())


@functools.cache
def _has_dependent_launch(device: int) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 9


def _descriptor_scratch(size: int, alignment: int, stream: int | None) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    triton.set_allocator(_descriptor_scratch)
    queued = _queued.get()
    compiled = kernel.run(*args, grid=grid, warmup=queued is not None, **options)
    if queued is not None and isinstance(compiled, triton.FutureKernel):
        queued.add(compiled)
    # Our constants never change, and comparing them anew at each launch would take a third of its time.
    kernel.used_global_vals = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, early: bool = False, **options: Any) -> None:
    """Run `kernel` on the device of its first tensor; an empty grid does nothing.

    With `early` it may start while the previous kernel drains, and must call `await_inputs` before it touches memory.
    """
    if 0 in grid:
        return
    device = first_tensor(args).get_device()
    options.update(enable_fp_fusion=False, enable_reflect_ftz=False, ptx_options=GUARDED)
    if early and device >= 0:
        options["launch_pdl"] = _has_dependent_launch(device)
    # A context of its own leaves the caller's Triton allocator alone.
    with torch.cuda.device(device):
        contextvars.copy_context().run(_run, kernel, grid, args, options)


@contextmanager
def compiling_together(device: torch.device) -> Iterator[None]:
    """Inside, `launch` runs nothing and leaves its outputs unwritten. On exit those kernels are ready to run."""
    queued: set[Any] = set()
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as threads:
        token = _queued.set(queued)
        try:
            with triton.AsyncCompileMode(threads, ignore_errors=True):  # an error leaves the mode on otherwise
                yield
        finally:
            _queued.reset(token)
        list(threads.map(lambda future: future.result().run, queued))  # which builds and loads its launcher


@triton.jit
def await_inputs() -> None:
    """Wait until every earlier kernel has finished, then let the next `early` one start loading."""
    if tl.target_info.cuda_capability_geq(9, 0):
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def laid_out_like(x: tl.tensor, model: tl.tensor) -> tl.tensor:
    """x broadcast in `model`'s register layout, at no cost. Else Triton may build it elsewhere and move all of it."""
    if tl.target_info.cuda_capability_geq(8, 0):
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f,f", [x, model], tl.float32, is_pure=True, pack=1)
    return x


@triton.jit
def prefetch(x: tl.tensor, count: tl.tensor | None = None) -> None:
    """Start bringing what `x` points to into the L2 cache: each element, or `count` from one aligned address.

    It reads nothing, so it may come before `await_inputs`.
    """
    if tl.target_info.cuda_capability_geq(9, 0):
        if count is None:
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [x], tl.int32, is_pure=False, pack=1)
        else:
            tl.inline_asm_elementwise(
                "{ .reg .pred one; elect.sync _|one, -1; @one cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=r,l,r",
                [x, count * (x.dtype.element_ty.primitive_bitwidth // 8)],
                tl.int32,
                is_pure=False,
                pack=1,
            )
