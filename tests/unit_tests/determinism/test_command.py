import json
import operator
import os
import shlex
import signal
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from megatron_gdp.cli import main
from megatron_gdp.determinism import check
from megatron_gdp.determinism.command import Check
from megatron_gdp.determinism.runner import Outcome
from megatron_gdp.determinism.workers import Lost, Worker, run_jobs


def test_check_says_what_it_ran(device, capsys):
    status = Check(only=("arithmetic.operators",), checks=("reference", "graph"), workers=1).run()
    printed = capsys.readouterr().out
    if device.type == "cuda":
        assert status == 0 and "4 checks passed and 0 failed" in printed
    else:
        assert status == 3 and "1 checks passed and 0 failed without a GPU" in printed
        assert "NOT CHECKED: reference for arithmetic.operators/large" in printed and "NOT CHECKED: graph" in printed


def test_a_failure_reaches_every_report_with_a_command_that_repeats_it(user_manifest, in_process, tmp_path, capsys):
    source = user_manifest(("(x + 1) * 2", "(x + 1) * 2 + (x == 1)"), ('"second"', '"all ones"'))
    paths = {"json": tmp_path / "results.json", "junit": tmp_path / "results.xml"}
    assert Check(source, checks=("reference", "poison", "recorded"), **paths).run() == 1
    problem = "result: 64 of 64 elements differ, first at [0]: kernel 4.0 (0x40800000), reference 5.0 (0x40a00000)"
    printed = capsys.readouterr().out
    assert f"FAILED scale/all ones (reference): {problem}, 2097152 ulps apart" in printed

    results = json.loads(paths["json"].read_text())["results"]
    [failed] = [result for result in results if result["verdict"] == "failed"]
    assert {result["verdict"] for result in results if result["check"] == "recorded"} == {"not run"}
    suite = ElementTree.parse(paths["junit"]).find("testsuite")
    assert [problem in each.text for each in suite.iter("failure")] == [True] and suite.get("failures") == "1"
    assert len(list(suite.iter("skipped"))) == int(suite.get("skipped")) > 0

    assert f"repeat with: {failed['command']}" in printed
    assert main(shlex.split(failed["command"])[1:]) == 1
    assert "0 checks passed and 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("crashing", "verdicts"),
    [("poison", ["passed", "failed", "passed", "passed"]), ("reference", ["failed", *3 * ["not run"]])],
)
def test_a_crash_in_one_check_keeps_the_others(user_manifest, machine, monkeypatch, tmp_path, crashing, verdicts):
    def run_jobs(work, jobs, *_, **__):
        for job in jobs:
            survived = job.steps.index(crashing) if crashing in job.steps else None
            yield job, [Outcome() for _ in job.steps[:survived]] + [Lost("it crashed")] * (survived is not None)

    monkeypatch.setattr(check, "run_jobs", run_jobs)
    checks, path = ("reference", "poison", "load", "graph"), tmp_path / "results.json"
    assert Check(user_manifest(), only=("first",), checks=checks, json=path).run() == 1
    assert [result["verdict"] for result in json.loads(path.read_text())["results"]] == verdicts


def test_a_terminated_run_keeps_what_it_found_and_calls_the_rest_not_run(user_manifest, monkeypatch, tmp_path):
    def run_jobs(work, jobs, *_, **__):
        yield jobs[0], [Outcome()]
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(check, "run_jobs", run_jobs)
    with pytest.raises(SystemExit, match="143"):
        Check(user_manifest(), checks=("poison",), json=tmp_path / "out.json").run()
    written = json.loads((tmp_path / "out.json").read_text())
    assert written["status"] == 3 and [result["verdict"] for result in written["results"]] == ["passed", "not run"]


def test_an_autotuned_kernel_with_a_gradient(user_manifest, in_process, capsys):
    tuner = "@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])\n"
    source = user_manifest(
        ("@triton.jit\ndef scale_kernel", f"{tuner}@triton.jit\ndef scale_kernel"),
        (", **TILES[len(x)].options()", ""),
        ("    return out", "    return out, torch.autograd.grad(x @ x, x)"),
        ("(x + 1) * 2", "(x + 1) * 2, [2 * x]"),
        ("torch.ones(64, ", "torch.ones(64, requires_grad=True, "),
    )
    assert Check(source, only=("second",), checks=("reference", "poison")).run() != 1
    assert "2 checks passed" in capsys.readouterr().out


def test_bits_that_depend_on_the_process(user_manifest, capsys):
    source = user_manifest(("    return out", "    return out + __import__('os').getpid()"))
    assert Check(source, only=("first",), checks=("processes",), workers=1).run() == 1
    assert "(processes): result: other bits in another process" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Check(only=("arithmetic", "absent")), "--only 'absent' matches no case"),
        (Check(only=("arithmetic.log",), checks=("models",)), "--checks models applies to none"),
        (Check(workers=0), "--workers is 0"),
        (Check(timeout=-1), "--timeout is -1"),
        (Check(json=Path("no/such/folder.json")), "--json is no/such/folder.json"),
        (Check(manifest="absent.py"), "absent.py is no file"),
        (Check(manifest="absent"), "absent cannot be imported"),
        (Check(manifest="math"), "math.ENTRIES is None"),
    ],
)
def test_bad_usage(command, message, capsys):
    assert command.run() == 2
    assert message in capsys.readouterr().err


def test_a_crash_loses_only_its_own_job_and_keeps_the_results_before_it():
    unfit, fit, crash = partial(tuple, [1, False]), partial(tuple, [2, True]), partial(os._exit, 7)
    jobs = [partial(map, operator.call, steps) for steps in ([fit, fit], [fit, crash, fit], [unfit, fit], [fit])]
    heard = []
    results = [results for _, results in run_jobs(operator.call, jobs, 1, 600, heard=lambda _, x: heard.append([*x]))]
    assert heard == [[2], [2, 2], [2], [1], [2]]
    assert results == [[2, 2], [2, Lost("its process ended with status 7")], [1], [2]]


def test_jobs_of_two_groups_share_no_process():
    jobs = [partial(zip, map(operator.call, [os.getpid]), [True]) for _ in range(3)]
    first, second, third = (ids for _, ids in run_jobs(operator.call, jobs, 1, 600, lambda job: job is jobs[2]))
    assert first == second != third


def test_a_worker_takes_a_function_with_one_result():
    worker = Worker(tuple, 600)
    assert [worker.run([1, True]), worker.run([2, False])] == [1, 2]


def test_a_hang_is_stopped():
    assert list(run_jobs(time.sleep, [600], 1, 0.1)) == [(600, [Lost("it was stopped after 0.1 s")])]
