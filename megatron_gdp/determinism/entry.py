"""What the manifest records about a kernel."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from triton.experimental.gluon._runtime import GluonJITFunction

# The check that compares `run` with `reference`, for each kind of entry.
FIRST_CHECK = {"kernel": "reference", "library": "repeat", "model": "models"}


@dataclass(frozen=True)
class Batching:
    """Which tensors follow the batch, by the names that a failure prints: "arguments[0]", "result[1]".

    A name also stands for every tensor inside it. Without `segments`, every row is a sequence of its own.
    """

    rows: Sequence[str]  # one row, or equally many, for each token
    segments: str | None = None  # the segment table that groups the rows
    sequences: Sequence[str] = ()  # one row for each segment, whose slot is its place in the table
    state: Sequence[str] = ()  # found by slot, so that the order of the batch leaves it as it is
    axes: Mapping[str, int] = field(default_factory=dict)  # where the rows are not the first axis
    rebuild: Callable[..., tuple[Any, ...]] | None = None  # renews arguments that were derived from the others


ROW_BY_ROW = Batching(["arguments", "result"])  # every tensor has a row for each independent item


@dataclass(frozen=True)
class Setting:
    """Inside `force()`, the launcher uses this launch setting whatever the shape. `cases` names those to try it on."""

    name: str
    force: Callable[[], AbstractContextManager[Any]]
    cases: Sequence[str] | None = None


@dataclass(frozen=True)
class Case:
    """`arguments(device)` builds the same positional arguments each time that torch's generators are seeded alike."""

    name: str
    arguments: Callable[[torch.device], tuple[Any, ...]]
    gpu_only: bool = False  # too large for Triton's interpreter
    sweep: bool = False  # one of many that differ only in their values, and so is only compared with the reference
    portable: bool = False  # a CPU builds the same arguments, and its reference gives the GPU's bits
    batch: Batching | None = None  # in place of the entry's
    sanitize: bool = False  # small enough for compute-sanitizer, although it is gpu_only

    @property
    def small(self) -> bool:
        return self.sanitize or not self.gpu_only


def cases_for(shapes: Mapping[str, Any], arguments: Callable[[Any, torch.device], tuple[Any, ...]]) -> list[Case]:
    """A case for each named shape, which has a `gpu_only`."""
    return [Case(name, partial(arguments, shape), shape.gpu_only) for name, shape in shapes.items()]


@dataclass(frozen=True)
class Entry:
    """`run` launches `kernels`. Its results, and every tensor among its arguments afterwards, equal `reference`'s.

    A "library" entry runs a call into another library, and is its own reference. A "model" entry compares two paths
    through a whole model.
    """

    name: str
    kernels: Sequence[Any]
    run: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Sequence[Case]
    settings: Sequence[Setting] = ()
    batch: Batching | None = None
    capturable: bool = True  # `run` never waits for the GPU, so a CUDA graph can hold it
    kind: Literal["kernel", "library", "model"] = "kernel"
    covers: Sequence[str] = ()  # "module.function" of the library calls that it stands for, as the scan names them

    def settings_for(self, case: Case) -> list[Setting]:
        return [setting for setting in self.settings if setting.cases is None or case.name in setting.cases]

    def checks(self, case: Case) -> list[str]:
        """What the entry guarantees for a case, in the order in which it is checked."""
        if self.kind == "model" or case.sweep:
            return [FIRST_CHECK[self.kind]]
        applies = {
            FIRST_CHECK[self.kind]: True,
            "batch": bool(case.batch or self.batch),
            "poison": self.kind == "kernel",
            "load": True,
            "settings": bool(self.settings_for(case)),
            "graph": self.capturable,
            "processes": True,
        }
        return [check for check, applied in applies.items() if applied]

    @property
    def guarantees(self) -> list[str]:
        return list(dict.fromkeys(check for case in self.cases for check in self.checks(case)))


def kernel_function(kernel: Any) -> Any:
    """The Triton function inside any autotuners and heuristics."""
    while hasattr(kernel.fn, "fn"):
        kernel = kernel.fn
    return kernel


def is_gluon(kernel: Any) -> bool:
    """Such a kernel is written for one kind of chip, and the interpreter cannot run it."""
    return isinstance(kernel_function(kernel), GluonJITFunction)


def kernel_name(kernel: Any) -> str:
    function = kernel_function(kernel).fn
    return f"{function.__module__}.{function.__name__}"
