"""Drive the worker processes: warm every trial up, then time the contenders of one size in alternation."""

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from megatron_gdp.determinism.workers import Lost, Worker

from .agreement import agreement
from .entry import OURS, Trial
from .timing import Measurement, summarize
from .trial import Order, Stage, obey

type Results = dict[Trial, Measurement]

WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "TQDM_DISABLE": "1"}
NO_LIMIT = 1e6  # for a worker itself: each order has a limit of its own
OUT_OF_MEMORY, MEMORY_WAIT = re.compile("out of memory|ALLOC_FAILED"), 3.0


class Session:
    def __init__(self, trials: Sequence[Trial], candidates: int, gib: float = math.inf) -> None:
        """`gib` is the GPU's memory."""
        os.environ.update(WORKER_ENVIRONMENT)
        self._gib = gib
        work = partial(obey, candidates=candidates)
        self._workers = {trial.process: Worker(work, NO_LIMIT) for trial in trials}
        self._ended: set[str] = set()  # processes that would have to start again

    def ask(self, trial: Trial, stage: Stage, seconds: float) -> Measurement:
        worker, start = self._workers[trial.process], time.monotonic()
        alarm = threading.Timer(seconds, worker.stop)
        alarm.start()
        try:
            result = worker.run(Order(trial, stage))
        finally:
            alarm.cancel()
        if not isinstance(result, Lost):
            self._ended.discard(trial.process)
            return result
        self._ended.add(trial.process)
        return {"error": f"stopped after {seconds:.0f} s" if time.monotonic() - start >= seconds else result.reason}

    def warm_up(self, trials: Sequence[Trial], seconds: float) -> Results:
        """Run everything once to compile it, a process on each core. Returns the trials that failed or were late."""
        start, failed = time.monotonic(), {}

        def warm(process: str) -> None:
            for trial in (trial for trial in trials if trial.process == process):
                result = {"error": "not warmed up in time"}
                while (left := start + seconds - time.monotonic()) > 1:
                    result = self.ask(trial, "warm", left)
                    if not OUT_OF_MEMORY.search(result.get("error", "")) or len(self._workers) == 1:
                        break
                    time.sleep(MEMORY_WAIT)  # for the others to finish
                if "error" in result:
                    failed[trial] = result
            print(f"{time.monotonic() - start:4.0f} s: warmed {process}", flush=True)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(warm, self._workers))
        return failed

    def race(self, trials: Sequence[Trial], seconds: float) -> Results:
        """The contenders at one size, ours first. One whose output is not ours is not timed."""
        self._ended -= {trial.process for trial in trials}

        def ask(trial: Trial, stage: Stage) -> Measurement:
            return {"error": "its process ended"} if trial.process in self._ended else self.ask(trial, stage, seconds)

        results = {trial: ask(trial, "prepare") for trial in trials}
        prepared = [trial for trial in trials if "error" not in results[trial]]
        if prepared and prepared[0].contender == OURS:
            for trial in prepared[1:]:
                results[trial] |= agreement(results[prepared[0]], results[trial], trial.tolerance)
        rounds: dict[Trial, list[float]] = {trial: [] for trial in prepared}
        for index in range(trials[0].rounds):
            for trial in prepared[:: -1 if index % 2 else 1]:
                if "error" not in results[trial]:
                    results[trial] |= ask(trial, index)
                    rounds[trial].append(results[trial].pop("us", 0.0))
        for trial in reversed(prepared):
            if "error" not in results[trial]:
                results[trial] |= summarize(rounds[trial], results[trial]["graph"])
            results[trial] |= {key: value for key, value in ask(trial, "finish").items() if key != "error"}
        return results

    def race_apart(self, trials: Sequence[Trial], seconds: float) -> Results:
        """One contender after the other, where the GPU cannot hold both."""
        results: Results = {}
        for trial in trials:
            result, ours = self.race([trial], seconds)[trial], results.get(trials[0], {"error": "it comes first"})
            self._workers[trial.process].stop()
            if trials[0].contender == OURS and "error" not in ours | result:
                result |= agreement(ours, result, trial.tolerance)
            results[trial] = {"error": result["error"]} if "error" in result else result | {"alternated": False}
        return results

    def races(self, sizes: Sequence[Sequence[Trial]], seconds: float) -> Iterator[Results]:
        """In order, except that a size waits for all others if it must start a process again."""
        left = deque(sizes)
        while left:
            needed = {trial.process for size in left for trial in size}
            for process in self._workers.keys() - needed:  # to free its memory
                self._workers[process].stop()
            size = next((size for size in left if self._ended.isdisjoint(trial.process for trial in size)), left[0])
            left.remove(size)
            yield (self.race if size[0].gib <= self._gib else self.race_apart)(size, seconds)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()
