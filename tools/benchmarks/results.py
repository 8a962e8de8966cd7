"""Speed-ups from raw times, and what they were measured on."""

import hashlib
import importlib.metadata
import statistics
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .agreement import hashed
from .cases import OURS, Trial
from .timing import Measurement

ROOT = Path(__file__).parents[2]
LIBRARIES = ("torch", "triton", "megatron-core", "fla-core", "flashinfer-python", "transformer-engine")


def environment() -> dict[str, Any]:
    installed = {(found.name or "").replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    driver = subprocess.check_output(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], text=True)
    sources = sorted([*ROOT.glob("megatron_gdp/**/*.py"), *ROOT.glob("tools/**/*.py")])
    return {
        "gpu": torch.cuda.get_device_name(0),
        "versions": {"driver": driver.split()[0], "cuda": torch.version.cuda}
        | {name: installed.get(name) for name in LIBRARIES},
        "sources": {str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest() for path in sources},
    }


def _mean(ratios: list[float | None]) -> float | None:
    return None if None in ratios else statistics.geometric_mean(ratios)


def _size(name: str, results: Mapping[str, Measurement]) -> dict[str, Any]:
    """A contender without a time might have been the fastest, so then there is no speed-up against the fastest."""
    times = {contender: result.get("us") for contender, result in results.items()}
    ours = times.pop(OURS)
    speedups = {peer: time / ours if time and ours else None for peer, time in times.items()}
    fastest = min(times, key=times.get) if all(times.values()) else None
    return {"size": name, "peer": fastest, "speedup": speedups.get(fastest), "speedups": speedups, "results": results}


def _case(name: str, sizes: list[dict[str, Any]]) -> dict[str, Any]:
    """Geometric means over the sizes; for one peer, over those at which it competes."""
    peers = dict.fromkeys(peer for size in sizes for peer in size["speedups"])
    return {
        "case": name,
        "peer": ", ".join(dict.fromkeys(size["peer"] for size in sizes if size["peer"])) or None,
        "speedup": _mean([size["speedup"] for size in sizes]),
        "speedups": {
            peer: _mean([size["speedups"][peer] for size in sizes if peer in size["speedups"]]) for peer in peers
        },
        "sizes": sizes,
    }


def compare(results: Mapping[Trial, Measurement]) -> list[dict[str, Any]]:
    cases: dict[str, dict[str, dict[str, Measurement]]] = {}
    for trial, result in results.items():
        cases.setdefault(trial.case, {}).setdefault(trial.size, {})[trial.contender] = hashed(result)
    return [_case(name, [_size(*size) for size in sizes.items()]) for name, sizes in cases.items()]


def ratio(value: float | None) -> str:
    return "no result" if value is None else f"{value:.2f}×"
