"""The `megatron-gdp determinism` commands."""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """Compare every kernel with its eager reference, byte for byte.

    Exits with 0 if all are equal on a GPU, 1 if any case fails, 2 for bad usage,
    and 3 if nothing failed but there is no GPU, so that only the interpreter ran.
    """

    only: tuple[str, ...] = ()
    """Run only the cases whose "entry/case" contains one of these."""
    workers: int | None = None
    """Processes that compile and run cases side by side. Default: one for each core, up to 16."""
    timeout: float = 300.0
    """Seconds after which a case is stopped and fails."""

    def run(self) -> int:
        # Imported here so that --help does not wait for PyTorch.
        from .check import check, select
        from .report import Status

        workers = min(len(os.sched_getaffinity(0)), 16) if self.workers is None else self.workers
        try:
            if workers < 1:
                raise ValueError(f"--workers is {workers}; expected at least 1")
            if not 0 < self.timeout <= 1e6:
                raise ValueError(f"--timeout is {self.timeout}; expected more than 0 and at most 1e6 seconds")
            selected = select(self.only)
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            return int(Status.BAD_USAGE)
        return int(check(selected, workers, self.timeout))
