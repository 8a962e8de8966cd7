"""examples/pretrain_gdp.py, and the checkpoints that Megatron-LM's own loop writes and reads."""

import dataclasses
import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.cli import main
from megatron_gdp.models import HuggingFaceTokenizer, build_model, load_checkpoint, preset, save_checkpoint
from megatron_gdp.models.megatron_lm.arguments import megatron_flags
from megatron_gdp.models.weight_files import read_index

ROOT = Path(__file__).parents[4]
TOKENIZER = ROOT / "tests" / "fixtures" / "tokenizer.json"
CONFIG = dataclasses.replace(
    preset("tiny"),
    hybrid_layer_pattern="M*-",
    vocab_size=200,
    max_position_embeddings=32,
    gdp_g_clamp_value=4.0,
    qk_layernorm=True,
    attention_output_gate=True,
    rotary_base=500.0,
    rotary_percent=0.5,
    layernorm_epsilon=1e-6,
    layernorm_zero_centered_gamma=True,
)
MODEL = [flag for flag in megatron_flags(CONFIG) if "padded" not in flag]
DATA = ["--mock-data", "--tokenizer-type=NullTokenizer", "--vocab-size=200"]
RUN = "--seq-length=32 --micro-batch-size=2 --lr=1e-2 --log-interval=1 --eval-iters=0 --eval-interval=9 --num-workers=0"


@pytest.fixture(scope="module")
def pretrain(tmp_path_factory):
    """Runs the example with these flags, and returns its losses as it printed them."""
    log = tmp_path_factory.mktemp("pretrain") / "log"
    alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    alone |= {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork
    command = [sys.executable, "-u", Path(__file__).with_name("forking.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | alone, **pipes) as server:

        def run(*flags):
            print(json.dumps([str(log), *RUN.split(), *map(str, flags)]), file=server.stdin, flush=True)
            status = next(line for line in server.stdout if line.startswith("status"))
            assert status == "status 0\n", log.read_text()[-3000:]
            return [float(loss) for loss in re.findall(r"lm loss: (\S+)", log.read_text())]

        yield run


@pytest.fixture(scope="module")
def trained(pretrain, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    pretrain(*MODEL, *DATA, "--make-vocab-size-divisible-by=8", "--train-iters=2", "--save", run, "--save-interval=2")
    return run


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained / "iter_0000002", tmp_path / "copy")


def load_tensor(folder, key="decoder.layers.0.mixer.A_log"):
    wanted = {key: torch.empty(read_index(folder).state_dict_metadata[key].size)}
    torch.distributed.checkpoint.load(wanted, checkpoint_id=folder, no_dist=True)
    return wanted[key]


def test_a_packed_moe_run_learns_and_resumes_to_the_same_weights(pretrain, tmp_path):
    flags = [*MODEL, *DATA, "--hybrid-layer-pattern=MEM-", "--num-experts=2", "--dataloader-inter-document-masking"]
    flags += ["--no-create-attention-mask-in-dataloader", "--use-distributed-optimizer", "--train-iters=4"]
    losses = pretrain(*flags, "--save", tmp_path / "whole", "--save-interval=2")
    assert len(losses) == 4 and min(losses[2:]) < losses[0] - 0.1
    resumed = ["--load", tmp_path / "whole", "--ckpt-step=2", "--save", tmp_path / "resumed", "--save-interval=2"]
    assert pretrain(*flags, *resumed) == losses[2:]
    first, second = (load_tensor(tmp_path / run / "iter_0000004") for run in ("whole", "resumed"))
    assert torch.equal(first, second)
    assert (
        "decoder.layers.1.pre_mlp_layernorm.weight" in read_index(tmp_path / "whole/iter_0000004").state_dict_metadata
    )
    with pytest.raises(ValueError, match="'E' .MoE."):
        load_checkpoint(tmp_path / "whole")


def test_optimizer_state_in_another_order_is_refused(pretrain, tmp_path):
    flags = [*MODEL, *DATA, "--use-distributed-optimizer", "--train-iters=2"]
    pretrain(*flags, "--save", tmp_path, "--save-interval=1")
    flags += ["--load", tmp_path, "--ckpt-step=1", "--spec", "tests.unit_tests.models.megatron_lm.reordered", "spec"]
    with pytest.raises(AssertionError, match="saved under another --spec"):
        pretrain(*flags)
    assert len(pretrain(*flags, "--no-load-optim")) == 1


def test_llm_opens_the_run_at_its_tracked_step(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "iter_0000003").mkdir()
    llm = LLM(run, max_requests=1)
    assert llm.model.model_config == CONFIG and llm.tokenizer is None
    stored = load_tensor(run / "iter_0000002", "output_layer.weight")
    assert len(stored) == 200 and torch.equal(llm.model.output_weight[:200].float().cpu(), stored)
    assert not llm.model.output_weight[200:].any()
    assert len(llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2))[0].token_ids) == 2


@pytest.mark.parametrize("to", ["megatron-lm", "megatron-lm-local"])
def test_there_and_back_through_convert_and_megatron_lm(pretrain, tmp_path, capsys, to):
    tokenizer = HuggingFaceTokenizer.load(TOKENIZER, "</s>")
    model = build_model(dataclasses.replace(CONFIG, vocab_size=tokenizer.vocab_size))
    save_checkpoint(model, tokenizer, tmp_path / "ours")
    assert main(["convert", str(tmp_path / "ours"), str(tmp_path / "export"), "--to", to]) == 0
    flags = (tmp_path / "export" / "flags.txt").read_text().split()
    flags += ["--mock-data", "--tokenizer-type=HuggingFaceTokenizer", "--tokenizer-model", tmp_path / "tokenizer"]
    (tmp_path / "tokenizer").mkdir()
    shutil.copy(TOKENIZER, tmp_path / "tokenizer")
    (tmp_path / "tokenizer" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    unchanged = ["--train-iters=1", "--lr=0", "--save", tmp_path / "theirs", "--save-interval=1"]
    pretrain(*flags, "--pretrained-checkpoint", tmp_path / "export", *unchanged)
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "back")]) == 0
    said = r"the Megatron-LM checkpoint.*flags.txt.*the megatron-gdp checkpoint.*without the state of its optimizer"
    assert re.search(said, capsys.readouterr().out, re.DOTALL)
    back, rebuilt = load_checkpoint(tmp_path / "back")
    assert back.model_config == model.model_config
    assert all(map(torch.equal, back.parameters(), model.parameters()))
    assert (rebuilt.eos_id, rebuilt.encode("ab é")) == (tokenizer.eos_id, tokenizer.encode("ab é"))


def change_state(folder, version=3.1, **changes):
    """Point the checkpoint's common state at a changed copy."""
    index = read_index(folder)
    [place] = (place for key, place in index.storage_data.items() if key.fqn.startswith("common_state"))
    stored = (folder / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
    [state] = torch.load(io.BytesIO(stored), weights_only=True)
    vars(state["args"]).update(changes)
    torch.save([state | {"checkpoint_version": version}], folder / "state")
    place.relative_path, place.offset, place.length = "state", 0, (folder / "state").stat().st_size
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4.0}, "checkpoint_version 4.0"),
        ({"hybrid_layer_pattern": None}, "no hybrid_layer_pattern"),
        ({"spec": None}, "Mamba's"),
        ({"swiglu": False, "window_size": (8, 0)}, r"swiglu=False \(expected True\), window_size=\(8, 0\)"),
        ({"position_embedding_type": "yarn"}, "position_embedding_type is 'yarn'"),
        ({"enable_mhc_connections": True}, "mhc_norm_eps_inside_sqrt=False"),
        ({"hybrid_layer_pattern": "M*-/M-"}, "MTP block 'M-'"),
        ({"vocab_size": 300}, r"has shape \[200, 128\]"),
    ],
)
def test_arguments_that_we_cannot_follow_are_named(copy, changes, message):
    change_state(copy, **changes)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer_type": "TikTokenizer", "hybrid_layer_pattern": "M|*-"}, "TikTokenizer.*token ids"),
        ({"spec": ["mine", "spec"]}, "--spec mine spec"),
        ({"bf16": False}, "rounded to bfloat16"),
    ],
)
def test_what_is_lost_or_assumed_is_said(copy, changes, message):
    change_state(copy, **changes)
    with pytest.warns(UserWarning, match=message):
        model, tokenizer = load_checkpoint(copy)
    assert model.model_config == CONFIG and tokenizer is None


def test_arguments_in_an_older_common_pt_are_found(copy):
    change_state(copy)
    torch.save(torch.load(copy / "state", weights_only=True)[0], copy / "common.pt")
    index = read_index(copy)
    index.storage_data = {key: place for key, place in index.storage_data.items() if place.relative_path != "state"}
    (copy / ".metadata").write_bytes(pickle.dumps(index))
    assert load_checkpoint(copy)[0].model_config == CONFIG
    (copy / "common.pt").unlink()
    with pytest.raises(ValueError, match="neither Megatron-LM's arguments nor a megatron_gdp.json"):
        load_checkpoint(copy)


def test_stored_arguments_run_no_code(copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    change_state(copy, hook=MakesAFolder())
    with pytest.raises(ValueError, match="os.makedirs, which is not safe"):
        load_checkpoint(copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "__0_0.distcp", 1000), "damaged or incomplete"),
        (lambda folder: os.truncate(folder / ".metadata", 1000), ".metadata cannot be read"),
        (lambda folder: (folder / "metadata.json").unlink(), "unfinished"),
        (lambda folder: (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "'zarr'"),
        (lambda folder: (folder / "mp_rank_00").mkdir(), "--ckpt-format torch_dist"),
        (lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text("7"), "'7', which is not there"),
    ],
)
def test_a_damaged_or_foreign_folder_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(copy)


def test_the_command_in_the_manual(pretrain, tmp_path):
    page = (ROOT / "docs/megatron.md").read_text("utf-8").replace("\\\n", "")
    [flags] = re.findall(r"(?m)^torchrun .* examples/pretrain_gdp.py (.*)", page)
    assert len(pretrain(*shlex.split(flags), "--train-iters=2", f"--save={tmp_path}")) == 2
