"""Time this package beside its peers on one GPU.

Needs megatron-core, fla-core and flashinfer-python. tools/performance_page.py turns the result into a page.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import tyro
from benchmarks.cases import Trial, select
from benchmarks.results import ROOT, compare, environment, ratio
from benchmarks.timing import Measurement
from benchmarks.trial import run_trial
from rich.console import Console
from rich.table import Table

from megatron_gdp.determinism.workers import Lost, Worker

type Workers = dict[str, Worker[Trial, Measurement]]


def warm_up(trials: list[Trial], workers: Workers) -> dict[Trial, Measurement]:
    """Run everything once, all processes at a time, to compile it. Returns the trials that crashed or hung."""
    start, lost = time.monotonic(), {}

    def warm(process: str) -> None:
        for trial in trials:
            if trial.process == process and isinstance(result := workers[process].run(trial), Lost):
                lost[trial] = {"error": result.reason}
        print(f"{time.monotonic() - start:4.0f} s: warmed {process}", flush=True)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(warm, workers))
    return lost


def summary(results: dict[Trial, Measurement]) -> Table:
    table = Table("case", "speed-up", "outputs differ by", "against each peer", box=None)
    for case in compare(results):
        each = ", ".join(f"{peer} {ratio(value)}" for peer, value in case["speedups"].items())
        measured = [result for size in case["sizes"] for result in size["results"].values()]
        differences = [result["relative_difference"] for result in measured if "relative_difference" in result]
        table.add_row(case["case"], ratio(case["speedup"]), f"{max(differences):.0e}" if differences else "", each)
    return table


@dataclass(frozen=True)
class Benchmark:
    """Time this package beside its peers. Exits with 1 if any contender failed; the other results are kept."""

    cases: tuple[str, ...] = ()
    """Cases such as decode-b32, or families: decode, verify, prefill, train, gemm, attention, engine. Default: all."""
    out: Path = ROOT / "docs/performance.json"
    """The result, rewritten after every measurement."""
    candidates: int = 12
    """Most launch settings that each autotuned kernel of a peer may try."""
    timeout: float = 240.0
    """Seconds after which one contender at one size is stopped."""

    def run(self) -> int:
        try:
            trials = select(self.cases)
            if self.candidates < 1 or self.timeout <= 0:
                raise ValueError(
                    f"--candidates is {self.candidates} and --timeout {self.timeout}; both must be positive"
                )
            if not torch.cuda.is_available():
                raise ValueError("there is no CUDA device; the benchmark times GPU kernels")
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", TQDM_DISABLE="1")
        work = partial(run_trial, candidates=self.candidates)
        workers = {trial.process: Worker(work, self.timeout) for trial in trials}
        header = environment() | {"autotune_candidates": self.candidates}
        results: dict[Trial, Measurement] = {trial: {"error": "not run"} for trial in trials}
        self.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            lost = warm_up(trials, workers)
            for trial in trials:
                result = lost.get(trial) or workers[trial.process].run(trial)
                results[trial] = result = {"error": result.reason} if isinstance(result, Lost) else result
                self._write(header | {"cases": compare(results)})
                if "error" in result:
                    print(f"FAILED {trial.case} {trial.size} {trial.contender}: {result['error']}", flush=True)
        finally:
            for worker in workers.values():
                worker.stop()
        Console(width=160).print(summary(results))
        return int(any("error" in result for result in results.values()))

    def _write(self, document: dict[str, object]) -> None:
        unfinished = self.out.with_name(f"{self.out.name}.partial")
        unfinished.write_text(json.dumps(document, indent=1) + "\n")
        unfinished.replace(self.out)


if __name__ == "__main__":
    sys.exit(tyro.cli(Benchmark).run())
