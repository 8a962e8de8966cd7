"""One case's arguments and the kernel's first result on them, which all of its checks share."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .compare import differences, named_tensors
from .entry import Case, Entry, kernel_function, kernel_name

AGAIN_AND_FIRST = ("this run", "first run")


@contextmanager
def _nan_allocations() -> Iterator[None]:
    """torch.empty gives NaN or the largest integer, so an unwritten element cannot be right by luck."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would take seconds to import Inductor
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic.*")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def launches(kernels: Sequence[Any]) -> Iterator[set[str]]:
    """The names of those among `kernels` that are launched inside."""
    launched: set[str] = set()

    def note(kernel: Any, /, *args: Any, **options: Any) -> None:
        launched.add(kernel_name(kernel))

    for kernel in kernels:
        kernel_function(kernel).add_pre_run_hook(partial(note, kernel))
    try:
        yield launched
    finally:
        for kernel in kernels:
            kernel_function(kernel).pre_run_hooks.pop()


def build_arguments(case: Case, device: torch.device) -> tuple[Any, ...]:
    torch.manual_seed(0)
    return case.arguments(device)


def storage_bytes(tensor: Tensor) -> Tensor:
    """All of the memory that a tensor lies in."""
    return torch.tensor([], dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _argument_tensors(arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """A view brings the tensor that it was cut from, which shows any write beside it."""
    tensors = dict(named_tensors(arguments, "arguments"))
    return tensors | {
        f"the buffer around {name}": tensor._base
        for name, tensor in tensors.items()
        if tensor._base is not None and tensor._base.numel() > tensor.numel()
    }


class Trial:
    """With `repeats`, the arguments' bytes are kept, so that `reset` can undo a run."""

    def __init__(self, entry: Entry, case: Case, device: torch.device, repeats: bool) -> None:
        self.entry, self.case, self.device = entry, case, device
        with self.poisoned():
            self.arguments = build_arguments(case, device)
        self.tensors = _argument_tensors(self.arguments)
        self.launched: set[str] = set()
        owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in self.tensors.values() if repeats}
        self._saved = [(memory, memory.clone()) for memory in map(storage_bytes, owners.values())]
        self._repeats = repeats

    def poisoned(self) -> AbstractContextManager[None]:
        # torch poisons only in its deterministic mode, in which a library call would not be the one that users run.
        return _nan_allocations() if self.entry.kind == "kernel" else nullcontext()

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> dict[str, Tensor]:
        """Every tensor that there is to compare afterwards."""
        return _argument_tensors(arguments) | dict(named_tensors(function(*arguments), "result"))

    def run(self) -> dict[str, Tensor]:
        return self.call(self.entry.run, self.arguments)

    @cached_property
    def first(self) -> Mapping[str, Tensor]:
        with self.poisoned(), launches(self.entry.kernels) as self.launched:
            got = self.run()
        return {name: tensor.detach().clone() for name, tensor in got.items()} if self._repeats else got

    def reset(self) -> None:
        """Put the arguments back as they were built, after the first run."""
        assert self._repeats and self.first is not None
        for memory, saved in self._saved:
            memory.copy_(saved)

    def changes(self, how: str, got: Mapping[str, Tensor], expected: Mapping[str, Tensor] | None = None) -> list[str]:
        """How a later run differs from the first."""
        lines = differences(got, self.first if expected is None else expected, AGAIN_AND_FIRST)
        return [f"{how}: {line}" for line in lines]

    def against_reference(self) -> list[str]:
        """Must come before any other use of the arguments."""
        with self.poisoned():
            theirs = build_arguments(self.case, self.device)
            if unequal := differences(self.tensors, _argument_tensors(theirs)):
                return [f"the case built other arguments the second time; {line}" for line in unequal]
            got = self.first
            with launches(self.entry.kernels) as launched:
                expected = self.call(self.entry.reference, theirs)
        problems = [f"the reference launched {name}" for name in sorted(launched)]
        if not expected:
            problems.append("there is no tensor to compare")
        sides = {"kernel": "kernel", "library": "first run", "model": "path"}[self.entry.kind]
        return problems + differences(got, expected, (sides, "reference"))
