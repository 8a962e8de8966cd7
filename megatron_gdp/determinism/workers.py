"""Run jobs in worker processes, so that one that crashes or hangs fails alone."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a job that took its worker with it."""

    reason: str


def _serve(work: Callable[[Any], tuple[Any, bool]], pipe: Connection) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(work(pipe.recv()))


class _Worker:
    def __init__(self, work: Callable[[Any], tuple[Any, bool]]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def receive(self) -> tuple[Any, bool]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Lost(f"its process ended with status {self.process.exitcode}"), False

    def stop(self) -> None:
        self.process.kill()
        self.pipe.close()


def run_jobs[Job, Result](
    work: Callable[[Job], tuple[Result, bool]], jobs: Iterable[Job], workers: int, timeout: float
) -> Iterator[tuple[Job, Result | Lost]]:
    """Yield results as they come. `work` returns a job's result, and whether its process is fit for another job."""
    waiting = deque(jobs)
    idle: list[_Worker] = []
    busy: dict[_Worker, tuple[Job, float]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                worker, job = idle.pop() if idle else _Worker(work), waiting.popleft()
                busy[worker] = job, time.monotonic() + timeout
                worker.pipe.send(job)
            while idle:  # nothing is left for them, and they hold memory
                idle.pop().stop()
            soonest = min(deadline for _, deadline in busy.values())
            ready = wait([worker.pipe for worker in busy], soonest - time.monotonic())
            now = time.monotonic()
            for worker, (job, deadline) in list(busy.items()):
                if worker.pipe in ready:
                    result, fit = worker.receive()
                elif now >= deadline:
                    result, fit = Lost(f"it was stopped after {timeout:g} s"), False
                else:
                    continue
                del busy[worker]
                if fit:
                    idle.append(worker)
                else:
                    worker.stop()
                yield job, result
    finally:
        for worker in (*idle, *busy):
            worker.stop()
