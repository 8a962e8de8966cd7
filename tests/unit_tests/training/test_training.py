import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_gdp.models import build_model, load_checkpoint, preset
from megatron_gdp.ops.batch import Batch
from megatron_gdp.training.arguments import Arguments
from megatron_gdp.training.batches import MicroBatch
from megatron_gdp.training.command import main
from megatron_gdp.training.ranks import join_job
from megatron_gdp.training.trainer import Trainer

ROOT = Path(__file__).parents[3]
SMALL = ["--seq-length", "32", "--micro-batch-size", "4", "--eval-iters", "1"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(topics.values())[:40_000].replace("\n\n", "<|endoftext|>"), "utf-8")
    return path


def flags(data, out, steps, *more):
    return ["--data", str(data), "--out", str(out), "--steps", str(steps), *SMALL, *more]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def losses(out):
    return [entry["loss"] for kind in ("train", "validation") for entry in summary(out)[kind]]


def test_a_run_learns_reports_and_saves(text, tmp_path, capsys, device):
    assert main(flags(text, tmp_path, 40, "--lr", "0.005", "--eval-interval", "30", "--save-interval", "30")) == 0
    record = summary(tmp_path)
    assert max(record[kind][-1]["loss"] for kind in ("train", "validation")) < record["unigram_entropy"] - 0.1
    assert [entry["step"] for entry in record["validation"]] == [30, 40] and len(record["train"]) == 4
    assert (record["steps"], record["checkpoint"]) == (40, "iter_0000040")
    assert sorted(os.listdir(tmp_path)) == ["iter_0000030", "iter_0000040", "summary.json", "tensorboard"]
    printed = capsys.readouterr().out
    assert "step 40/40" in printed and "tokens/s" in printed and "\x1b" not in printed

    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rates = [event.value for event in curves.Scalars("train/learning_rate")]
    assert [rates[0], rates[1], rates[20], rates[39]] == pytest.approx([0.0025, 0.005, 0.00275, 0.0005])
    assert curves.Scalars("validation/loss")[-1].value == pytest.approx(record["validation"][-1]["loss"])

    model, tokenizer = load_checkpoint(tmp_path)
    ids = torch.tensor([tokenizer.encode("the statement is the expression")], device=device)
    assert model(ids[:, :-1], labels=ids[:, 1:]).mean() < record["unigram_entropy"] - 0.3


def test_two_runs_have_the_same_bits_and_compile_nothing(text, tmp_path):
    with torch.compiler.set_stance("fail_on_recompile"):
        for name in "ab":
            assert main(flags(text, tmp_path / name, 3, "--global-batch-size", "8", "--clip-grad", "0.1")) == 0
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    assert all(map(torch.equal, *(load_checkpoint(tmp_path / name)[0].parameters() for name in "ab")))


def test_two_ranks_follow_one_rank(text, tmp_path):
    """The ranks share the CPU even where there is a GPU, and sum gradients in another order than one rank does."""
    more = ["--global-batch-size", "16", "--log-interval", "1", "--lr", "0.002"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    subprocess.run(
        [sys.executable, *torchrun, "-m", "megatron_gdp.training", *flags(text, tmp_path / "two", 4, *more)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        check=True,
        timeout=600,
    )
    script = [sys.executable, "-m", "megatron_gdp.training", *flags(text, tmp_path / "one", 4, *more)]
    if torch.cuda.is_available():  # a GPU would draw other initial weights
        subprocess.run(script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT, check=True, timeout=600)
    else:
        assert main(script[3:]) == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-3)
    one, two = (load_checkpoint(tmp_path / name)[0].output_weight.float() for name in ("one", "two"))
    assert (one - two).norm() < 0.005 * one.norm()


def test_a_step_takes_the_mean_gradient_and_spares_vectors_weight_decay(device):
    arguments = Arguments(data=Path(), out=Path(), steps=2, micro_batch_size=1, global_batch_size=2, clip_grad=0.0)
    tokens, labels = torch.randint(256, (2, 2, 24))
    labels[0, 8:] = -100
    plain = build_model(preset("tiny"))
    loss = -plain.logprobs(tokens.flatten().to(device), labels.flatten().to(device), Batch.uniform(2, 24, device))
    (loss.sum() / 32).backward()
    with join_job() as groups:
        model = build_model(preset("tiny"), groups=groups)
        trainer = Trainer(model, arguments, arguments.schedule(1))
        result = trainer.step(MicroBatch(tokens[i, None], labels[i, None], torch.tensor([0, 24])) for i in range(2))
    assert result.loss == pytest.approx(loss.sum().item() / 32)
    assert result.gradient_norm == pytest.approx(
        float(torch.cat([p.grad.float().flatten() for p in plain.parameters()]).norm()), rel=0.01
    )
    for (name, parameter), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (parameter.main_grad - expected.grad).norm() < 0.03 * expected.grad.float().norm(), name
        assert not torch.equal(parameter, expected) or "norm" in name, name
    decays = {(p.dim() > 1, group["weight_decay"]) for group in trainer.optimizer.param_groups for p in group["params"]}
    assert decays == {(True, 0.1), (False, 0.0)}


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(text, tmp_path, monkeypatch, capsys):
    step = Trainer.step

    def diverging(self, batches):
        if self.scheduler.num_steps == 1:
            self.model.module.output_weight.data[0, 0] = torch.nan
        return step(self, batches)

    monkeypatch.setattr(Trainer, "step", diverging)
    assert main(flags(text, tmp_path, 3, "--save-interval", "1")) == 1
    assert "training loss is nan at step 2" in capsys.readouterr().err
    assert summary(tmp_path)["checkpoint"] == "iter_0000001"
    assert load_checkpoint(tmp_path)[0].output_weight.isfinite().all()


def test_a_megatron_dataset_with_its_tokenizer(tmp_path, capsys):
    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), np.uint16)
    for length in (50, 7, 90):
        builder.add_document(np.arange(265 - length, 265), [length])
    builder.finalize(str(tmp_path / "data.idx"))
    run = flags(tmp_path / "data", tmp_path / "out", 1, "--split", "100,0")
    assert main(run) == 1
    assert "token id 256" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert main([*run, "--tokenizer-model", str(ROOT / "tests/fixtures/tokenizer.json"), "--eos-token", "</s>"]) == 0
    model, tokenizer = load_checkpoint(tmp_path / "out")
    assert model.model_config == dataclasses.replace(preset("tiny"), vocab_size=265) and tokenizer.eos_id == 1
    assert summary(tmp_path / "out")["validation"] == []
    assert main([*run, "--vocab-size", "265", "--out", str(tmp_path / "ids")]) == 0
    assert load_checkpoint(tmp_path / "ids")[1] is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--data", "missing.txt"], "missing.txt is not a file"),
        (["--data", "missing.bin"], "missing.bin is missing"),
        (["--data", "empty.txt"], "too little text"),
        (["--data", "short.txt"], "too little text"),
        (["--out", "short.txt"], "already exists"),
        (["--out", "."], "already exists"),
        (["--steps", "0"], "--steps is 0"),
        (["--steps", "many"], "'many'"),
        (["--stpes", "3"], "--stpes"),
        (["--preset", "huge"], "'huge'"),
        (["--lr", "nan"], "--lr is nan"),
        (["--min-lr", "1"], "--min-lr is 1.0"),
        (["--lr-warmup-iters", "5"], "--lr-warmup-iters is 5"),
        (["--global-batch-size", "6"], "a multiple of 4"),
        (["--split", "most"], "--split is 'most'"),
        (["--split", "1000000,1"], "nothing to validate"),
        (["--encoding", "klingon"], "--encoding is 'klingon'"),
        (["--vocab-size", "100"], "--vocab-size is 100"),
        (["--tokenizer-model", "short.txt"], "not a Hugging Face tokenizer"),
        (["--hybrid-layer-pattern", "M*"], "attention"),
        (["--tensor-model-parallel-size", "2"], "--tensor-model-parallel-size is 2"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(text, tmp_path, monkeypatch, capsys, more, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("Too short.")
    assert main(flags(text, "out", 5, *more)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["empty.txt", "short.txt"]
