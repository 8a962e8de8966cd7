"""The `megatron-gdp determinism` commands. They import late, so that --help does not wait for PyTorch."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import tyro

if TYPE_CHECKING:
    from .check import Run
    from .diff import Comparison

BAD_USAGE = 2
SECONDS_BETWEEN_SAVES = 2.0

Guarantee = Literal["reference", "settings", "batch", "graph", "load", "poison", "processes", "repeat", "models"]
GUARANTEES = get_args(Guarantee)
ModelPath = Literal["training", "batched", "prefill", "chunked", "verify", "decode"]


def _check_writable(option: str, path: Path | None) -> None:
    if path is not None and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ValueError(f"{option} is {path}; expected a file in a folder that exists and can be written")


def _saying(text: str, status: int) -> Callable[[], int]:
    def work() -> int:
        print(text)
        return status

    return work


class _Command:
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
class _OfManifest(_Command):
    manifest: str | None = None
    """Your own ENTRIES in place of the package's: a Python file or a module's name."""
    evidence: Path | None = None
    """The evidence file. Default: the package's, or NAME.evidence.json beside your manifest."""

    def _evidence_path(self) -> Path:
        from .manifest import evidence_path

        return self.evidence or evidence_path(self.manifest)


@dataclass(frozen=True)
class _Running(_OfManifest):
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
        _check_writable("--json", self.json)
        _check_writable("--junit", self.junit)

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

        try:
            run.execute(self.workers or min(len(os.sched_getaffinity(0)), 16), self.timeout, save)
        finally:
            save(0)
        return run.report.status


@dataclass(frozen=True)
class Check(_Running):
    """Compare every kernel with its eager reference and with itself under other conditions, byte for byte.

    Exits with 0 if all passed, 1 if anything failed, 2 for bad usage, and 3 if nothing failed but something could not
    be checked, as is usual without a GPU.
    """

    checks: tuple[Literal[Guarantee, "compile", "recorded"], ...] = ()
    """Run only these. Default: all, except that a GPU leaves out compile and recorded."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest
        from .check import Run, select
        from .report import Report

        self._check_options()
        selected = select(self.manifest, self.only)
        report = Report(manifest.entries(self.manifest), evidence.this_machine(), self.manifest)
        checks = self.checks or (*GUARANTEES, *(() if report.machine else ("compile", "recorded")))
        run = Run(report, selected, checks, evidence.read(self._evidence_path()) if "recorded" in checks else {})
        return lambda: self._execute(run)


@dataclass(frozen=True)
class Record(_Running):
    """Run the checks on a GPU, and add what they showed to the evidence, entry by entry. Exits as check does."""

    checks: tuple[Guarantee, ...] = ()
    """Run only these. Default: all."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest
        from .check import Run, select
        from .report import Report

        self._check_options()
        selected, path = select(self.manifest, self.only), self._evidence_path()
        _check_writable("--evidence", path)
        if (machine := evidence.this_machine()) is None:
            raise ValueError("there is no GPU, and evidence is what a GPU showed; `determinism check` runs without one")
        report, earlier = Report(manifest.entries(self.manifest), machine, self.manifest), evidence.read(path)
        run = Run(report, selected, self.checks or GUARANTEES, {}, digests=True)
        names = dict.fromkeys(key.entry for key in report.outcomes)
        blank = evidence.blank_records((report.entries[name] for name in names), machine)

        def save() -> None:
            if found := evidence.gathered(report, blank):
                evidence.write(path, evidence.merged(earlier, found))

        def work() -> int:
            status = self._execute(run, save)
            found = evidence.gathered(report, blank)
            print(f"Recorded {len(found)} entries in {path}.")
            if partial := [name for name in names if name not in found]:
                print(f"NOT RECORDED, since no check ran on all of their cases: {', '.join(partial)}")
            return status

        return work


@dataclass(frozen=True)
class Merge(_OfManifest):
    """Add evidence that was recorded elsewhere, entry by entry. Later files win."""

    files: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="FILE ...")] = ()
    """What `record --evidence FILE` wrote."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest

        path, entries = self._evidence_path(), manifest.entries(self.manifest)
        _check_writable("--evidence", path)
        if not self.files or not all(file.is_file() for file in self.files):
            raise ValueError(f"the files are {list(map(str, self.files))}; expected at least one, and all to exist")
        total = evidence.read(path)
        for file in self.files:
            total = evidence.merged(total, evidence.read(file))
        kept = {name: record for name, record in total.items() if name in entries}
        if not kept:
            raise ValueError(f"the evidence is for {', '.join(total)}; the manifest has none of them. Pass --manifest")
        evidence.write(path, kept)
        return _saying(f"{path} holds {len(kept)} entries; left out {len(total) - len(kept)} not in the manifest.", 0)


@dataclass(frozen=True)
class Verify(_OfManifest):
    """Check, without a GPU, that every kernel is listed and has evidence for today's code.

    Exits with 0 if so, 1 for anything unlisted, stale, failed or without evidence, 2 for bad usage, and 3 if the
    evidence is current but lacks some of the checks.
    """

    checks: tuple[Guarantee, ...] = ()
    """The checks that the evidence must hold. Default: all."""
    scan: tuple[Path, ...] = ()
    """Files and folders whose kernels must be listed. Default: the package, or the files of your manifest's kernels."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest
        from .scan import gaps
        from .verify import verify

        path, entries = self._evidence_path(), manifest.entries(self.manifest)
        unlisted = gaps(entries, self.scan or manifest.sources(self.manifest))
        status, lines = verify(entries, evidence.read(path), self.checks or GUARANTEES, unlisted)
        if not lines:
            raise ValueError(f"--checks {' '.join(self.checks)} applies to no entry")
        if not path.exists():
            lines.append(f"There is no evidence: {path} does not exist.")
        if status:
            lines.append("`megatron-gdp determinism record` records evidence on a GPU.")
        return _saying("\n".join(lines), status)


@dataclass(frozen=True)
class Diff(_Command):
    """Run a model along two paths, and name the first layer and op whose bits differ. Exits with 1 if there is one."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A checkpoint, a Hugging Face folder or name, or FILE.py:FUNCTION, which returns a Comparison of your own."""
    prompt: str = "The quick brown fox jumps over the lazy dog, and the lazy dog does not mind in the least."
    """The text to run."""
    token_ids: tuple[int, ...] = ()
    """In place of the prompt."""
    paths: tuple[ModelPath, ModelPath] = ("training", "decode")
    """Alone or batched in the training forward; from a cache at once, or 23, 4 or 1 tokens at a time."""

    def _comparison(self) -> "Comparison":
        from .diff import Comparison
        from .manifest import load_module

        file, _, name = self.model.rpartition(":")
        if file.endswith(".py"):
            function = getattr(load_module(file), name, None)
            if not isinstance(comparison := function() if callable(function) else function, Comparison):
                raise ValueError(f"{self.model} gives {type(comparison).__name__}; expected a Comparison")
            return comparison
        from ..models import load_checkpoint
        from .paths import compare_paths

        model, tokenizer = load_checkpoint(self.model)
        if self.token_ids:
            return compare_paths(model, self.token_ids, *self.paths)
        if tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer for --prompt; pass --token-ids")
        return compare_paths(model, tokenizer.encode(self.prompt), *self.paths)

    def _prepare(self) -> Callable[[], int]:
        from .diff import first_difference

        finding = first_difference(self._comparison())
        return _saying(str(finding), int(finding.layer is not None))


@dataclass(frozen=True)
class Determinism:
    """Check that the kernels give the bits of their references."""

    command: Check | Record | Merge | Verify | Diff
    """What to do."""

    def run(self) -> int:
        return self.command.run()
