"""Drive the worker processes: warm every trial up, then time the contenders of one size in alternation."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from megatron_gdp.determinism.workers import Lost, Worker

from .agreement import agreement
from .cases import Trial
from .timing import Measurement, summarize
from .trial import Order, obey

PATIENCE = 24 * 3600  # of a worker itself: each order has a limit of its own


class Session:
    def __init__(self, trials: Iterable[Trial], candidates: int) -> None:
        work = partial(obey, candidates=candidates)
        self._workers = {trial.process: Worker(work, PATIENCE) for trial in trials}
        self.cold: set[str] = set()  # processes that ended, and would have to start again

    def ask(self, order: Order, seconds: float) -> Measurement:
        worker, start = self._workers[order.trial.process], time.monotonic()
        alarm = threading.Timer(seconds, worker.stop)
        alarm.start()
        try:
            result = worker.run(order)
        finally:
            alarm.cancel()
        if not isinstance(result, Lost):
            return result
        self.cold.add(order.trial.process)
        return {"error": f"stopped after {seconds:.0f} s" if time.monotonic() - start >= seconds else result.reason}

    def warm_up(self, trials: list[Trial], seconds: float) -> dict[Trial, Measurement]:
        """Run everything once, all processes at a time, to compile it. Returns the trials that failed or were late."""
        start, failed = time.monotonic(), {}

        def warm(process: str) -> None:
            for trial in (trial for trial in trials if trial.process == process):
                left = seconds - (time.monotonic() - start)
                result = self.ask(Order(trial, "warm"), left) if left > 0 else {"error": "not warmed in time"}
                # All processes at once can run out of the memory that one has to itself later.
                if "error" in result and "out of memory" not in result["error"]:
                    failed[trial] = result
            print(f"{time.monotonic() - start:4.0f} s: warmed {process}", flush=True)

        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(warm, self._workers))
        return failed

    def race(self, trials: list[Trial], seconds: float) -> dict[Trial, Measurement]:
        """The contenders at one size, ours first. One whose output is not ours is not timed."""
        results = {trial: self.ask(Order(trial, "prepare"), seconds) for trial in trials}
        prepared = [trial for trial in trials if "error" not in results[trial]]
        for trial in prepared[1:]:
            results[trial] |= agreement(results[prepared[0]], results[trial], trial.tolerance)
        rounds: dict[Trial, list[float]] = {trial: [] for trial in prepared}
        for index in range(trials[0].rounds):
            for trial in prepared[:: -1 if index % 2 else 1]:
                if "error" not in results[trial]:
                    results[trial] |= self.ask(Order(trial, index), seconds)
                    rounds[trial].append(results[trial].pop("us", 0.0))
        for trial in reversed(prepared):
            if "error" not in results[trial]:
                results[trial] |= summarize(rounds[trial], results[trial]["graph"])
            results[trial] = self.ask(Order(trial, "finish"), seconds) | results[trial]
        return results

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()
