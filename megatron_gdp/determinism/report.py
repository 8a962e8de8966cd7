"""What a run of the check found, as a table and an exit status."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from rich.table import Table
from rich.text import Text

from .entry import Case, Entry
from .runner import Outcome, kernel_name


class Status(IntEnum):
    EQUAL = 0
    FAILED = 1
    BAD_USAGE = 2
    NO_GPU = 3  # nothing failed, but no compiled kernel ran


@dataclass
class Report:
    """`selected` holds the cases asked for under each entry's name, whether or not this machine can run them."""

    entries: Mapping[str, Entry]
    selected: Mapping[str, Sequence[Case]]
    gpu: str | None
    outcomes: defaultdict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))

    def _counts(self, name: str) -> tuple[int, int, int]:
        """Cases that were equal, that failed, and that did not run."""
        ran, failed = len(self.outcomes[name]), sum(bool(outcome.problems) for outcome in self.outcomes[name])
        return ran - failed, failed, len(self.selected[name]) - ran

    def _never_launched(self, name: str) -> list[str]:
        """Kernels that an entry lists in vain: all of its cases passed, and none launched them."""
        entry = self.entries[name]
        if self._counts(name)[0] < len(entry.cases):
            return []
        launched = {kernel for outcome in self.outcomes[name] for kernel in outcome.launched}
        return [kernel.fn.__name__ for kernel in entry.kernels if kernel_name(kernel) not in launched]

    def _verdict(self, name: str) -> Text:
        equal, failed, _ = self._counts(name)
        if failed:
            return Text("FAILED", "bold red")
        if missing := self._never_launched(name):
            return Text(f"FAILED: no case launches {', '.join(missing)}", "bold red")
        if self.gpu:
            return Text("equal", "green")
        return Text("interpreter only" if equal else "not checked", "yellow")

    @property
    def status(self) -> Status:
        if any(self._counts(name)[1] or self._never_launched(name) for name in self.selected):
            return Status.FAILED
        return Status.EQUAL if self.gpu else Status.NO_GPU

    def table(self) -> Table:
        table = Table("entry", "equal", "failed", "not run", "verdict", box=None)
        for name in self.selected:
            table.add_row(Text(name), *map(str, self._counts(name)), self._verdict(name))
        return table

    def summary(self) -> str:
        equal, failed, not_run = map(sum, zip(*map(self._counts, self.selected), strict=True))
        where = f"on {self.gpu}" if self.gpu else "in Triton's interpreter"
        lines = [
            f"{equal} cases equal and {failed} failed {where}.",
            "Bytes were compared, signed zeros included, except that any NaN equals any NaN.",
        ]
        if not self.gpu:
            lines.append(
                f"NOT CHECKED: there is no GPU, so no kernel was compiled and {not_run} cases did not run. "
                "The interpreter checks the kernels' logic with the references' own arithmetic."
            )
        return "\n".join(lines)
