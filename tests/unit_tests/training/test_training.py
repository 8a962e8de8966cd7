import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_gdp.data.command import PrepareData
from megatron_gdp.models import build_model, load_checkpoint, preset
from megatron_gdp.ops.batch import Batch
from megatron_gdp.training.arguments import Arguments
from megatron_gdp.training.batches import MicroBatch
from megatron_gdp.training.ranks import join_job
from megatron_gdp.training.trainer import Trainer

TOKENIZER = Path(__file__).parents[2] / "fixtures/tokenizer.json"
HYBRID = dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M-*-", qk_layernorm=True)


def test_a_run_learns_reports_and_saves(new_run, capsys, device):
    run = new_run(40, "--lr", 0.005, "--eval-interval", 30, "--eval-iters", 14, "--save-interval", 30)
    assert run.train() == 0
    record = run.summary
    # Any change of rounding moves the validation loss of so short a run by about 0.05.
    assert max(record["train"][-1]["loss"] + 0.1, record["validation"][-1]["loss"]) < record["unigram_entropy"]
    assert [entry["step"] for entry in record["validation"]] == [30, 40] and len(record["train"]) == 4
    assert (record["steps"], record["checkpoint"]) == (40, "iter_0000040")
    assert sorted(os.listdir(run.out)) == [".lock", "iter_0000030", "iter_0000040", "summary.json", "tensorboard"]
    printed = capsys.readouterr().out
    assert "step 40/40" in printed and "tokens/s" in printed and "\x1b" not in printed

    curves = EventAccumulator(str(run.out / "tensorboard")).Reload()
    rates = [event.value for event in curves.Scalars("train/learning_rate")]
    assert [rates[0], rates[1], rates[20], rates[39]] == pytest.approx([0.0025, 0.005, 0.00275, 0.0005])
    assert curves.Scalars("validation/loss")[-1].value == pytest.approx(record["validation"][-1]["loss"])

    model, tokenizer = load_checkpoint(run.out)
    ids = torch.tensor([tokenizer.encode("the statement is the expression")], device=device)
    assert model(ids[:, :-1], labels=ids[:, 1:]).mean() < record["unigram_entropy"] - 0.3


def test_text_and_its_prepared_dataset_give_the_same_bits_and_compile_nothing(new_run, text, tmp_path):
    assert PrepareData(inputs=(text,), out=tmp_path, tokenizer_model=str(TOKENIZER), eos_token="</s>").run() == 0
    from_text, prepared = (new_run(3, "--global-batch-size", 8, "--clip-grad", 0.1) for _ in range(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert from_text.train("--tokenizer-model", TOKENIZER, "--eos-token", "</s>") == 0
        assert prepared.train("--data", tmp_path) == 0
    from_text.assert_same_bits(prepared)
    assert load_checkpoint(prepared.out)[1].eos_id == 1


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_takes_the_mean_gradient_and_spares_vectors_weight_decay(device, tied):
    config = dataclasses.replace(HYBRID, share_embeddings_and_output_weights=tied)
    arguments = Arguments(data=Path(), out=Path(), steps=2, micro_batch_size=1, global_batch_size=2, clip_grad=0.0)
    tokens, labels = torch.randint(256, (2, 2, 24))
    labels[0, 8:] = -100
    plain = build_model(config)
    loss = -plain.logprobs(tokens.flatten().to(device), labels.flatten().to(device), Batch.uniform(2, 24, device))
    (loss.sum() / 32).backward()
    with join_job() as groups:
        model = build_model(config, groups=groups)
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


def test_nothing_crosses_a_packed_boundary_forward_or_backward(device):
    """Only the middle document has targets, so its neighbours may change no loss and no gradient."""
    arguments = Arguments(data=Path(), out=Path(), steps=2, micro_batch_size=1)
    tokens, labels = torch.randint(256, (2, 1, 100))
    labels[:, :21] = labels[:, 90:] = -100
    others = torch.where(labels == -100, 255 - tokens, tokens)

    def step(ids, offsets):
        model = build_model(HYBRID, groups=groups)
        batch = MicroBatch(ids, labels, torch.tensor(offsets))
        loss = Trainer(model, arguments, arguments.schedule(1)).step(iter([batch])).loss
        return loss, torch.cat([parameter.main_grad.flatten() for parameter in model.parameters()])

    with join_job() as groups:
        (loss, gradient), (other_loss, other_gradient) = (step(ids, [0, 21, 90, 100]) for ids in (tokens, others))
        assert loss == other_loss and torch.equal(gradient, other_gradient)
        assert step(tokens, [0, 100])[0] != step(others, [0, 100])[0]


@pytest.mark.parametrize(("before", "message"), [(True, "training loss"), (False, "largest weight")])
def test_a_non_finite_step_stops_the_run_and_keeps_the_good_checkpoint(new_run, monkeypatch, capsys, before, message):
    step = Trainer.step

    def diverging(self, batches):
        result = None if before else step(self, batches)
        if self.scheduler.num_steps == (1 if before else 2):
            self.model.module.output_weight.data[0, 0] = torch.nan
        return result or step(self, batches)

    monkeypatch.setattr(Trainer, "step", diverging)
    run = new_run(3, "--save-interval", 1)
    assert run.train() == 1
    assert f"{message} is nan at step 2" in capsys.readouterr().err
    assert run.checkpoints == [1] and run.summary["checkpoint"] == "iter_0000001"
    assert load_checkpoint(run.out)[0].output_weight.isfinite().all()


def test_a_megatron_dataset_with_its_tokenizer(new_run, tmp_path, capsys):
    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), np.uint16)
    for length in (50, 7, 90):
        builder.add_document(np.arange(265 - length, 265), [length])
    builder.finalize(str(tmp_path / "data.idx"))
    run = new_run(1, "--data", tmp_path / "data", "--split", "100,0")
    assert run.train() == 1
    assert "token id 256" in capsys.readouterr().err and not run.out.exists()
    assert run.train("--tokenizer-model", TOKENIZER, "--eos-token", "</s>") == 0
    model, tokenizer = load_checkpoint(run.out)
    assert model.model_config == dataclasses.replace(preset("tiny"), vocab_size=265) and tokenizer.eos_id == 1
    assert run.summary["validation"] == []
    assert run.train("--vocab-size", 265, "--out", tmp_path / "ids") == 0
    assert load_checkpoint(tmp_path / "ids")[1] is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--data", "missing.txt"], "missing.txt does not exist"),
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
        (["--eos-token", "</s>"], "--eos-token is '</s>'"),
        (["--hybrid-layer-pattern", "ME"], "hybrid_layer_pattern"),
        (["--load", "missing"], "no checkpoint of a run in missing"),
        (["--load", ".", "--out", "."], "already exists"),
        (["--pretrained-checkpoint", "."], "not a checkpoint"),
        (["--tensor-model-parallel-size", "2"], "--tensor-model-parallel-size is 2"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(new_run, tmp_path, monkeypatch, capsys, more, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("Too short.")
    assert new_run(5, "--out", "out").train(*more) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["empty.txt", "short.txt"]
