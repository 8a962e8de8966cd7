"""Lets processes that share Triton's cache compile each kernel once, and counts the time that this takes."""

import fcntl
import time
from pathlib import Path
from typing import Any

import triton.compiler
from triton import knobs

from .compare import short_hash

_compile = triton.compiler.compile
seconds = 0.0  # that this process has spent compiling, or waiting for another to


def _compile_in_turn(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    global seconds
    start, locks = time.monotonic(), Path(knobs.cache.dir, "locks")
    locks.mkdir(parents=True, exist_ok=True)
    with open(locks / short_hash(f"{source.hash()} {target} {options}"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiled = _compile(source, target, options, **more)
    seconds += time.monotonic() - start
    return compiled


def install() -> None:
    """For the kernels that this process has not launched yet."""
    triton.compiler.compile = _compile_in_turn
