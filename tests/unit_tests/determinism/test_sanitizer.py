"""compute-sanitizer's reports reach the right case, and a run that it did not watch never passes."""

import json
import signal
from pathlib import Path

import pytest

from megatron_gdp.determinism import check, sanitizer
from megatron_gdp.determinism.command import Check
from megatron_gdp.determinism.report import verdict
from megatron_gdp.determinism.runner import Outcome

PLANTED = str(Path(__file__).with_name("planted.py"))
LINES = {
    "(": "megatron-gdp begins",
    ")": 'megatron-gdp ends {"problems": [], "launched": []}',
    "!": "========= Invalid __global__ read of size 4 bytes",
    "r": "========= Error: Race reported between Read access at kernel+0x160 in a.py:7",
    "d": "=========     and Write access at kernel+0x8ed0 in a.py:9 [23 hazards]",
    "o": "=========     and Write access at kernel+0x2a0 in a.py:8 [2 hazards]",
    "w": "UserWarning: something else",
    "0": "========= ERROR SUMMARY: 0 errors",
    "1": "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)",
    "?": "========= Error: Device not supported",
}


@pytest.mark.parametrize(
    ("output", "verdicts"),
    [
        ("(w)()0", "passed, passed"),
        ("(!)()1", "failed, passed"),
        ("()!()1", "failed, passed"),
        ("()()!1", "passed, failed"),
        ("()()1", "passed, failed"),
        ("()()", "passed, failed"),
        ("()(w0", "passed, failed"),
        ("w0", "failed"),
        ("(?)()1", "not run"),
        ("(rdd)(rd)1", "passed, passed"),
        ("(rdo)(rdro)(rd!)1", "failed, failed, failed"),
    ],
)
def test_reading_the_output(output, verdicts):
    lines = ["========= COMPUTE-SANITIZER", *map(LINES.get, output)]
    dispatch = {("kernel", 7), ("kernel", 9)}
    assert ", ".join(map(verdict, sanitizer.read_outcomes(lines, dispatch))) == verdicts


def test_without_the_tool_nothing_passes(user_manifest, machine, monkeypatch, capsys):
    monkeypatch.setattr(sanitizer, "executable", lambda: None)
    assert Check(user_manifest(), checks=("memcheck", "racecheck")).run() == 3
    assert "0 checks passed" in capsys.readouterr().out


def test_a_terminated_run_keeps_the_cases_that_a_process_had_finished(user_manifest, machine, monkeypatch, tmp_path):
    def run_jobs(work, shares, *_, heard):
        heard(shares[0], [Outcome()])
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(sanitizer, "executable", lambda: "compute-sanitizer")
    monkeypatch.setattr(check, "run_jobs", run_jobs)
    with pytest.raises(SystemExit):
        Check(user_manifest(), checks=("memcheck",), workers=1, json=(path := tmp_path / "out.json")).run()
    assert [result["verdict"] for result in json.loads(path.read_text())["results"]] == ["passed", "not run"]


@pytest.mark.gpu
def test_each_tool_reports_its_planted_fault_and_no_other(tmp_path):
    only, path = ("unused load", "race", "sound sums"), tmp_path / "out.json"
    status = Check(PLANTED, only=only, checks=("memcheck", "racecheck"), workers=2, json=path).run()
    results = json.loads(path.read_text())["results"]
    if status == 3:
        pytest.skip(results[0]["reason"])
    found = {(each["entry"], each["check"]): each["problems"] for each in results if each["verdict"] != "passed"}
    assert set(found) == {("unused load", "memcheck"), ("race", "racecheck")}
    assert "peek_kernel" in found["unused load", "memcheck"][0] and "race_kernel" in found["race", "racecheck"][0]
