"""The `megatron-gdp determinism` commands. They import late, so that --help does not wait for PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import tyro

from .options import Command, ManifestCommand, RunningCommand, check_writable, saying

if TYPE_CHECKING:
    from .diff import Comparison


Guarantee = Literal["reference", "settings", "batch", "graph", "load", "poison", "processes", "repeat", "models"]
GUARANTEES = get_args(Guarantee)
ModelPath = Literal["training", "batched", "prefill", "chunked", "verify", "decode"]


@dataclass(frozen=True)
class Check(RunningCommand):
    """Compare every kernel with its eager reference and with itself under other conditions, byte for byte.

    Exits with 0 if all passed, 1 if anything failed, 2 for bad usage, and 3 if nothing failed but something could not
    be checked, as is usual without a GPU.
    """

    checks: tuple[Literal[Guarantee, "compile", "recorded", "memcheck", "racecheck"], ...] = ()
    """Run only these. Default: all but memcheck and racecheck; a GPU also leaves out compile and recorded."""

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
class Record(RunningCommand):
    """Run the checks on a GPU, and add what they showed to the evidence, entry by entry. Exits as check does."""

    checks: tuple[Guarantee, ...] = ()
    """Run only these. Default: all."""
    missing: bool = False
    """Leave out the checks that the evidence holds for today's code on this kind of machine."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest
        from .check import Run, select
        from .report import Report

        self._check_options()
        selected, path = select(self.manifest, self.only), self._evidence_path()
        check_writable("--evidence", path)
        if (machine := evidence.this_machine()) is None:
            raise ValueError("there is no GPU, and evidence is what a GPU showed; `determinism check` runs without one")
        report, earlier = Report(manifest.entries(self.manifest), machine, self.manifest), evidence.read(path)
        checks = self.checks or GUARANTEES
        entries = {entry.name: entry for entry, _ in selected if set(checks) & set(entry.guarantees)}
        blank = cache(partial(evidence.blank_records, entries.values(), machine))  # slow, so the workers start first
        run = Run(report, selected, checks, {}, True, evidence.held(earlier, blank()) if self.missing else ())
        if not (names := dict.fromkeys(key.entry for key in report.outcomes)):
            return saying(f"{path} already holds all of these checks.", 0)

        def save() -> None:
            if found := evidence.gathered(report, blank()):
                evidence.write(path, evidence.merged(earlier, found))

        def work() -> int:
            status = self._execute(run, save)
            found = evidence.gathered(report, blank())
            print(f"Recorded {len(found)} entries in {path}.")
            if unfinished := [name for name in names if name not in found]:
                print(f"NOT RECORDED, since no check ran on all of their cases: {', '.join(unfinished)}")
            return status

        return work


@dataclass(frozen=True)
class Merge(ManifestCommand):
    """Add evidence that was recorded elsewhere, entry by entry. Later files win."""

    files: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="FILE ...")] = ()
    """What `record --evidence FILE` wrote."""

    def _prepare(self) -> Callable[[], int]:
        from . import evidence, manifest

        path, entries = self._evidence_path(), manifest.entries(self.manifest)
        check_writable("--evidence", path)
        if not self.files or not all(file.is_file() for file in self.files):
            raise ValueError(f"the files are {list(map(str, self.files))}; expected at least one, and all to exist")
        total = evidence.read(path)
        for file in self.files:
            total = evidence.merged(total, evidence.read(file))
        kept = {name: record for name, record in total.items() if name in entries}
        if not kept:
            raise ValueError(f"the evidence is for {', '.join(total)}; the manifest has none of them. Pass --manifest")
        evidence.write(path, kept)
        return saying(f"{path} holds {len(kept)} entries; left out {len(total) - len(kept)} not in the manifest.", 0)


@dataclass(frozen=True)
class Verify(ManifestCommand):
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
        return saying("\n".join(lines), status)


@dataclass(frozen=True)
class Diff(Command):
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
        return saying(str(finding), int(finding.layer is not None))


@dataclass(frozen=True)
class Determinism:
    """Check that the kernels give the bits of their references."""

    command: Check | Record | Merge | Verify | Diff
    """What to do."""

    def run(self) -> int:
        return self.command.run()
