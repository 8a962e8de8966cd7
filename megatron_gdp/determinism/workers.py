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
    """Stands for the result of a job that took its process with it."""

    reason: str


def _serve(work: Callable[[Any], tuple[Any, bool]], pipe: Connection) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(work(pipe.recv()))


class Worker[Job, Result]:
    """Runs `work` in a process of its own. `work` returns a result, and whether the process is fit for another job."""

    def __init__(self, work: Callable[[Job], tuple[Result, bool]], timeout: float) -> None:
        self._work, self._timeout = work, timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(self._work, far_end), daemon=True)
        process.start()
        far_end.close()
        return process, pipe

    def run(self, job: Job) -> Result | Lost:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send(job)
            late = Lost(f"it was stopped after {self._timeout:g} s")
            result, fit = pipe.recv() if pipe.poll(self._timeout) else (late, False)
        except (EOFError, ConnectionError):
            process.join()
            result, fit = Lost(f"its process ended with status {process.exitcode}"), False
        if not fit:
            self.stop()
        return result

    def stop(self) -> None:
        """End the process. The next job starts another."""
        running, self._running = self._running, None
        if running:
            running[0].kill()


def run_jobs[Job, Result](
    work: Callable[[Job], tuple[Result, bool]], jobs: Iterable[Job], processes: int, timeout: float
) -> Iterator[tuple[Job, Result | Lost]]:
    """Spread the jobs over workers and yield the results as they come."""
    workers: dict[int, Worker[Job, Result]] = {}

    def run(job: Job) -> tuple[Job, Result | Lost]:
        return job, workers.setdefault(threading.get_ident(), Worker(work, timeout)).run(job)

    threads = ThreadPoolExecutor(processes)
    try:
        yield from (future.result() for future in as_completed([threads.submit(run, job) for job in jobs]))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers.values()):
            worker.stop()
