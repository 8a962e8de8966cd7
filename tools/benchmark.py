"""Time this package beside its peers on one GPU.

Needs megatron-core, fla-core and flashinfer-python. tools/performance_page.py turns the result into a page.
"""

import itertools
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from benchmarks.cases import Trial, select
from benchmarks.results import ROOT, compare, environment, ratio
from benchmarks.session import Session
from benchmarks.timing import Measurement
from rich.console import Console
from rich.table import Table

warm_up = Session.warm_up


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
        session = Session(trials, self.candidates)
        header = environment() | {"autotune_candidates": self.candidates}
        results: dict[Trial, Measurement] = {trial: {"error": "not run"} for trial in trials}
        self.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            failed = warm_up(session, trials, self.timeout)
            results |= failed
            for _, size in itertools.groupby(trials, lambda trial: (trial.case, trial.size)):
                if left := [trial for trial in size if trial not in failed]:
                    results |= session.race(left, self.timeout)
                self._write(header | {"cases": compare(results)})
        finally:
            session.stop()
        Console(width=160).print(summary(results))
        return int(any("error" in result for result in results.values()))

    def _write(self, document: dict[str, object]) -> None:
        unfinished = self.out.with_name(f"{self.out.name}.partial")
        unfinished.write_text(json.dumps(document, indent=1) + "\n")
        unfinished.replace(self.out)


if __name__ == "__main__":
    sys.exit(tyro.cli(Benchmark).run())
