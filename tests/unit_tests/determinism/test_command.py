import operator
import os
import time
from functools import partial

import pytest

from megatron_gdp.determinism import check
from megatron_gdp.determinism.command import Check
from megatron_gdp.determinism.runner import Outcome
from megatron_gdp.determinism.workers import Lost, run_jobs


def test_check_says_what_it_ran(device, capsys):
    status = Check(only=("arithmetic.operators",), workers=1).run()
    printed = capsys.readouterr().out
    if device.type == "cuda":
        assert status == 0 and "2 cases equal and 0 failed" in printed
    else:
        assert status == 3 and "1 cases equal and 0 failed" in printed
        assert "NOT CHECKED" in printed and "1 cases did not run" in printed


@pytest.mark.parametrize("result", [Outcome(["result[0]: it differs"]), Lost("result[0]: it differs")])
def test_a_failure_is_named_and_sets_the_status(result, monkeypatch, capsys):
    monkeypatch.setattr(check, "run_jobs", lambda work, jobs, *_: ((job, result) for job in jobs))
    assert Check(only=("arithmetic.log/sample",)).run() == 1
    assert "FAILED arithmetic.log/sample: result[0]: it differs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Check(only=("arithmetic", "nothing")), "--only 'nothing' matches no case"),
        (Check(workers=0), "--workers is 0"),
        (Check(timeout=-1), "--timeout is -1"),
    ],
)
def test_bad_usage(command, message, capsys):
    assert command.run() == 2
    assert message in capsys.readouterr().err


def test_a_crash_loses_only_its_own_job():
    unfit, fit, crash = partial(tuple, [1, False]), partial(tuple, [2, True]), partial(os._exit, 7)
    results = [result for _, result in run_jobs(operator.call, [fit, crash, unfit, fit], 1, 600)]
    assert results == [2, Lost("its process ended with status 7"), 1, 2]


def test_a_hang_is_stopped():
    assert list(run_jobs(time.sleep, [600], 1, 0.1)) == [(600, Lost("it was stopped after 0.1 s"))]
