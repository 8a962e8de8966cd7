"""Decide which checks run here, run them in worker processes, and report on them."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from . import manifest
from .compiling import compile_case
from .entry import FIRST_CHECK, Case, Entry
from .evidence import Evidence, against_record
from .report import Key, Report
from .runner import DIGEST, REPRODUCE, Outcome, run_steps
from .workers import Lost, run_jobs

NEED_A_GPU = ("load", "graph")
FROM_DIGESTS = ("processes", "recorded")
PENDING = Outcome(skipped="the run ended first")


@dataclass(frozen=True)
class Job:
    manifest: str | None
    entry: str
    case: str
    steps: tuple[str, ...]


def select(source: str | None, patterns: Sequence[str]) -> list[tuple[Entry, Case]]:
    """The cases whose "entry/case" contains one of the patterns, or all of them."""
    entries = manifest.entries(source)
    labels = {f"{name}/{case.name}": (entry, case) for name, entry in entries.items() for case in entry.cases}
    for pattern in patterns:
        if not any(pattern in label for label in labels):
            raise ValueError(f"--only {pattern!r} matches no case; the entries are {', '.join(entries)}")
    return [pair for label, pair in labels.items() if not patterns or any(pattern in label for pattern in patterns)]


def _work(job: Job) -> Iterator[tuple[Outcome, bool]]:
    entry = manifest.entries(job.manifest)[job.entry]
    case = next(case for case in entry.cases if case.name == job.case)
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
        torch.cuda.empty_cache()  # the workers share one GPU


class Run:
    """Fills a report. `digests` asks for those of every case, and `evidence` is what "recorded" compares with."""

    def __init__(
        self,
        report: Report,
        selected: Sequence[tuple[Entry, Case]],
        checks: Sequence[str],
        evidence: Evidence,
        digests: bool = False,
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
            self._plan(entry, case, checks, digests)
        if not report.outcomes:
            raise ValueError(f"--checks {' '.join(checks)} applies to none of the selected cases")
        due = [key.check for key, outcome in report.outcomes.items() if outcome is PENDING]
        self._bars = {check: self._progress.add_task(check, total=due.count(check)) for check in dict.fromkeys(due)}
        # The long jobs go first, so that the short ones fill the gaps at the end.
        self._jobs.sort(key=lambda job: ("models" not in job.steps, "settings" not in job.steps, -len(job.steps)))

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
        if self._gpu or check == "compile":
            return None
        return "they need a GPU" if check in NEED_A_GPU else "too large without a GPU" if case.gpu_only else None

    def _plan(self, entry: Entry, case: Case, checks: Sequence[str], digests: bool) -> None:
        applicable = entry.checks(case)
        hashed = "processes" in applicable
        applicable += ["recorded"] * (hashed and (self._gpu or case.portable))
        applicable += ["compile"] * (hashed and entry.kind == "kernel")
        due = []
        for check in filter(checks.__contains__, applicable):
            obstacle = self._obstacle(entry, case, check)
            self.report.outcomes[Key(entry.name, case.name, check)] = Outcome(skipped=obstacle) if obstacle else PENDING
            due += [check] * (not obstacle)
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
            self._settle(job, "processes", Outcome([f"{name}: other bits in another process" for name in changed]))

    def _drain(self, jobs: Sequence[Job], interpret: bool, workers: int, timeout: float) -> Iterator[None]:
        """Yields after each job. Steps that a crash cut off get a new process, unless the plain run itself crashed."""
        while jobs:
            left = []
            # Triton reads its variable on import, so the workers must start with it.
            with patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret)), OMP_NUM_THREADS="1"):
                for job, results in run_jobs(_work, jobs, workers, timeout):
                    for step, result in zip(job.steps, results, strict=False):
                        self._take(job, step, Outcome([result.reason]) if isinstance(result, Lost) else result)
                    rest = job.steps[len(results) :]
                    if rest and job.steps[len(results) - 1] in (*FIRST_CHECK.values(), DIGEST):
                        for step in rest:
                            self._take(job, step, Outcome(skipped="the case's first run crashed or hung"))
                    elif rest:
                        left.append(replace(job, steps=rest))
                    yield
            jobs = left

    def _phases(self) -> Iterator[tuple[Sequence[Job], bool]]:
        yield self._jobs, not self._gpu
        # New processes, which meet the cases in another order and run no reference first.
        again = [job for job in reversed(self._jobs) if DIGEST in job.steps and self._is_due(job, "processes")]
        yield [replace(job, steps=(DIGEST,)) for job in again], not self._gpu
        yield self._compiles, False

    def execute(self, workers: int, timeout: float, after_job: Callable[[], None]) -> None:
        """Print each failure as it comes, then the tables, even if the run is interrupted."""
        try:
            with self._progress:
                for jobs, interpret in self._phases():
                    for _ in self._drain(jobs, interpret, workers, timeout):
                        after_job()
        finally:
            self._console.print(self.report.table("entry"), "", self.report.table("check"), "")
            self._console.print(self.report.summary(), soft_wrap=True)
