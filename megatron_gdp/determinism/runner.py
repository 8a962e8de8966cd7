"""Run one case through a kernel and its reference, in this process."""

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.arithmetic.interpreter import interpreting
from .compare import differences, named_tensors
from .entry import Case, Entry


@dataclass(frozen=True)
class Outcome:
    """A case passed if it has no `problems`. `launched` names those of the entry's kernels that ran."""

    problems: Sequence[str]
    launched: frozenset[str] = frozenset()


def kernel_name(kernel: Any) -> str:
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}"


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """torch.empty gives NaN or the largest integer, so an unwritten element cannot be right by luck."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic.*")
            yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


@contextmanager
def _launches(kernels: Sequence[Any]) -> Iterator[set[str]]:
    launched: set[str] = set()

    def note(kernel: Any, /, *args: Any, **options: Any) -> None:
        launched.add(kernel_name(kernel))

    for kernel in kernels:
        kernel.add_pre_run_hook(partial(note, kernel))
    try:
        yield launched
    finally:
        for kernel in kernels:
            kernel.pre_run_hooks.pop()


def _arguments(case: Case, device: torch.device) -> tuple[Any, ...]:
    torch.manual_seed(0)
    return case.arguments(device)


def _argument_tensors(arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """A view brings the tensor that it was cut from, which shows any write beside it."""
    tensors = dict(named_tensors(arguments, "arguments"))
    return tensors | {
        f"the buffer around {name}": tensor._base
        for name, tensor in tensors.items()
        if tensor._base is not None and tensor._base.numel() > tensor.numel()
    }


def _compare(entry: Entry, case: Case, device: torch.device) -> Outcome:
    ours, theirs = _arguments(case, device), _arguments(case, device)
    got, expected = _argument_tensors(ours), _argument_tensors(theirs)
    if unequal := differences(got, expected):
        return Outcome([f"the case built other arguments the second time; {line}" for line in unequal])
    with _launches(entry.kernels) as launched:
        got.update(named_tensors(entry.run(*ours), "result"))
    with _launches(entry.kernels) as launched_by_reference:
        expected.update(named_tensors(entry.reference(*theirs), "result"))
    problems = [f"the reference launched {name}" for name in sorted(launched_by_reference)]
    return Outcome(problems + differences(got, expected), frozenset(launched))


def run_case(entry: Entry, case: Case, device: torch.device) -> Outcome:
    """Compare results, and every tensor among the arguments afterwards. On a CPU the kernel is interpreted."""
    try:
        with _poisoned_allocations(), nullcontext() if device.type == "cuda" else interpreting():
            return _compare(entry, case, device)
    except Exception:
        return Outcome([traceback.format_exc(limit=-4).rstrip()])
