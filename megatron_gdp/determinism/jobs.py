"""What a worker process is given to do, and in which order."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from . import compile_once, manifest
from .compiling import compile_case
from .entry import Entry
from .runner import DIGEST, Outcome, run_steps

KEPT_BYTES = 2 << 30  # of free GPU memory, in each worker. They share one GPU, but allocating anew is slow


@dataclass(frozen=True)
class Job:
    manifest: str | None
    entry: str
    case: str
    steps: tuple[str, ...]
    again: bool = False  # in a new process, which has run no reference


def _outcomes(job: Job) -> Iterator[tuple[Outcome, bool]]:
    entry, case = manifest.find(job.manifest, job.entry, job.case)
    if job.steps == ("compile",):
        yield compile_case(entry, case), True
    elif not torch.cuda.is_available():
        yield from ((outcome, True) for outcome in run_steps(entry, case, torch.device("cpu"), job.steps))
    else:
        for outcome, step in zip(run_steps(entry, case, torch.device("cuda", 0), job.steps), job.steps, strict=True):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:  # after an illegal access every CUDA call in this process fails
                yield Outcome(outcome.problems or [str(error)]), False
                return
            yield outcome, not (step == "graph" and outcome.problems)  # a broken capture leaves its stream current
        if torch.cuda.memory_reserved() > KEPT_BYTES:
            torch.cuda.empty_cache()


def work(job: Job) -> Iterator[tuple[Outcome, bool]]:
    """Each step's outcome, and whether the process can go on."""
    compile_once.install()
    start, compiled = time.monotonic(), compile_once.seconds
    for outcome, fit in _outcomes(job):
        yield replace(outcome, seconds=time.monotonic() - start, compiling=compile_once.seconds - compiled), fit
        start, compiled = time.monotonic(), compile_once.seconds


def ordered(jobs: Sequence[Job], entries: Mapping[str, Entry]) -> list[Job]:
    """The long jobs first, so that the short ones fill the gaps at the end.

    The paths through one model share most of their kernels. One goes ahead, and the others follow the kernels' cases,
    since any sooner they would only wait for its compiler.
    """
    ahead = {job.case: job for job in jobs if entries[job.entry].kind == "model"}.values()

    def rank(job: Job) -> tuple[bool, ...]:
        return job in ahead, "settings" in job.steps, len(job.steps) > 1, entries[job.entry].kind != "kernel"

    return sorted(jobs, key=rank, reverse=True)


def repeated(jobs: Sequence[Job], entries: Mapping[str, Entry]) -> list[Job]:
    """For their digests, in another order. Library calls still come early, since their imports are slow."""
    order = sorted(jobs, key=lambda job: entries[job.entry].kind == "library")
    return [replace(job, steps=(DIGEST,), again=True) for job in reversed(order)]
