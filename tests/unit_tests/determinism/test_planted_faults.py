"""Each kind of check catches the fault that it is there for, and passes the same kernel without it."""

import json
from pathlib import Path

import pytest
import torch

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.command import Check
from megatron_gdp.determinism.runner import run_case, run_steps

PLANTED = str(Path(__file__).with_name("planted.py"))
GPU = pytest.mark.gpu


def problems(name, check, device):
    entry = manifest.entries(PLANTED)[name]
    return "\n".join(run_case(entry, entry.cases[0], device, check).problems)


@pytest.mark.parametrize("name", ["sound square", "sound sums"])
def test_sound_kernels_pass_everything(name, device):
    entry = manifest.entries(PLANTED)[name]
    left_out = ("processes",) if device.type == "cuda" else ("processes", "load", "graph")
    steps = [check for check in entry.guarantees if check not in left_out]
    assert [outcome.problems for outcome in run_steps(entry, entry.cases[0], device, steps)] == [[]] * len(steps)


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("split", "batch", "with every other one: result: "),
        ("unmasked load", "poison", "arguments[1]: 1 of 8189 elements differ, first at [8188]: this run nan"),
        ("unwritten padding", "poison", "result: 1 of 9 elements differ, first at [8]"),
        ("setting", "settings", "with WARPS = 8: result: 8 of 8 elements differ"),
        pytest.param("frozen", "graph", "in replay 1 of a CUDA graph: result", marks=GPU),
    ],
)
def test_a_fault_that_the_reference_shares_or_cannot_see(name, check, message, device):
    assert problems(name, "reference", device) == ""
    assert message in problems(name, check, device)


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("unmasked store", "poison", "it wrote outside arguments[1]"),
        pytest.param("fused", "reference", "arguments[1]: ", marks=GPU),
        pytest.param("atomic", "load", "beside a busy stream: result: 1 of 1 elements differ", marks=GPU),
        pytest.param("layout", "settings", "with WARPS = ", marks=GPU),
    ],
)
def test_a_fault_shows_in_the_bits(name, check, message, device):
    assert message in problems(name, check, device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter sees addresses")
def test_a_stray_load_whose_value_is_unused(device):
    assert problems("unused load", "poison", device) == "peek_kernel loads outside its tensors"


def test_compiling_finds_the_faults_that_need_a_gpu_to_show(tmp_path):
    only = ("sound sums", "diagonal", "fused", "atomic", "layout", "greedy", "swiglu.forward/small")
    assert Check(PLANTED, only=only, checks=("compile",), workers=1, json=tmp_path / "out.json").run() == 1
    results = {result["entry"]: result for result in json.loads((tmp_path / "out.json").read_text())["results"]}
    assert {results[name]["verdict"] for name in ("sound sums", "diagonal", "swiglu.forward")} == {"passed"}
    for name, message in [
        ("fused", "square_kernel lets the compiler fuse"),
        ("atomic", "sum_kernel adds floats atomically"),
        ("layout", "sum_kernel takes a tl.sum of 1024 floats"),
    ]:
        [problem] = results[name]["problems"]
        assert problem.startswith(message)
    greedy = results["greedy"]
    assert "of shared memory, and sm_90 has 232448" in greedy["problems"][0]
    assert "of shared memory, and sm_80 has 166912" in greedy["reason"]
