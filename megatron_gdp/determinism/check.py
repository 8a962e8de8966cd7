"""Decide which checks run here, run them in worker processes, and report on them."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, repeat
from unittest.mock import patch

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from . import manifest, sanitizer
from .entry import FIRST_CHECK, Case, Entry
from .evidence import Evidence, against_record
from .jobs import Job, ordered, repeated, work
from .report import Key, Report
from .runner import DIGEST, REPRODUCE, Outcome
from .workers import Lost, run_jobs

NEED_A_GPU = ("load", "graph", *sanitizer.TOOLS)
FROM_DIGESTS = ("processes", "recorded")
PENDING = Outcome(skipped="the run ended first")


def select(source: str | None, patterns: Sequence[str]) -> list[tuple[Entry, Case]]:
    """The cases whose "entry/case" contains one of the patterns, or all of them."""
    entries = manifest.entries(source)
    labels = {f"{name}/{case.name}": (entry, case) for name, entry in entries.items() for case in entry.cases}
    for pattern in patterns:
        if not any(pattern in label for label in labels):
            raise ValueError(f"--only {pattern!r} matches no case; the entries are {', '.join(entries)}")
    return [pair for label, pair in labels.items() if not patterns or any(pattern in label for pattern in patterns)]


def _for_workers(interpret: bool) -> AbstractContextManager[object]:
    """Triton reads its variable on import, so the workers must start with it."""
    return patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret)), OMP_NUM_THREADS="1")


def _as_outcome(result: Outcome | Lost) -> Outcome:
    return Outcome([result.reason]) if isinstance(result, Lost) else result


class Run:
    """Fills a report. `digests` asks for those of every case, and `evidence` is what "recorded" compares with.

    The pairs of an entry and a check that are `done` are left out.
    """

    def __init__(
        self,
        report: Report,
        selected: Sequence[tuple[Entry, Case]],
        checks: Sequence[str],
        evidence: Evidence,
        digests: bool = False,
        done: Container[tuple[str, str]] = (),
    ) -> None:
        self.report, self._evidence, self._gpu = report, evidence, report.machine is not None
        self._console = Console(markup=False, highlight=False)
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        self._progress = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._outdated: dict[str, str | None] = {}
        self._jobs: list[Job] = []
        self._compiles: list[Job] = []
        for entry, case in selected:
            self._plan(entry, case, [check for check in checks if (entry.name, check) not in done], digests)
        if not report.outcomes and not done:
            raise ValueError(f"--checks {' '.join(checks)} applies to none of the selected cases")
        due = [key.check for key, outcome in report.outcomes.items() if outcome is PENDING]
        self._bars = {check: self._progress.add_task(check, total=due.count(check)) for check in dict.fromkeys(due)}
        self._jobs = ordered(self._jobs, report.entries)
        twice = [job for job in self._jobs if DIGEST in job.steps and self._is_due(job, "processes")]
        self._jobs += repeated(twice, report.entries)

    def _obstacle(self, entry: Entry, case: Case, check: str) -> str | None:
        """Why a check cannot run here."""
        if check == "recorded":
            if (record := self._evidence.get(entry.name)) is None or case.name not in record.results:
                return "there is no evidence to compare with"
            if entry.name not in self._outdated:
                self._outdated[entry.name] = record.outdated(entry)
            if self._outdated[entry.name]:
                return "the evidence is stale"
            return "the CPU has no model of Ampere" if not self._gpu and "sm_8" in record.machine else None
        if self._gpu and check in sanitizer.TOOLS and not sanitizer.executable():
            return "compute-sanitizer is neither on PATH nor in CUDA_HOME"
        if self._gpu or check == "compile":
            return None
        return "they need a GPU" if check in NEED_A_GPU else "too large without a GPU" if case.gpu_only else None

    def _plan(self, entry: Entry, case: Case, checks: Sequence[str], digests: bool) -> None:
        applicable = entry.checks(case)
        hashed = "processes" in applicable
        applicable += ["recorded"] * (hashed and (self._gpu or case.portable))
        applicable += ["compile"] * (hashed and entry.kind == "kernel")
        applicable += [*sanitizer.TOOLS] * (hashed and entry.kind == "kernel" and case.small)
        due = []
        for check in filter(checks.__contains__, applicable):
            obstacle = self._obstacle(entry, case, check)
            self.report.outcomes[Key(entry.name, case.name, check)] = Outcome(skipped=obstacle) if obstacle else PENDING
            due += [check] * (not obstacle and check not in sanitizer.TOOLS)
        job = Job(self.report.manifest, entry.name, case.name, ())
        if "compile" in due:
            due.remove("compile")
            self._compiles.append(replace(job, steps=("compile",)))
        if "recorded" in due and not self._gpu:
            due.remove("recorded")
            self._jobs.append(replace(job, steps=(REPRODUCE,)))
        steps = [check for check in due if check not in FROM_DIGESTS]
        if steps != due or (digests and hashed and due):
            steps.insert(any(step in FIRST_CHECK.values() for step in steps), DIGEST)
        if steps:
            self._jobs.append(replace(job, steps=tuple(steps)))

    def _is_due(self, job: Job, check: str) -> bool:
        return self.report.outcomes.get(Key(job.entry, job.case, check)) is PENDING

    def _settle(self, job: Job, check: str, outcome: Outcome) -> None:
        if not self._is_due(job, check):
            return
        key = Key(job.entry, job.case, check)
        self._progress.advance(self._bars[check])
        if problems := self.report.add(key, outcome).problems:
            lines = [f"FAILED {job.entry}/{job.case} ({check}): {problem}" for problem in problems]
            self._console.print("\n".join(lines), style="red", soft_wrap=True)
            self._console.print(f"  repeat with: {self.report.command(key)}", soft_wrap=True)

    def _take(self, job: Job, step: str, outcome: Outcome) -> None:
        if step not in (DIGEST, REPRODUCE):
            return self._settle(job, step, outcome)
        if (digests := outcome.digests) is None:
            for check in FROM_DIGESTS if step == DIGEST else ["recorded"]:
                self._settle(job, check, outcome)
            return
        if self._is_due(job, "recorded") and (self._gpu or step == REPRODUCE):
            self._settle(job, "recorded", against_record(self._evidence[job.entry], job.case, digests))
        if step == DIGEST and (first := self.report.digests.setdefault((job.entry, job.case), digests)) is not digests:
            changed = [name for name, each in first.tensors.items() if digests.tensors.get(name) != each]
            changed = ["the arguments as built"] if first.inputs != digests.inputs else changed
            problems = [f"{name}: other bits in another process" for name in changed]
            self._settle(job, "processes", replace(outcome, problems=problems, digests=None))

    def _drain(self, jobs: Sequence[Job], interpret: bool, workers: int, timeout: float) -> Iterator[None]:
        """Yields after each job. Steps that a crash cut off get a new process, unless the plain run itself crashed."""
        while jobs:
            left = []
            with _for_workers(interpret):
                for job, results in run_jobs(work, jobs, workers, timeout, lambda job: job.again):
                    for step, outcome in zip(job.steps, map(_as_outcome, results), strict=False):
                        self._take(job, step, outcome)
                    rest = job.steps[len(results) :]
                    if rest and job.steps[len(results) - 1] in (*FIRST_CHECK.values(), DIGEST):
                        for step in rest:
                            self._take(job, step, Outcome(skipped="the case's first run crashed or hung"))
                    elif rest:
                        left.append(replace(job, steps=rest))
                    yield
            jobs = left

    def _sanitize(self, workers: int, timeout: float) -> Iterator[None]:
        """The tool is slow to start, so each process takes many cases. Yields after each process."""
        shares = []
        for tool in sanitizer.TOOLS:
            due = [key[:2] for key, outcome in self.report.outcomes.items() if key.check == tool and outcome is PENDING]
            count = min(len(due), -(-workers // len(sanitizer.TOOLS)))
            shares += [sanitizer.Share(self.report.manifest, tool, due[first::count]) for first in range(count)]

        def settle(share: sanitizer.Share, results: Iterable[Outcome | Lost]) -> None:
            for (entry, case), result in zip(share.cases, results, strict=False):
                self._settle(Job(share.manifest, entry, case, ()), share.tool, _as_outcome(result))

        with _for_workers(interpret=False):
            for share, results in run_jobs(sanitizer.sanitize, shares, workers, timeout, heard=settle):
                rest = Outcome(skipped=_as_outcome(results[-1]).skipped or "an earlier case took its process down")
                settle(share, chain(results, repeat(rest)))
                yield

    def execute(self, workers: int, timeout: float, after_job: Callable[[], None]) -> None:
        """Print each failure as it comes, then the tables, even if the run is interrupted."""
        try:
            with self._progress:
                for _ in chain(
                    self._drain(self._jobs, not self._gpu, workers, timeout),
                    self._drain(self._compiles, False, workers, timeout),
                    self._sanitize(workers, timeout),
                ):
                    after_job()
        finally:
            self._console.print(self.report.table("entry"), "", self.report.table("check"), "")
            self._console.print(self.report.summary(), soft_wrap=True)
