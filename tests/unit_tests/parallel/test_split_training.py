import contextlib
import dataclasses
import io
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_gdp.models import ByteTokenizer, build_model, load_checkpoint, preset, save_checkpoint
from megatron_gdp.models.shards import shards
from megatron_gdp.training import run, state
from megatron_gdp.training.command import main
from megatron_gdp.training.trainer import Trainer

TP, PP, CP = (f"--{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "context"))
SHARDED = "--use-distributed-optimizer"
KINDS = ("main", "exp_avg", "exp_avg_sq")


def train(flags):
    return main(list(map(str, flags)))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Two micro-batches a step, of a model with every kind of weight that ranks hold copies of."""
    heads = {"mamba_num_heads": 8, "mamba_num_groups": 4, "gdp_num_householder": 3, "num_query_groups": 4}
    copies = dict.fromkeys(
        ["share_embeddings_and_output_weights", "qk_layernorm", "norm_per_head", "shared_head_norm"], True
    )
    folder = tmp_path_factory.mktemp("start")
    model = build_model(dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M*-", **heads, **copies))
    save_checkpoint(model, ByteTokenizer(), folder)
    batches = ["--seq-length", 16, "--micro-batch-size", 2, "--global-batch-size", 4]
    return ["--pretrained-checkpoint", folder, *batches, "--log-interval", 1, "--lr", 0.002]


@pytest.fixture(scope="module")
def alone(new_run, on_ranks, flags):
    job = new_run(4, *flags)
    assert on_ranks(1, train, job.flags) == [0]
    return job


def assert_follows(job, alone):
    assert job.losses == pytest.approx(alone.losses, abs=3e-3)
    assert job.summary["parameters"] == alone.summary["parameters"]
    ours, theirs = (load_checkpoint(each.out)[0].state_dict() for each in (job, alone))
    for name, weight in theirs.items():
        assert weight is None or (ours[name] - weight).norm() < 0.02 * weight.norm(), name


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, [TP, 2, "--sequence-parallel"]), (2, [PP, 2]), (2, [CP, 2]), (4, [TP, 2, SHARDED])],
    ids=["sequence", "pipeline", "context", "tensor and data"],
)
def test_a_split_run_follows_one_rank_and_resumes_exactly(new_run, on_ranks, flags, alone, ranks, layout):
    unbroken, resumed = (new_run(4, *flags, *layout) for _ in range(2))
    assert on_ranks(ranks, train, [*unbroken.flags, "--save-interval", 3]) == [0] * ranks
    assert_follows(unbroken, alone)
    assert on_ranks(ranks, train, [*resumed.flags, "--load", unbroken.out / "iter_0000003"]) == [0] * ranks
    resumed.assert_same_bits(unbroken)


@pytest.mark.parametrize("optimizer", [[], [SHARDED]], ids=["copies", "shards"])
def test_a_run_moves_from_a_pipeline_to_other_ranks(new_run, on_ranks, flags, alone, optimizer):
    job = new_run(4, *flags, *optimizer)
    for ranks, layout in ((2, [PP, 2]), (2, []), (4, [TP, 2, CP, 2]), (1, [])):
        assert on_ranks(ranks, train, [*job.flags, *layout, "--load", job.out, "--exit-interval", 1]) == [0] * ranks
    assert_follows(job, alone)


@torch.no_grad()
def labelled(trainer):
    """Each row of each weight and of its optimizer state, with a number made of its key and its place in the whole."""
    model, tensors = trainer.model.module, state._optimizer_tensors(trainer)
    for name, shard in shards(model):
        rows = torch.arange(len(shard.data)) + shard.global_offset[0] + 1000 * sum(shard.key.encode())
        labels = rows.view(-1, *[1] * (shard.data.dim() - 1)).expand_as(shard.data).to(shard.data.device)
        first = shard.data.storage_offset() // shard.data[0].numel()
        if shard.dtype != torch.float32:  # such a weight is its own main copy
            yield shard.data.detach(), labels % 251
        for index, kind in enumerate(KINDS):
            yield tensors[f"{kind}.{name}"].detach()[first : first + len(rows)], labels + index / 4


def train_and_label(flags):
    def label(trainer):
        for weight in trainer.model.module.parameters():
            if not getattr(weight, "tensor_model_parallel", False):
                copies = [torch.empty_like(weight) for _ in range(2)]
                dist.all_gather(copies, weight.data)
                assert torch.equal(*copies)
        for tensor, labels in list(labelled(trainer)):
            tensor.copy_(labels)

    with mock.patch.object(Trainer, "check_weights", label):
        return train(flags)


def check_labels(flags):
    def check(loop, *_):
        return sum(not torch.equal(tensor.float(), labels.float()) for tensor, labels in labelled(loop.trainer))

    with mock.patch.object(run._Loop, "run", check):
        return train(flags)


def test_copies_stay_equal_for_20_steps_and_labelled_rows_reshard_with_their_moments(new_run, on_ranks, flags):
    job = new_run(21, *flags, "--global-batch-size", 2, "--split", "100,0")
    assert on_ranks(2, train_and_label, [*job.flags, TP, 2, "--exit-interval", 20]) == [0, 0]
    for ranks in (1, 4):
        assert on_ranks(ranks, check_labels, [*job.flags, TP, ranks, "--load", job.out]) == [0] * ranks


def refusal(flags):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert train(flags) == 1
    if dist.is_initialized():  # a rank that fails leaves this to its exit
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    return said.getvalue()


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new))


DAMAGES = {
    "damaged or incomplete": lambda folder: os.truncate(max(folder.glob("*.distcp")), 100),
    "format version 2": lambda folder: replace_in(folder / "megatron_gdp.json", 'version": 1', 'version": 2'),
    "no checkpoint of a run": lambda folder: [file.unlink() for file in folder.glob("*.json")],
    "training_state_1.safetensors is damaged": lambda folder: os.truncate(folder / "training_state_1.safetensors", 100),
}


def test_every_rank_names_a_truncated_newer_or_foreign_checkpoint(new_run, on_ranks, flags, tmp_path):
    first, second = (new_run(2, *flags, TP, 2) for _ in range(2))
    assert on_ranks(2, train, [*first.flags, "--exit-interval", 1]) == [0, 0]
    for number, (message, damage) in enumerate(DAMAGES.items()):
        damage(folder := shutil.copytree(first.out / "iter_0000001", tmp_path / str(number)))
        for said in on_ranks(2, refusal, [*second.flags, "--load", folder]):
            assert message in said
        assert not second.out.exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([TP, 3], "--tensor-model-parallel-size is 3, which needs a multiple of 3 ranks"),
        ([TP, 2, CP, 2], "mamba_num_groups is 2; expected a multiple of tensor_model_parallel_size=2 times context"),
        ([CP, 2, "--seq-length", 7, "--micro-batch-size", 1], "--seq-length is 7"),
        ([PP, 4, "--hybrid-layer-pattern", "M-"], "pipeline_model_parallel_size is 4; expected at most the 2 layers"),
        ([PP, 2, "--mtp-num-layers", 1], "mtp draft head"),
        (["--sequence-parallel"], "sequence_parallel is True"),
    ],
)
def test_a_bad_layout_is_refused_before_any_rank_waits(new_run, monkeypatch, capsys, more, message):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(run, "join_job", None)
    job = new_run(2, *more)
    assert job.train() == 1 and message in capsys.readouterr().err and not job.out.exists()
