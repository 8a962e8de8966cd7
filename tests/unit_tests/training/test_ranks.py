"""Two gloo ranks. They share the CPU even where there is a GPU."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_gdp.models import ByteTokenizer, build_model, load_checkpoint, preset, save_checkpoint

FAULTS = Path(__file__).with_name("faults.py")
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(FAULTS.parents[3])}


@pytest.fixture(scope="module")
def launch():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, FAULTS], env=os.environ | ON_CPU, text=True, **pipes) as parent:

        def launch(run, *more, ranks=2, fault=None):
            print(json.dumps([ranks, fault, [*run.flags, *map(str, more)]]), file=parent.stdin, flush=True)
            return json.loads(parent.stdout.readline())

        yield launch


@pytest.fixture(scope="module", params=[[], ["--use-distributed-optimizer"]], ids=["copies", "shards"])
def flags(request, tmp_path_factory):
    """Fine-tuning of a model with every kind of layer and tied embeddings, two micro-batches a rank."""
    folder = tmp_path_factory.mktemp("hybrid")
    config = dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M*-", share_embeddings_and_output_weights=True)
    save_checkpoint(build_model(config), ByteTokenizer(), folder)
    sizes = ["--micro-batch-size", 1, "--global-batch-size", 4]
    return ["--pretrained-checkpoint", folder, *sizes, "--log-interval", 1, "--lr", 0.002, *request.param]


@pytest.fixture(scope="module")
def unbroken(new_run, launch, flags):
    run = new_run(10, *flags)
    assert launch(run) == [0, 0]
    return run


def test_two_ranks_train_heads_as_one_does_and_resume_exactly(new_run, launch, flags):
    heads = [*flags, "--drafters", "eagle", "dspark", "--unroll-steps", 2, "--dspark-block-size", 2]
    one, two, resumed = (new_run(2, *heads) for _ in range(3))
    assert launch(one, ranks=1) == [0] and launch(two, "--save-interval", 1) == [0, 0]
    assert two.losses == pytest.approx(one.losses, rel=1e-3)
    assert launch(resumed, "--load", two.out / "iter_0000001") == [0, 0]
    resumed.assert_same_bits(two)


def test_two_ranks_follow_one_rank(new_run, launch, flags, unbroken):
    """They sum gradients in another order."""
    one = new_run(10, *flags)
    assert launch(one, ranks=1) == [0]
    assert unbroken.losses == pytest.approx(one.losses, abs=2e-3)
    ours, theirs = (load_checkpoint(run.out)[0].output_weight.float() for run in (unbroken, one))
    assert (ours - theirs).norm() < 0.005 * theirs.norm()


def test_ten_steps_against_a_sigterm_a_nan_and_a_kill_in_a_save_on_one_rank(new_run, launch, flags, unbroken):
    run = new_run(10, *flags)
    load = ["--load", run.out]
    assert launch(run, *load, fault="sigterm@4") == [128 + signal.SIGTERM] * 2 and run.checkpoints == [4]
    assert launch(run, *load, "--save-interval", 1, fault="nan@5") == [1, 1] and run.checkpoints == [4]
    assert launch(run, *load, "--save-interval", 1, fault="kill-in-save@6")[1] == -signal.SIGKILL
    assert run.checkpoints == [4, 5]
    if "--use-distributed-optimizer" in flags:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [sys.executable, *torchrun, "-m", "megatron_gdp.training", *run.flags, *load]
        subprocess.run(command, env=os.environ | ON_CPU, check=True, timeout=600)
    else:
        assert launch(run, *load) == [0, 0]
    run.assert_same_bits(unbroken)
