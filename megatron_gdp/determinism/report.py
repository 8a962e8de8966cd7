"""What a run of the check found, as tables, JSON, JUnit XML and an exit status."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple
from xml.etree import ElementTree

from rich.table import Table
from rich.text import Text

from ..ops.arithmetic.launch import RUNS_GLUON
from .compiling import TUNED_FOR
from .entry import Entry, is_gluon, kernel_name
from .runner import Digests, Outcome
from .sanitizer import TOOLS

PASSED, FAILED, SKIPPED = "passed", "failed", "not run"
# What these show does not depend on there being a GPU.
NEED_NO_GPU = ("compile", "recorded")


class Status(IntEnum):
    EQUAL = 0
    FAILED = 1
    INCOMPLETE = 3  # nothing failed, but not everything was checked on a GPU


class Key(NamedTuple):
    entry: str
    case: str
    check: str


def verdict(outcome: Outcome) -> str:
    return FAILED if outcome.problems else SKIPPED if outcome.skipped else PASSED


def _has_passed(outcome: Outcome | None) -> bool:
    return outcome is not None and verdict(outcome) == PASSED


@dataclass
class Report:
    """`outcomes` has every check that was asked for, whether or not this machine can run it."""

    entries: Mapping[str, Entry]
    machine: Mapping[str, str] | None  # None without a GPU
    manifest: str | None = None
    outcomes: dict[Key, Outcome] = field(default_factory=dict)
    digests: dict[tuple[str, str], Digests] = field(default_factory=dict)

    def command(self, key: Key) -> str:
        """What repeats one check."""
        manifest = ["--manifest", self.manifest] if self.manifest else []
        options = [*manifest, "--only", f"{key.entry}/{key.case}", "--checks", key.check]
        return shlex.join(["megatron-gdp", "determinism", "check", *options])

    def _unlaunched(self, key: Key) -> list[Any]:
        """Once a check has passed on all of an entry's cases, the kernels that none of them launched."""
        entry = self.entries[key.entry]
        cases = [case for case in entry.cases if key.check not in TOOLS or case.small]
        every = [self.outcomes.get(key._replace(case=case.name)) for case in cases]
        if key.check not in ("reference", "compile", *TOOLS) or not all(map(_has_passed, every)):
            return []
        launched = {kernel for each in every if each for kernel in each.launched}
        return [kernel for kernel in entry.kernels if kernel_name(kernel) not in launched]

    def add(self, key: Key, outcome: Outcome) -> Outcome:
        """The last case of an entry answers for any of its kernels that the check never met."""
        self.outcomes[key] = outcome
        tuned = key.check == "compile" or (self.machine or {}).get("architecture") == f"sm_{TUNED_FOR}"
        gluon = tuned and (RUNS_GLUON or self.manifest is not None)
        if missing := ", ".join(kernel_name(each) for each in self._unlaunched(key) if gluon or not is_gluon(each)):
            self.outcomes[key] = (
                Outcome(skipped=f"no small case launches {missing}")
                if key.check in TOOLS
                else Outcome([f"no case launches {missing}"])
            )
        return self.outcomes[key]

    def _simulated(self, key: Key) -> bool:
        return self.machine is None and key.check not in NEED_NO_GPU

    def _status(self, keys: Iterable[Key]) -> Status:
        verdicts = {key: verdict(self.outcomes[key]) for key in keys}
        if FAILED in verdicts.values():
            return Status.FAILED
        return (
            Status.INCOMPLETE if SKIPPED in verdicts.values() or any(map(self._simulated, verdicts)) else Status.EQUAL
        )

    @property
    def status(self) -> Status:
        return self._status(self.outcomes)

    def _grouped(self, by: str) -> dict[str, list[Key]]:
        groups = defaultdict(list)
        for key in self.outcomes:
            groups[getattr(key, by)].append(key)
        return groups

    def _counts(self, keys: Iterable[Key]) -> list[int]:
        counts = Counter(verdict(self.outcomes[key]) for key in keys)
        return [counts[PASSED], counts[FAILED], counts[SKIPPED]]

    def table(self, by: str) -> Table:
        """A row for each "entry" or for each "check"."""
        table = Table(by, PASSED, FAILED, SKIPPED, "verdict", box=None)
        for name, keys in self._grouped(by).items():
            counts, status = self._counts(keys), self._status(keys)
            partly = "not checked" if not counts[0] else "CPU only" if any(map(self._simulated, keys)) else "incomplete"
            words = {Status.FAILED: ("FAILED", "bold red"), Status.EQUAL: (PASSED, "green")}
            table.add_row(Text(name), *map(str, counts), Text(*words.get(status, (partly, "yellow"))))
        return table

    def summary(self) -> str:
        passed, failed, _ = self._counts(self.outcomes)
        where = f"on {self.machine['gpu']}" if self.machine else "without a GPU"
        lines = [
            f"{passed} checks passed and {failed} failed {where}.",
            "Bytes were compared, signed zeros included, except that any NaN equals any NaN.",
        ]
        if any(map(self._simulated, self.outcomes)):
            lines.append(
                "NOT CHECKED: any compiled kernel's results. Kernels ran in Triton's interpreter, which tests their "
                "logic with the references' own arithmetic, and whole models ran on the references."
            )
        compared = {key: outcome for key, outcome in self.outcomes.items() if key.check == "reference"}
        gluon = {kernel_name(each) for key in compared for each in self.entries[key.entry].kernels if is_gluon(each)}
        if unused := sorted(gluon.difference(*(outcome.launched for outcome in compared.values()))):
            lines.append(f"NOT CHECKED: the results of {', '.join(unused)}: no case ran these Gluon kernels here.")
        reasons = defaultdict(list)
        for key, outcome in self.outcomes.items():
            if verdict(outcome) == SKIPPED:
                reasons[outcome.skipped].append(key)
        for reason, keys in reasons.items():
            cases = dict.fromkeys(f"{key.entry}/{key.case}" for key in keys)
            which = ", ".join(cases) if len(cases) <= 3 else f"{len(cases)} cases"
            lines.append(f"NOT CHECKED: {', '.join(dict.fromkeys(key.check for key in keys))} for {which}: {reason}.")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        results = [
            key._asdict()
            | {"verdict": verdict(outcome), "on_gpu": self.machine is not None, "problems": list(outcome.problems)}
            | {"reason": outcome.skipped, "command": self.command(key)}
            | {"seconds": round(outcome.seconds, 3), "compiling": round(outcome.compiling, 3)}
            for key, outcome in self.outcomes.items()
        ]
        return {"status": int(self.status), "machine": self.machine, "results": results}

    def as_junit(self) -> ElementTree.ElementTree:
        """A suite for each entry. What passed only on a CPU says so in its name."""
        root = ElementTree.Element("testsuites", name="determinism")
        for entry, keys in self._grouped("entry").items():
            _, failed, skipped = map(str, self._counts(keys))
            suite = ElementTree.SubElement(
                root, "testsuite", name=entry, tests=str(len(keys)), failures=failed, skipped=skipped
            )
            for key in keys:
                outcome, name = self.outcomes[key], f"{key.case}: {key.check}{' (CPU only)' * self._simulated(key)}"
                test = ElementTree.SubElement(
                    suite, "testcase", classname=entry, name=name, time=f"{outcome.seconds:.3f}"
                )
                if outcome.problems:
                    text = re.sub(r"[\x00-\x08\x0b-\x1f]", "", "\n".join([*outcome.problems, self.command(key)]))
                    ElementTree.SubElement(test, "failure", message=text.partition("\n")[0]).text = text
                elif outcome.skipped:
                    ElementTree.SubElement(test, "skipped", message=outcome.skipped)
        return ElementTree.ElementTree(root)
