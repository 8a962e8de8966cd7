"""Run one case's checks in this process."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime import Autotuner

from ..ops.arithmetic import backend
from ..ops.arithmetic.interpreter import interpreting
from . import invariance
from .compare import digests, short_hash
from .entry import FIRST_CHECK, Case, Entry
from .trial import Trial

# Steps that only take digests: of the kernel's run, and of the reference's under the tensor-core model.
DIGEST, REPRODUCE = "digest", "reproduce"


@dataclass(frozen=True)
class Digests:
    """Of all arguments before a run, and of each tensor after it."""

    inputs: str
    tensors: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.inputs} {short_hash(str(dict(self.tensors)))}"


@dataclass(frozen=True)
class Outcome:
    """A check passed if it has no `problems` and was not `skipped`. `launched` names the entry's kernels that ran."""

    problems: Sequence[str] = ()
    launched: frozenset[str] = frozenset()
    skipped: str | None = None  # why
    digests: Digests | None = None
    seconds: float = 0.0
    compiling: float = 0.0  # of those seconds


def failure() -> Outcome:
    """For the exception that is being handled."""
    return Outcome([traceback.format_exc(limit=-4).rstrip()])


def untimed_autotuning() -> AbstractContextManager[object]:
    """Without a GPU there is nothing to time, so an autotuner takes its first configuration."""
    return patch.object(Autotuner, "_bench", return_value=[0.0])


@contextmanager
def _on_cpu() -> Iterator[None]:
    with interpreting(), untimed_autotuning():
        yield


def _digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return dict(zip(tensors, digests(tensors.values()), strict=True))


def _step(trial: Trial, step: str, inputs: str) -> Outcome:
    if step == REPRODUCE:
        with patch.object(backend, "interpreted", True), trial.poisoned():
            return Outcome(digests=Digests(inputs, _digests(trial.call(trial.entry.reference, trial.arguments))))
    if step == DIGEST:
        return Outcome(digests=Digests(inputs, _digests(trial.first)))
    problems = invariance.CHECKS.get(step, Trial.against_reference)(trial)
    return Outcome(problems, frozenset(trial.launched))


def run_steps(entry: Entry, case: Case, device: torch.device, steps: Sequence[str]) -> Iterator[Outcome]:
    """An outcome for each step, all from one build of the arguments. On a CPU the kernels are interpreted."""
    trial, inputs = None, ""
    for step in steps:
        interpreted = device.type != "cuda" and entry.kind == "kernel" and step != REPRODUCE
        try:
            with _on_cpu() if interpreted else nullcontext():
                if trial is None:
                    trial = Trial(entry, case, device, repeats=any(step in invariance.CHECKS for step in steps))
                    if DIGEST in steps or REPRODUCE in steps:
                        inputs = short_hash(str(_digests(trial.tensors)))
                outcome = _step(trial, step, inputs)
        except Exception:
            outcome, trial = failure(), None
        yield outcome


def run_case(entry: Entry, case: Case, device: torch.device, check: str | None = None) -> Outcome:
    """One check, by default the comparison with the reference."""
    if check not in (None, *FIRST_CHECK.values(), *invariance.CHECKS):
        raise ValueError(f"check is {check!r}; expected None or one of {', '.join(invariance.CHECKS)}")
    return next(run_steps(entry, case, device, [check or FIRST_CHECK[entry.kind]]))
