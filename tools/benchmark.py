"""Time this package beside its peers, or beside another of its commits, on one GPU.

The peers are megatron-core, fla-core, flashinfer-python and transformer-engine.
tools/performance_page.py turns the result into a page.
"""

import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from benchmarks.baseline import against, check_out
from benchmarks.cases import CEILINGS, select
from benchmarks.entry import Trial
from benchmarks.results import ROOT, Record, compare, environment, ratio
from benchmarks.session import Results, Session


def measure_ceilings(session: Session, seconds: float) -> dict[str, float]:
    """From the best round of a copy and of a cuBLAS product. Without both there are no floors."""
    copy, product = (session.race([trial], seconds)[trial].get("rounds_us") for trial in CEILINGS)
    if not (copy and product):
        return {}
    return {
        "bytes_per_us": CEILINGS[0].floor.nbytes / min(copy),
        "flops_per_us": CEILINGS[1].floor.flops / min(product),
    }


def report_failures(results: Results) -> None:
    for trial, result in results.items():
        if "error" in result:
            print(f"FAILED {trial.case}, {trial.size}, {trial.contender}: {result['error']}", flush=True)


def timed_sizes(session: Session, trials: list[Trial], seconds: float) -> Iterator[Results]:
    sizes = [list(size) for _, size in itertools.groupby(trials, lambda trial: (trial.case, trial.size))]
    start = time.monotonic()
    for race in session.races(sizes, seconds):
        first, times = next(iter(race)), (f"{trial.contender} {race[trial].get('us', 0):,.1f}" for trial in race)
        print(f"{time.monotonic() - start:5.1f} s: {first.case}, {first.size}: {', '.join(times)} us", flush=True)
        report_failures(race)
        yield race


@dataclass(frozen=True)
class Benchmark:
    """Time this package beside its peers. Exits with 1 if any contender failed; the other results are kept."""

    cases: tuple[str, ...] = ()
    """Groups (core, stages, wide), cases such as decode-b32, or families such as engine. Default: all."""
    baseline: str | None = None
    """A commit, or the folder of another checkout, to time in place of the peers. Its outputs must equal ours."""
    bits_changed: bool = False
    """Hold the baseline's outputs only to a peer's tolerance."""
    out: Path | None = None
    """The result, rewritten after every size. Default: docs/performance.json, or runs/baseline.json."""
    candidates: int = 4
    """Most launch settings that each autotuned kernel of a peer may try."""
    warm_up_seconds: float = 1800.0
    """For the core cases, and again for the others. What has not been compiled by then is left out."""
    timeout: float = 120.0
    """Seconds after which one contender at one size is stopped, once the warm-up is over."""

    def run(self) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                trials = self._trials(Path(scratch))
            except ValueError as error:
                print(f"error: {error}", file=sys.stderr)
                return 2
            results = self._measure(trials)
        for case in compare(results, {}):
            each = ", ".join(f"{peer} {ratio(value)}" for peer, value in case["speedups"].items())
            print(f"{case['case']:18}{ratio(case['speedup']):>10}   {each}")
        return int(any("error" in result for result in results.values()))

    def _trials(self, scratch: Path) -> list[Trial]:
        trials = select(self.cases)
        for name in ("candidates", "warm_up_seconds", "timeout"):
            if not getattr(self, name) > 0:
                raise ValueError(f"--{name.replace('_', '-')} is {getattr(self, name)}; expected a positive number")
        if self.baseline is not None:
            trials = against(trials, check_out(self.baseline, scratch), not self.bits_changed)
        elif self.bits_changed:
            raise ValueError("--bits-changed is set; expected --baseline with it")
        if not torch.cuda.is_available():
            raise ValueError("there is no CUDA device; the benchmark times GPU kernels")
        return trials

    def _measure(self, trials: list[Trial]) -> Results:
        """The core cases have the machine to themselves, since the training step needs most of its memory."""
        out = self.out or ROOT / ("docs/performance.json" if self.baseline is None else "runs/baseline.json")
        record = Record(out, environment() | {"autotune_candidates": self.candidates, "baseline": self.baseline})
        results: Results = {}
        ceilings: dict[str, float] = {}
        gib = torch.cuda.get_device_properties(0).total_memory / 2**30
        for _, phase in itertools.groupby(trials, lambda trial: trial.group == "core"):
            own = list(phase)
            needed = own if ceilings else [*CEILINGS, *own]
            with contextlib.closing(Session(needed, self.candidates, gib)) as session:
                failed = session.warm_up(needed, self.warm_up_seconds)
                report_failures(failed)
                results |= {trial: failed.get(trial, {"error": "not run"}) for trial in own}
                ceilings = ceilings or measure_ceilings(session, self.timeout)
                for race in timed_sizes(session, [trial for trial in own if trial not in failed], self.timeout):
                    results |= race
                    record.write(results, ceilings)
        return results


if __name__ == "__main__":
    sys.exit(tyro.cli(Benchmark).run())
