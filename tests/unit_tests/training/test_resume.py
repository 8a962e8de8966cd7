import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.training.resume import claim
from megatron_gdp.training.trainer import Trainer

FAULTS = Path(__file__).with_name("faults.py")
# Step 5 falls inside a logging interval, and the learning rate is still warming up.
FLAGS = ["--log-interval", 2, "--eval-interval", 4, "--lr-warmup-iters", 6, "--micro-batch-size", 1]
FLAGS += ["--global-batch-size", 2]


@pytest.fixture(scope="module")
def unbroken(new_run):
    run = new_run(10, *FLAGS, "--save-interval", 5)
    assert run.train() == 0
    return run


@pytest.fixture
def halfway(new_run, unbroken):
    """A copy of that run, as a kill just before its last save would have left it."""
    run = new_run(10, *FLAGS)
    shutil.copytree(unbroken.out, run.out, ignore=shutil.ignore_patterns("iter_0000010"))
    return run


def test_ten_steps_against_five_a_kill_in_the_next_save_and_five_more(new_run, unbroken):
    run = new_run(10, *FLAGS)
    command = [sys.executable, FAULTS, "kill-in-save@6", *run.flags, "--load", run.out, "--save-interval", "1"]
    env = os.environ | {"PYTHONPATH": str(FAULTS.parents[3])}
    assert subprocess.run(command, env=env, timeout=600).returncode == -signal.SIGKILL
    assert run.checkpoints == [1, 2, 3, 4, 5] and list(run.out.glob(".*.partial"))
    assert run.train("--load", run.out) == 0
    run.assert_same_bits(unbroken)
    assert not list(run.out.glob(".*.partial"))
    curve = EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in curve] == list(range(1, 11))


@pytest.mark.parametrize(("number", "sharded"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_and_a_request_stop_a_run_that_draws_random_numbers(new_run, monkeypatch, device, number, sharded):
    step, signal_at = Trainer.step, set()

    def noisy(self, batches):
        if self.scheduler.num_steps + 1 in signal_at:
            signal.raise_signal(number)
        self.model.module.decoder.final_norm.weight.data += torch.rand(1, device=device) * torch.rand(1).item()
        return step(self, batches)

    monkeypatch.setattr(Trainer, "step", noisy)
    whole, run = (new_run(7, *FLAGS, *["--use-distributed-optimizer"] * sharded) for _ in range(2))
    handler = signal.getsignal(number)
    assert whole.train() == 0
    signal_at.add(2)
    assert run.train() == 128 + number and run.checkpoints == [2]
    assert run.train("--load", run.out, "--exit-interval", 5) == 0 and run.checkpoints == [2, 5]
    assert run.train("--load", run.out) == 0
    run.assert_same_bits(whole)
    assert signal.getsignal(number) is handler


def test_a_checkpoint_resumes_into_another_folder_from_moved_data(new_run, unbroken, text, tmp_path):
    (tmp_path / "crlf.txt").write_bytes(text.read_bytes().replace(b"\n", b"\r\n"))
    run = new_run(10, *FLAGS, "--data", tmp_path / "crlf.txt")
    assert run.train("--load", unbroken.out / "iter_0000005") == 0
    run.assert_same_bits(unbroken)


def test_a_save_is_quiet_and_its_files_have_one_mode(new_run, caplog):
    run = new_run(10, *FLAGS)
    assert run.train("--exit-interval", 1) == 0 and "Overwriting" not in caplog.text
    assert len({path.stat().st_mode for path in (run.out / "iter_0000001").iterdir()}) == 1


def test_a_finished_run_has_no_optimizer_state_and_nothing_to_resume(new_run, unbroken, capsys):
    before = unbroken.summary
    assert not list((unbroken.out / "iter_0000010").glob("*.safetensors"))
    assert unbroken.train("--load", unbroken.out) == 0 and unbroken.summary == before
    assert new_run(10, *FLAGS).train("--load", unbroken.out) == 1
    assert "has finished its run" in capsys.readouterr().err


def test_a_run_killed_before_its_first_save_starts_again(halfway, unbroken):
    shutil.rmtree(halfway.out / "iter_0000005")
    assert halfway.train("--load", halfway.out) == 0
    halfway.assert_same_bits(unbroken)


def refusal(run, capsys, *more):
    """The one line of a resumption that fails and changes no file."""
    before = {path: path.stat().st_mtime_ns for path in run.out.rglob("*")}
    assert run.train(*more) == 1
    assert {path: path.stat().st_mtime_ns for path in run.out.rglob("*")} == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    "change",
    [
        "--steps 11",
        "--seed 1",
        "--lr 0.001",
        "--min-lr 0.0",
        "--lr-warmup-iters 1",
        "--lr-decay-style linear",
        "--weight-decay 0.0",
        "--adam-beta1 0.8",
        "--adam-beta2 0.8",
        "--clip-grad 0.5",
        "--seq-length 16",
        "--micro-batch-size 2",
        "--global-batch-size 4",
        "--split 90,10",
        "--use-distributed-optimizer",
        "--preset 800m",
        "--pretrained-checkpoint elsewhere",
        "--hidden-size 64",
    ],
)
def test_a_flag_that_would_change_the_run_is_named(halfway, capsys, change):
    assert f"{change.split()[0]} is " in refusal(halfway, capsys, "--load", halfway.out, *change.split())


def test_other_data_and_a_second_process_are_refused(halfway, text, tmp_path, capsys):
    assert f"--load {halfway.out}" in refusal(halfway, capsys)
    load = ["--load", halfway.out]
    (tmp_path / "edited.txt").write_bytes(text.read_bytes().replace(b"the", b"teh", 1))
    assert "edited.txt gives" in refusal(halfway, capsys, *load, "--data", tmp_path / "edited.txt")
    assert "document(s)" in refusal(halfway, capsys, *load, "--document-separator", "")
    (halfway.out / "iter_0000005").rename(tmp_path / "aside")
    with claim(halfway.out, None):
        (tmp_path / "aside").rename(halfway.out / "iter_0000005")
        assert "in use by another run" in refusal(halfway, capsys, *load)


@pytest.mark.parametrize(("metadata", "message"), [(None, "resume it on 1 rank"), ({"pieces": "[]"}, "lacks a part")])
def test_state_that_cannot_move_to_another_layout_is_named(halfway, capsys, metadata, message):
    folder = halfway.out / "iter_0000005"
    state, record = folder / "training_state_0.safetensors", folder / "training_state.json"
    safetensors.torch.save_file(safetensors.torch.load(state.read_bytes()), state, metadata)
    record.write_text(record.read_text().replace('"--sequence-parallel": false', '"--sequence-parallel": true'))
    assert message in refusal(halfway, capsys, "--load", halfway.out)


@pytest.mark.parametrize("name", ["training_state_0.safetensors", "training_state.json"])
def test_damaged_training_state_is_named_and_does_not_keep_llm_from_the_weights(halfway, capsys, name):
    os.truncate(halfway.out / "iter_0000005" / name, 100)
    assert name in refusal(halfway, capsys, "--load", halfway.out)
    assert len(LLM(halfway.out, max_requests=1).generate(["a"], SamplingParams(max_tokens=1))[0].token_ids) == 1
