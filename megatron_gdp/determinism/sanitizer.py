"""Run cases under NVIDIA's compute-sanitizer, which watches the manifest's kernels and nothing else.

The tool wraps a process that runs this module. Both write to one pipe, so a report follows the line of its case.
"""

import inspect
import json
import os
import re
import select
import shutil
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import torch

from . import compile_once, invariance, manifest
from .entry import kernel_function
from .runner import Outcome, failure
from .trial import Trial

# Each tool's own options. The padding keeps an overrun out of the next tensor.
TOOLS = {
    "memcheck": "--padding 4096 --destroy-on-device-error kernel --report-api-errors no",
    "racecheck": "--racecheck-num-workers 2",
}
# By default it gives up on an import of over 10 s, stops reporting after 100 errors, and runs 10 times at once.
OPTIONS = "--launch-timeout 0 --print-limit 0 --max-connections 64 --target-processes application-only"
REPORT_LINES = 8
_TOOL, _BEGIN, _END = "=========", "megatron-gdp begins", "megatron-gdp ends "
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_RACING_ACCESS = re.compile(r"(?:Race reported between|^and) \w+ access at (\w+)\+\w+ in \S+:(\d+)")


@dataclass(frozen=True)
class Share:
    """The cases of one process, by the names of their entries and their own."""

    manifest: str | None
    tool: str
    cases: Sequence[Sequence[str]]


def executable() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _functions(source: str | None) -> set[Any]:
    return {kernel_function(kernel).fn for entry in manifest.entries(source).values() for kernel in entry.kernels}


def dispatch_lines(source: str | None) -> set[tuple[str, int]]:
    """Each kernel that calls `warp_specialize`, with that line and its `def`, where Triton puts its own hand-over.

    That tells each warp its role through shared memory. Barriers order it, but racecheck reports it all the same.
    """
    found = set()
    for function in _functions(source):
        lines, first = inspect.getsourcelines(function)
        marked = [number for number, line in enumerate(lines, first) if re.search(r"^\s*def |warp_specialize\(", line)]
        found |= {(function.__name__, number) for number in marked if len(marked) > 1}
    return found


def _without_dispatch(report: Sequence[str], dispatch: Collection[tuple[str, int]]) -> list[str]:
    """A race is left out only if all of its accesses are on such lines."""

    def is_dispatch(line: str) -> bool:
        return bool((access := _RACING_ACCESS.search(line)) and (access[1], int(access[2])) in dispatch)

    findings = [finding.splitlines() for finding in re.split(r"\n(?!and )", "\n".join(report))]
    return [line for finding in findings if not all(map(is_dispatch, finding)) for line in finding]


def _command(share: Share) -> list[str]:
    kernels = sorted({function.__name__ for function in _functions(share.manifest)})
    return [
        str(executable()),
        *f"--tool {share.tool} {TOOLS[share.tool]} {OPTIONS} --show-backtrace no".split(),
        *(word for kernel in kernels for word in ("--kernel-name", f"kne={kernel}")),
        *(sys.executable, "-m", __name__, json.dumps(asdict(share))),
    ]


def read_outcomes(lines: Iterable[str], dispatch: Collection[tuple[str, int]] = ()) -> Iterator[Outcome]:
    """One for each case that began, and at least one. The last passes only if the tool's summary accounts for it."""
    report: list[str] = []
    other: list[str] = []
    ended, errors, begun, reported, start = None, None, False, False, time.monotonic()

    def outcome() -> Outcome:
        if ended is None:
            return Outcome(["\n".join(["its process ended early", *report[:REPORT_LINES], *other[-REPORT_LINES:]])])
        found = _without_dispatch(report, dispatch)
        problems = ["\n".join(found[:REPORT_LINES])] * bool(found) + ended["problems"]
        return Outcome(problems, frozenset(ended["launched"]), seconds=time.monotonic() - start)

    for line in map(str.rstrip, lines):
        if "Device not supported" in line:
            yield Outcome(skipped="compute-sanitizer does not support this machine")
            return
        if line.endswith(_BEGIN):
            if begun:
                yield outcome()
                report, ended, reported, start = [], None, reported or bool(report), time.monotonic()
            begun = True
        elif _END in line:
            ended = json.loads(line.partition(_END)[2])
        elif not line.startswith(_TOOL):
            other.append(line)
        elif summary := _SUMMARY.search(line):
            errors = int(summary[1])
        elif (text := line.removeprefix(_TOOL).strip()) not in ("", "COMPUTE-SANITIZER"):
            report.append(text)
    if ended is not None and (errors is None or (errors and not reported and not report)):
        report.append("compute-sanitizer gave no summary" if errors is None else f"it counted {errors} errors")
    yield outcome()


def sanitize(share: Share) -> Iterator[tuple[Outcome, bool]]:
    """Without PyTorch's caching allocator every tensor is an allocation of its own, whose bounds memcheck knows."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if share.tool == "memcheck" else {}
    with Popen(_command(share), stdout=PIPE, stderr=STDOUT, env=environment, text=True, errors="replace") as process:
        for outcome in read_outcomes(process.stdout or (), dispatch_lines(share.manifest)):
            yield outcome, True


def _end_with_the_caller() -> None:
    output = select.poll()
    output.register(sys.stdout, select.POLLERR)  # its reader is gone
    output.poll()
    os._exit(1)


def _run(share: Share) -> None:
    """Each case's kernels run with the launcher's own settings and with the forced ones."""
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    compile_once.install()
    for names in share.cases:
        print(_BEGIN, flush=True)
        try:
            trial = Trial(*manifest.find(share.manifest, *names), torch.device("cuda", 0), repeats=True)
            trial.reset()  # after a first run
            outcome = Outcome(invariance.settings(trial), frozenset(trial.launched))
            torch.cuda.synchronize()
        except Exception:
            outcome = failure()
        print(_END + json.dumps({"problems": outcome.problems, "launched": list(outcome.launched)}), flush=True)


if __name__ == "__main__":
    _run(Share(**json.loads(sys.argv[1])))
