"""Run jobs in worker processes, so that one that crashes or hangs fails alone."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


@dataclass(frozen=True)
class Lost:
    """Stands for a result that took its process with it."""

    reason: str


type Work[Job, Result] = Callable[[Job], tuple[Result, bool] | Iterator[tuple[Result, bool]]]
type Listener[Job, Result] = Callable[[Job, list[Result | Lost]], None]  # told a job's results so far, as each comes


def _serve(work: Work[Any, Any], pipe: Connection) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            done = work(pipe.recv())
            for message in [done] if isinstance(done, tuple) else done:
                pipe.send(message)
            pipe.send(None)


class Worker[Job, Result]:
    """Runs `work` in a process of its own. It returns or yields results, each with whether the process can go on."""

    def __init__(self, work: Work[Job, Result], timeout: float) -> None:
        self._work, self._timeout = work, timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork of this process
        pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(self._work, far_end), daemon=True)
        process.start()
        far_end.close()
        return process, pipe

    def run(self, job: Job) -> Result | Lost:
        return self.results(job)[-1]

    def results(self, job: Job, heard: Listener[Job, Result] | None = None) -> list[Result | Lost]:
        """The results that came before the job ended, one way or another. The timeout applies to each."""
        process, pipe = self._running = self._running or self._start()
        results: list[Result | Lost] = []
        late, fit = Lost(f"it was stopped after {self._timeout:g} s"), True
        try:
            pipe.send(job)
            while fit and (message := pipe.recv() if pipe.poll(self._timeout) else (late, False)):
                result, fit = message
                results.append(result)
                if heard:
                    heard(job, results)
        except (EOFError, ConnectionError):
            process.join()
            results.append(Lost(f"its process ended with status {process.exitcode}"))
            fit = False
        if not fit:
            self.stop()
        return results

    def stop(self) -> None:
        """End the process. The next job starts another."""
        running, self._running = self._running, None
        if running:
            running[0].kill()


def run_jobs[Job, Result](
    work: Work[Job, Result],
    jobs: Iterable[Job],
    processes: int,
    timeout: float,
    group: Callable[[Job], object] = lambda job: None,
    heard: Listener[Job, Result] | None = None,
) -> Iterator[tuple[Job, list[Result | Lost]]]:
    """Spread the jobs over workers and yield the results as they come. Jobs of two groups never share a process."""
    workers: dict[int, Worker[Job, Result]] = {}
    latest = threading.local()

    def run(job: Job) -> tuple[Job, list[Result | Lost]]:
        worker = workers.setdefault(threading.get_ident(), Worker(work, timeout))
        if getattr(latest, "group", None) != group(job):
            worker.stop()
        latest.group = group(job)
        return job, worker.results(job, heard)

    threads = ThreadPoolExecutor(processes)
    try:
        yield from (future.result() for future in as_completed([threads.submit(run, job) for job in jobs]))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers.values()):
            worker.stop()
