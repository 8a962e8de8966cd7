"""The options and the plumbing that the determinism commands share."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .check import Run

BAD_USAGE = 2
SECONDS_BETWEEN_SAVES = 2.0


def _terminate(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice, and the second would cut the last save short
    raise SystemExit(128 + number)


def check_writable(option: str, path: Path | None) -> None:
    if path is not None and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ValueError(f"{option} is {path}; expected a file in a folder that exists and can be written")


def saying(text: str, status: int) -> Callable[[], int]:
    def work() -> int:
        print(text)
        return status

    return work


class Command:
    def _prepare(self) -> Callable[[], int]:
        """Check the options and return the work."""
        raise NotImplementedError

    def run(self) -> int:
        try:
            work = self._prepare()
        except (OSError, ValueError) as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_USAGE
        return int(work())


@dataclass(frozen=True)
class ManifestCommand(Command):
    manifest: str | None = None
    """Your own ENTRIES in place of the package's: a Python file or a module's name."""
    evidence: Path | None = None
    """The evidence file. Default: the package's, or NAME.evidence.json beside your manifest."""

    def _evidence_path(self) -> Path:
        from .manifest import evidence_path

        return self.evidence or evidence_path(self.manifest)


@dataclass(frozen=True)
class RunningCommand(ManifestCommand):
    only: tuple[str, ...] = ()
    """Run only the cases whose "entry/case" contains one of these."""
    workers: int | None = None
    """Processes that compile and run cases side by side. Default: one for each core, up to 16."""
    timeout: float = 300.0
    """Seconds after which one check of one case is stopped and fails."""
    json: Path | None = None
    """Also write every result to this file."""
    junit: Path | None = None
    """Likewise, as JUnit XML."""

    def _check_options(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise ValueError(f"--workers is {self.workers}; expected at least 1")
        if not 0 < self.timeout <= 1e6:
            raise ValueError(f"--timeout is {self.timeout}; expected more than 0 and at most 1e6 seconds")
        check_writable("--json", self.json)
        check_writable("--junit", self.junit)

    def _execute(self, run: "Run", also_save: Callable[[], None] = lambda: None) -> int:
        """The files are written as the run goes, so that one that is killed leaves what it found."""
        saved = time.monotonic()

        def save(interval: float = SECONDS_BETWEEN_SAVES) -> None:
            nonlocal saved
            if time.monotonic() - saved < interval:
                return
            also_save()
            if self.json:
                self.json.write_text(json.dumps(run.report.as_json(), indent=1) + "\n")
            if self.junit:
                run.report.as_junit().write(self.junit, encoding="utf-8", xml_declaration=True)
            saved = time.monotonic()

        handler = signal.signal(signal.SIGTERM, _terminate)
        try:
            run.execute(self.workers or min(len(os.sched_getaffinity(0)), 16), self.timeout, save)
        finally:
            save(0)
            signal.signal(signal.SIGTERM, handler)
        return run.report.status
