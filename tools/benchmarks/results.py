"""Speed-ups from raw times, and what they were measured on."""

import hashlib
import importlib.metadata
import json
import statistics
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .agreement import hashed
from .entry import OURS, Trial
from .timing import Measurement

ROOT = Path(__file__).parents[2]
SOURCES = ("megatron_gdp/**/*.py", "tools/benchmark.py", "tools/benchmarks/*.py")
LIBRARIES = ("torch", "triton", "megatron-core", "fla-core", "flashinfer-python", "transformer-engine")


def source_hashes() -> dict[str, str]:
    sources = sorted(path for pattern in SOURCES for path in ROOT.glob(pattern))
    return {str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest() for path in sources}


def environment() -> dict[str, Any]:
    installed = {(found.name or "").replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return {
        "gpu": torch.cuda.get_device_name(0),
        "versions": {"driver": subprocess.check_output(query, text=True).split()[0], "cuda": torch.version.cuda}
        | {name: installed.get(name) for name in LIBRARIES},
        "sources": source_hashes(),
    }


def _mean(ratios: list[float | None]) -> float | None:
    return None if None in ratios else statistics.geometric_mean(ratios)


def _size(trials: Mapping[Trial, Measurement], ceilings: Mapping[str, float]) -> dict[str, Any]:
    """A contender without a time might have been the fastest, so then there is no speed-up against the fastest."""
    first, results = next(iter(trials)), {trial.contender: hashed(result) for trial, result in trials.items()}
    times = {contender: result.get("us") for contender, result in results.items()}
    ours = times.pop(OURS)
    speedups = {peer: time / ours if time and ours else None for peer, time in times.items()}
    fastest = min(times, key=times.get) if all(times.values()) else None
    size = {"size": first.size, "peer": fastest, "speedup": speedups.get(fastest), "speedups": speedups}
    if first.floor and ceilings and ours:
        least = {"bytes": first.floor.nbytes / ceilings["bytes_per_us"]}
        least["FLOPs"] = first.floor.flops / ceilings["flops_per_us"]
        bound = max(least, key=least.get)
        size["floor"] = {"bound": bound, "us": least[bound], "share": least[bound] / ours}
    return size | {"results": results}


def _case(name: str, group: str, sizes: list[dict[str, Any]]) -> dict[str, Any]:
    """Geometric means over the sizes; for one peer, over those at which it competes."""
    peers = dict.fromkeys(peer for size in sizes for peer in size["speedups"])
    return {
        "case": name,
        "group": group,
        "peer": ", ".join(dict.fromkeys(size["peer"] for size in sizes if size["peer"])) or None,
        "speedup": _mean([size["speedup"] for size in sizes]),
        "speedups": {
            peer: _mean([size["speedups"][peer] for size in sizes if peer in size["speedups"]]) for peer in peers
        },
        "sizes": sizes,
    }


def compare(results: Mapping[Trial, Measurement], ceilings: Mapping[str, float]) -> list[dict[str, Any]]:
    cases: dict[tuple[str, str], dict[str, dict[Trial, Measurement]]] = {}
    for trial, result in results.items():
        cases.setdefault((trial.case, trial.group), {}).setdefault(trial.size, {})[trial] = result
    return [_case(*case, [_size(size, ceilings) for size in sizes.values()]) for case, sizes in cases.items()]


class Record:
    """The JSON file. Cases that it already has from the same code and set-up stay, until they have a new result."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        try:
            earlier = json.loads(path.read_text())
        except (FileNotFoundError, ValueError):
            earlier = {}
        same = isinstance(earlier, dict) and all(earlier.get(key) == value for key, value in header.items())
        self._earlier = {case["case"]: case for case in earlier["cases"]} if same else {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, results: Mapping[Trial, Measurement], ceilings: Mapping[str, float]) -> None:
        new = {case["case"]: case for case in compare(results, ceilings)}
        cases = self._earlier | {
            name: case for name, case in new.items() if case["speedup"] or name not in self._earlier
        }
        unfinished = self._path.with_name(f"{self._path.name}.partial")
        document = self._header | {"ceilings": ceilings, "cases": list(cases.values())}
        unfinished.write_text(json.dumps(document, indent=1) + "\n")
        unfinished.replace(self._path)


def ratio(value: float | None) -> str:
    return "no result" if value is None else f"{value:.2f}×"
