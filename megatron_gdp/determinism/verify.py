"""Whether the manifest lists everything, and the evidence is for today's code. No kernel runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .entry import Entry
from .evidence import Evidence, Record
from .report import Status


def _standing(entry: Entry, record: Record | None, checks: Sequence[str]) -> tuple[Status, str]:
    if record is None:
        return Status.FAILED, "NO EVIDENCE"
    if reason := record.outdated(entry):
        return Status.FAILED, f"STALE, {reason}"
    if record.failed:
        return Status.FAILED, f"FAILED {', '.join(record.failed)} when recorded"
    if missing := [check for check in entry.guarantees if check in checks and check not in record.passed]:
        return Status.INCOMPLETE, f"INCOMPLETE, passed {', '.join(record.passed)} but not run: {', '.join(missing)}"
    return Status.EQUAL, f"current, on {record.machine}"


def verify(
    entries: Mapping[str, Entry], evidence: Evidence, checks: Sequence[str], gaps: Sequence[str]
) -> tuple[Status, list[str]]:
    """The status, and a line for each gap in the manifest and for each group of entries that stand alike."""
    groups, statuses = defaultdict(list), {Status.FAILED} if gaps else set()
    for name, entry in entries.items():
        if not set(checks) & set(entry.guarantees):
            continue
        status, standing = _standing(entry, evidence.get(name), checks)
        # A whole model reaches most of the package, so any change would outdate it. Only a failure counts.
        if entry.kind == "model" and not standing.startswith("FAILED"):
            status, standing = Status.EQUAL, f"whole models (not required): {standing}"
        groups[standing].append(name)
        statuses.add(status)
    lines = [f"NOT COVERED: {gap}" for gap in gaps]
    lines += [f"{standing} ({len(names)}): {', '.join(names)}" for standing, names in groups.items()]
    return next((each for each in (Status.FAILED, Status.INCOMPLETE) if each in statuses), Status.EQUAL), lines
