"""What GPU runs showed, entry by entry, and whether that still holds for today's code."""

import ctypes
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from .entry import Entry
from .report import FAILED, PASSED, Key, Report, verdict
from .runner import Digests, Outcome
from .source import cases_hash, source_hash

FORMAT = 1


def _driver_version() -> str:
    try:
        nvml, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
    except OSError:
        return "unknown"
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or "unknown"


def this_machine() -> dict[str, str] | None:
    """All that decides the bits besides our code, or None without a GPU."""
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(0)
    return {
        "gpu": torch.cuda.get_device_name(0),
        "architecture": f"sm_{major}{minor}",
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "ptxas": str(get_ptxas(10 * major + minor).version),
    }


def describe(machine: Mapping[str, str]) -> str:
    return ", ".join(value if name == "gpu" else f"{name} {value}" for name, value in machine.items())


@dataclass(frozen=True)
class Record:
    """A check is `passed` only if it passed on every case that it applies to."""

    source: str
    cases: str
    machine: str
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)  # by case, the digests of its inputs and its results

    def matches(self, other: Self) -> bool:
        """Checks add up only while the code, the machine and the results stay the same."""
        same = (self.source, self.cases, self.machine) == (other.source, other.cases, other.machine)
        return same and all(self.results.get(case, digests) == digests for case, digests in other.results.items())

    def updated(self, newer: Self) -> Self:
        if not self.matches(newer):
            return newer
        return dataclasses.replace(
            newer,
            passed=sorted({*self.passed, *newer.passed} - {*newer.failed}),
            failed=sorted({*self.failed, *newer.failed} - {*newer.passed}),
            results=self.results | newer.results,
        )

    def outdated(self, entry: Entry) -> str | None:
        if self.source != source_hash(entry):
            return "its code has changed"
        return "its cases have changed" if self.cases != cases_hash(entry) else None


type Evidence = dict[str, Record]


def read(path: Path) -> Evidence:
    """A file that does not exist holds no evidence."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_text())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}, not {FORMAT}")
        evidence = {name: Record(**record) for name, record in content["entries"].items()}
        for record in evidence.values():
            if list(map(type, vars(record).values())) != [str, str, str, list, list, dict]:
                raise TypeError(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not evidence that `determinism record` wrote: {error!r}") from error
    return evidence


def write(path: Path, evidence: Evidence) -> None:
    """A line for each entry, so that a diff shows which were recorded anew."""
    lines = [f"{json.dumps(name)}: {json.dumps(vars(record))}" for name, record in sorted(evidence.items())]
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(f'{{"format": {FORMAT}, "entries": {{\n' + ",\n".join(lines) + "\n}}\n")
    draft.replace(path)


def merged(older: Evidence, newer: Evidence) -> Evidence:
    return older | {name: older[name].updated(record) if name in older else record for name, record in newer.items()}


def blank_records(entries: Iterable[Entry], machine: Mapping[str, str]) -> Evidence:
    return {entry.name: Record(source_hash(entry), cases_hash(entry), describe(machine)) for entry in entries}


def held(evidence: Evidence, blank: Evidence) -> set[tuple[str, str]]:
    """Each entry with each check that it passed with the code and on the machine of its blank record."""
    current = (name for name in blank.keys() & evidence.keys() if evidence[name].matches(blank[name]))
    return {(name, check) for name in current for check in evidence[name].passed}


def gathered(report: Report, blank: Evidence) -> Evidence:
    """What the report has shown so far."""
    evidence = {}
    for name, record in blank.items():
        entry, passed, failed = report.entries[name], [], []
        for check in sorted(entry.guarantees):
            keys = [Key(name, case.name, check) for case in entry.cases if check in entry.checks(case)]
            verdicts = {verdict(report.outcomes[key]) if key in report.outcomes else None for key in keys}
            passed += [check] * (verdicts == {PASSED})
            failed += [check] * (FAILED in verdicts)
        if passed or failed:
            digests = {case.name: report.digests.get((name, case.name)) for case in entry.cases}
            results = {case: str(each) for case, each in digests.items() if each}
            evidence[name] = dataclasses.replace(record, passed=passed, failed=failed, results=results)
    return evidence


def against_record(record: Record, case: str, digests: Digests) -> Outcome:
    (inputs, results), (recorded_inputs, recorded) = str(digests).split(), record.results[case].split()
    if inputs != recorded_inputs:
        return Outcome(skipped="this machine draws other inputs than the recording one did")
    if results != recorded:
        return Outcome([f"the results hash to {results}, but to {recorded} on {record.machine}"])
    return Outcome()
