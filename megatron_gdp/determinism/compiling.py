"""Compile a case's kernels for several chips without running them, and look for what makes bits vary."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from ..ops.arithmetic import backend
from .entry import Case, Entry
from .runner import Outcome, failure, untimed_autotuning
from .trial import build_arguments, launches

# The most shared memory that a program can have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TUNED_FOR = 90  # the launch settings must fit this chip

_FLOAT_ATOMIC = re.compile(r"tt\.atomic_rmw fadd")
_REDUCTION = re.compile(r'"tt\.reduce"\((%\w+).*?axis = (\d+)(.*?)\}\) : \(tensor<([\dx]+)x', re.DOTALL)


@dataclass(frozen=True)
class _AbsentChip:
    """As much of a Triton driver as compiling needs. Triton keeps compiled kernels by device, so each has its own."""

    capability: int

    def get_current_device(self) -> int:
        return -self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def _compiling(capability: int) -> Iterator[list[Any]]:
    """Inside, a launch on CPU tensors only adds its compiled kernel to the list."""
    compiled, run = [], JITFunction.run

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> None:
        compiled.append(run(function, *args, warmup=True, **options))

    with (
        patch.object(driver, "_active", _AbsentChip(capability)),
        patch.object(JITFunction, "run", compile_only),
        patch.object(backend, "interpreted", True),
        untimed_autotuning(),
    ):
        yield compiled


def _is_diagonal(code: str, value: str) -> bool:
    """Whether it is `tl.where(i == j, x, 0.0)` on a square tile, which any order sums alike."""
    choice = re.search(rf"{value} = arith\.select (%\w+), %\w+, (%\w+) : tensor<(\d+)x\3xi1\b", code)
    return bool(choice and f"{choice[1]} = arith.cmpi eq" in code and f"{choice[2]} = arith.constant dense<0.0" in code)


def _hazards(kernel: Any) -> Iterator[str]:
    """What the interpreter cannot show, since it runs one program at a time and has no registers."""
    code = kernel.asm.get("ttir") or kernel.asm["ttgir"]  # Gluon starts at the second
    if kernel.metadata.enable_fp_fusion and "arith.mulf" in code and re.search(r"arith\.(add|sub)f", code):
        yield "lets the compiler fuse multiplies and adds; launch it with enable_fp_fusion=False"
    if _FLOAT_ATOMIC.search(code):
        yield "adds floats atomically, in whichever order its programs run"
    for operand, axis, body, shape in _REDUCTION.findall(code):
        count = int(shape.split("x")[int(axis)])
        if "arith.addf" in body and count > 2 and not _is_diagonal(code, operand):
            yield f"takes a tl.sum of {count} floats, whose order follows the layout; use row_sum or column_sum"


def compile_case(entry: Entry, case: Case, capabilities: Sequence[int] = tuple(SHARED_MEMORY)) -> Outcome:
    """The launcher's own choice is compiled for each chip, and the forced settings for the one they are tuned for."""
    problems: list[str] = []
    unfit: list[str] = []
    try:
        arguments = build_arguments(case, torch.device("cpu"))
    except Exception:
        return failure()
    launched: set[str] = set()
    for capability in capabilities:
        forced: list[Any] = [setting.force for setting in entry.settings_for(case) if capability == TUNED_FOR]
        with _compiling(capability) as compiled, launches(entry.kernels) as met:
            for force in [nullcontext, *forced]:
                try:
                    with force():
                        entry.run(*arguments)
                except Exception:
                    problems.append(f"for sm_{capability}: {failure().problems[0]}")
        launched |= met
        for kernel in compiled:
            problems += [f"{kernel.name} {hazard}" for hazard in _hazards(kernel)]
            if (needed := kernel.metadata.shared) > (limit := SHARED_MEMORY[capability]):
                line = f"{kernel.name} needs {needed} bytes of shared memory, and sm_{capability} has {limit}"
                (problems if capability == TUNED_FOR else unfit).append(line)
    skipped = "it compiles but could not start: " + "; ".join(dict.fromkeys(unfit)) if unfit else None
    return Outcome(list(dict.fromkeys(problems)), frozenset(launched), skipped)
