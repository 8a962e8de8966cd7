"""A Gluon kernel that only Hopper runs, beside a portable one, is scanned, hashed and compiled."""

import dataclasses
from pathlib import Path

import pytest

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.command import Check
from megatron_gdp.determinism.report import Key, Report
from megatron_gdp.determinism.runner import Outcome
from megatron_gdp.determinism.sanitizer import dispatch_lines
from megatron_gdp.determinism.scan import gaps
from megatron_gdp.determinism.source import source_hash

KERNEL = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def half(size):
    return size // 2


@gluon.jit
def scale_half(x, out, start):
    at = start + gl.arange(0, half(64), LAYOUT)
    gl.store(out + at, shifted(gl.load(x + at)) * 2.0)


@gluon.jit
def hopper_kernel(x, out):
    first = gl.program_id(0)
    gl.warp_specialize([(scale_half, (x, out, first)), (scale_half, (x, out, first + 32))], [4], [40])


def scale(x):
    if not triton.knobs.runtime.interpret and tl.target_info.current_target().arch == 90:
        launch(hopper_kernel, (1,), x, out := torch.empty_like(x))
        return out
"""
WITH_GLUON = [("def scale(x):\n", KERNEL), ("[scale_kernel], scale", "[scale_kernel, hopper_kernel], scale")]


def test_only_the_launched_function_needs_an_entry(user_manifest):
    source = user_manifest(*WITH_GLUON)
    entry, files = manifest.entries(source)["scale"], manifest.sources(source)
    assert gaps({"": entry}, files) == []
    [gap] = gaps({"": dataclasses.replace(entry, kernels=entry.kernels[:1])}, files)
    assert "hopper_kernel is a Triton kernel" in gap


def test_the_hash_covers_partitions_layouts_and_constexpr_functions(user_manifest):
    edits = [[], [("start + gl", "1 + start + gl")], [("Layout([1]", "Layout([2]")], [("size // 2", "size // 4")]]
    assert len({source_hash(manifest.entries(user_manifest(*WITH_GLUON, *edit))["scale"]) for edit in edits}) == 4


def test_racecheck_is_excused_only_where_triton_hands_out_the_roles(user_manifest):
    lines = Path(source := user_manifest(*WITH_GLUON)).read_text().splitlines()
    excused = {(name, lines[number - 1].partition("(")[0].strip()) for name, number in dispatch_lines(source)}
    assert excused == {("hopper_kernel", "def hopper_kernel"), ("hopper_kernel", "gl.warp_specialize")}


def test_it_is_compiled_and_searched_for_hazards(user_manifest, capsys):
    source = user_manifest(*WITH_GLUON, ("gl.store(out + at, shifted", "gl.atomic_add(out + at, shifted"))
    assert Check(source, only=("first",), checks=("compile",), workers=1).run() == 1
    [failure] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert "hopper_kernel adds floats atomically" in failure


@pytest.mark.parametrize(("chip", "status"), [(None, 3), ("sm_80", 0), ("sm_90", 1)])
def test_a_run_that_never_launches_it_says_so_and_fails_on_hopper(user_manifest, chip, status):
    entries = manifest.entries(source := user_manifest(*WITH_GLUON))
    report = Report(entries, chip and {"gpu": "a stand-in", "architecture": chip}, source)
    portable = frozenset([f"{manifest.load_module(source).__name__}.scale_kernel"])
    for case in entries["scale"].cases:
        report.add(Key("scale", case.name, "reference"), Outcome(launched=portable))
    assert report.status == status and "hopper_kernel: no case ran these Gluon kernels here" in report.summary()
