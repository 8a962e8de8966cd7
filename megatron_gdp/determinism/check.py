"""Run the manifest's cases in worker processes and report on them."""

import os
from collections.abc import Mapping, Sequence
from unittest.mock import patch

import torch
from rich.console import Console
from rich.progress import track

from . import manifest
from .entry import Case
from .report import Report, Status
from .runner import Outcome, run_case
from .workers import Lost, run_jobs


def select(patterns: Sequence[str]) -> dict[str, list[Case]]:
    """The cases whose "entry/case" contains one of the patterns, or all of them, under their entries' names."""
    labels = {f"{name}/{case.name}": (name, case) for name, entry in manifest.entries().items() for case in entry.cases}
    for pattern in patterns:
        if not any(pattern in label for label in labels):
            raise ValueError(f"--only {pattern!r} matches no case; the entries are {', '.join(manifest.entries())}")
    selected: dict[str, list[Case]] = {}
    for label, (name, case) in labels.items():
        if not patterns or any(pattern in label for pattern in patterns):
            selected.setdefault(name, []).append(case)
    return selected


def _work(job: tuple[str, str]) -> tuple[Outcome, bool]:
    entry = manifest.entries()[job[0]]
    case = next(case for case in entry.cases if case.name == job[1])
    if not torch.cuda.is_available():
        return run_case(entry, case, torch.device("cpu")), True
    outcome = run_case(entry, case, torch.device("cuda", 0))
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the workers share one GPU
    except RuntimeError as error:  # after an illegal access every CUDA call in this process fails
        return Outcome(outcome.problems or [str(error)]), False
    return outcome, True


def check(selected: Mapping[str, Sequence[Case]], workers: int, timeout: float) -> Status:
    """Print each failure as it comes, then a table."""
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
    report, console = Report(manifest.entries(), selected, gpu), Console(markup=False, highlight=False)
    jobs = [(name, case.name) for name, cases in selected.items() for case in cases if gpu or not case.gpu_only]
    # Triton reads its variable on import, so the workers must start with it.
    with patch.dict(os.environ, TRITON_INTERPRET="0" if gpu else "1", OMP_NUM_THREADS="1"):
        results = run_jobs(_work, jobs, workers, timeout)
        for (name, case), result in track(
            results, "Comparing", len(jobs), console=console, transient=True, disable=not console.is_terminal
        ):
            outcome = Outcome([result.reason]) if isinstance(result, Lost) else result
            report.outcomes[name].append(outcome)
            for problem in outcome.problems:
                console.print(f"FAILED {name}/{case}: {problem}", style="red", soft_wrap=True)
    console.print(report.table())
    console.print(report.summary(), soft_wrap=True)
    return report.status
