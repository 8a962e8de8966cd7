import itertools
import os
import sys
import textwrap

import pytest
import torch

from megatron_gdp.determinism import check, evidence, invariance
from megatron_gdp.determinism.runner import run_steps

NUMBERS = itertools.count()
SCALE = '''
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from megatron_gdp.determinism.entry import Case, Entry
from megatron_gdp.ops.arithmetic.launch import launch

OFFSET = tl.constexpr(1.0)
UNUSED = 1


@dataclass(frozen=True)
class Tile:
    warps: int

    def options(self):
        return {"num_warps": self.warps}

    def unused(self):
        return 1


TILES = {64: Tile(2)}


@triton.jit
def shifted(x):
    return x + OFFSET


@triton.jit
def scale_kernel(x, out):
    """Shift, then double."""
    at = tl.arange(0, 64)
    tl.store(out + at, shifted(tl.load(x + at)) * 2.0)


def scale(x):
    out = torch.empty_like(x)
    launch(scale_kernel, (1,), x, out, **TILES[len(x)].options())
    return out


def scale_reference(x):
    return (x + 1) * 2


CASES = [
    Case("first", lambda device: (torch.randn(64).to(device),), portable=True),
    Case("second", lambda device: (torch.ones(64, device=device),)),
]
ENTRIES = [Entry("scale", [scale_kernel], scale, scale_reference, CASES)]
'''


@pytest.fixture
def user_manifest(tmp_path, monkeypatch):
    """Writes a user's manifest, with each `old` replaced by `new`, under a new name each time."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(*edits, source=SCALE):
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        path = tmp_path / str(number := next(NUMBERS)) / f"kernels_{number}.py"
        path.parent.mkdir()
        path.write_text(textwrap.dedent(source))
        return str(path)

    return write


@pytest.fixture
def in_process(monkeypatch, device):
    """Jobs run here and not in workers, which take seconds to start."""

    def run_jobs(work, jobs, *_, **__):
        os.environ["TRITON_INTERPRET"] = str(int(device.type == "cpu"))  # the caller puts it back
        for job in jobs:
            [(entry, case)] = check.select(job.manifest, [f"{job.entry}/{job.case}"])
            yield job, list(run_steps(entry, case, device, job.steps))

    monkeypatch.setattr(check, "run_jobs", run_jobs)


@pytest.fixture
def machine(monkeypatch, in_process):
    """Lets `record` run anywhere, into the test's own folder. Changing the result changes the machine."""
    described = {"gpu": "a stand-in", "architecture": "sm_90"}
    monkeypatch.setattr(evidence, "this_machine", lambda: dict(described))
    if not torch.cuda.is_available():
        monkeypatch.setitem(invariance.CHECKS, "load", lambda trial: [])
        monkeypatch.setitem(invariance.CHECKS, "graph", lambda trial: [])
    return described
