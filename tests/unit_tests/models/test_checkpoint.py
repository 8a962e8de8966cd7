import dataclasses
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

from megatron_gdp.models import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    build_model,
    checkpoint,
    load_checkpoint,
    preset,
    save_checkpoint,
)
from megatron_gdp.models.groups import distributed

FIXTURES = Path(__file__).parents[2] / "fixtures"
TINY = preset("tiny")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "checkpoint_v1", tmp_path / "stored")


def test_a_version_1_checkpoint_still_opens_and_knows_its_sentence():
    model, tokenizer = load_checkpoint(FIXTURES / "checkpoint_v1")
    ids = tokenizer.encode("the quick brown fox jumps over the lazy dog")
    predicted = model.cpu()(torch.tensor([ids]))[0].argmax(1).tolist()
    assert tokenizer.decode(predicted[4:-1]) == "uick brown fox jumps over the lazy dog"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": False, "convolution": False, "dtype": "float16"},
        {"hybrid_layer_pattern": "*M", "share_embeddings_and_output_weights": True, "shared_head_norm": True},
    ],
)
def test_everything_comes_back(tmp_path, device, options):
    config = dataclasses.replace(TINY, vocab_size=265, gdp_g_clamp_value=3.0, norm_per_head=True, **options)
    model, tokenizer = build_model(config), HuggingFaceTokenizer.load(FIXTURES / "tokenizer.json", "</s>")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(2.7) if name.endswith("A_log") else parameter.normal_()
    save_checkpoint(model, tokenizer, tmp_path / "new" / "model")
    loaded, loaded_tokenizer = load_checkpoint(tmp_path / "new" / "model")
    assert loaded.model_config == config and loaded.output_weight.device == device
    for (name, saved), got in zip(model.named_parameters(), loaded.parameters(), strict=True):
        assert got.dtype == saved.dtype and torch.equal(got, saved), name
        assert not name.endswith("A_log") or got[0].item() == pytest.approx(2.7, rel=1e-7)
    assert (loaded_tokenizer.eos_id, loaded_tokenizer.encode("ab é")) == (1, tokenizer.encode("ab é"))
    assert os.listdir(tmp_path / "new") == ["model"] and not torch.distributed.is_initialized()


def test_megatron_reads_the_blocks_under_its_own_keys(tmp_path):
    model = build_model(dataclasses.replace(TINY, hybrid_layer_pattern="M-*", gdp_num_householder=2, qk_layernorm=True))
    save_checkpoint(model, ByteTokenizer(), tmp_path)
    with distributed():
        tensors = dist_checkpointing.load_plain_tensors(str(tmp_path))
    mixer, mlp, conv = "decoder.layers.0.mixer.", "decoder.layers.1.mlp.", ["V0", "V1", "K0", "K1", "Q"]
    attention = "decoder.layers.2.self_attention."
    blocks = {"in_proj": ["z", *conv, "b0", "b1", "a"], "conv1d": conv}
    for name, parts in blocks.items():
        joined = torch.cat([tensors.pop(f"{mixer}{name}.weight.{part}") for part in parts])
        assert torch.equal(joined.cpu(), model.get_parameter(f"{mixer}{name}.weight").cpu())
    assert {key for key, value in tensors.items() if torch.is_tensor(value)} == {
        *(mixer + key for key in ("A_log", "dt_bias", "norm.weight", "out_proj.weight", "in_proj.layer_norm_weight")),
        *(mlp + key for key in ("linear_fc1.weight", "linear_fc2.weight", "linear_fc1.layer_norm_weight")),
        *(f"{attention}{key}.weight" for key in ("linear_qkv", "linear_proj", "q_layernorm", "k_layernorm")),
        f"{attention}linear_qkv.layer_norm_weight",
        *("embedding.word_embeddings.weight", "decoder.final_norm.weight", "output_layer.weight"),
    }


def test_a_run_opens_at_its_latest_whole_checkpoint(tmp_path):
    for step in (9, 10):
        save_checkpoint(build_model(TINY, seed=step), ByteTokenizer(), checkpoint.step_folder(tmp_path, step))
    (tmp_path / ".iter_0000011.0123abcd.partial").mkdir()
    assert torch.equal(load_checkpoint(tmp_path)[0].output_weight, build_model(TINY, seed=10).output_weight)


def test_saving_never_overwrites(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="already exists"):
            save_checkpoint(build_model(TINY), ByteTokenizer(), target)
    assert os.listdir(tmp_path) == ["notes.txt"] and (tmp_path / "notes.txt").read_text() == "mine"


def test_saving_through_a_link_to_an_empty_folder(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    save_checkpoint(build_model(TINY), None, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and load_checkpoint(tmp_path / "disk")[1] is None


def test_an_interrupted_save_leaves_nothing(tmp_path, monkeypatch):
    write_weights = checkpoint.write_weights

    def interrupted(model, folder):
        write_weights(model, folder)
        assert not (tmp_path / "model").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "write_weights", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(build_model(TINY), ByteTokenizer(), tmp_path / "model")
    assert os.listdir(tmp_path) == []


def test_what_is_no_checkpoint_is_named(tmp_path):
    with pytest.raises(ValueError, match="missing does not exist"):
        load_checkpoint(tmp_path / "missing")
    with pytest.raises(ValueError, match="is not a folder"):
        load_checkpoint(FIXTURES / "tokenizer.json")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("changes", "model_changes", "message"),
    [
        ({"format_version": 2}, {}, "format version 2"),
        ({"tokenizer": {"type": "tiktoken"}}, {}, "tiktoken"),
        ({}, {"window_size": 128}, "window_size"),
        ({}, {"hidden_size": 32}, r"has shape \[256, 16\]; expected \[256, 32\]"),
        ({}, {"hybrid_layer_pattern": "M--"}, "no tensor decoder.layers.2"),
        ({}, {"hybrid_layer_pattern": "M"}, "no place for the tensor decoder.layers.1"),
    ],
)
def test_a_description_that_does_not_fit_is_named(stored, changes, model_changes, message):
    description = json.loads((stored / "megatron_gdp.json").read_text()) | changes
    description["model"] |= model_changes
    (stored / "megatron_gdp.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(stored)


@pytest.mark.parametrize(
    ("file", "message"),
    [("megatron_gdp.json", "malformed"), (".metadata", "cannot be read"), ("__0_0.distcp", "damaged or incomplete")],
)
def test_a_truncated_file_is_named(stored, file, message):
    os.truncate(stored / file, (stored / file).stat().st_size // 2)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(stored)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code_from_the_files(stored, tmp_path):
    marker, reader = tmp_path / "ran", dcp.FileSystemReader(stored)
    metadata = reader.read_metadata()
    torch.save(MakesAFolder(marker), stored / "object")

    def point_at_the_object(keys):
        for index, place in metadata.storage_data.items():
            if index.fqn in keys:
                place.relative_path, place.offset, place.length = "object", 0, (stored / "object").stat().st_size
        (stored / ".metadata").write_bytes(pickle.dumps(metadata))

    entries = metadata.state_dict_metadata
    point_at_the_object([key for key, entry in entries.items() if isinstance(entry, dcp.BytesStorageMetadata)])
    load_checkpoint(stored)
    point_at_the_object(["output_layer.weight"])
    with pytest.raises(ValueError, match="damaged"):
        load_checkpoint(stored)
    entries["output_layer.weight"] = dcp.BytesStorageMetadata()
    point_at_the_object([])
    with pytest.raises(ValueError, match="no tensor output_layer.weight"):
        load_checkpoint(stored)
    (stored / ".metadata").write_bytes(pickle.dumps(MakesAFolder(marker)))
    with pytest.raises(ValueError, match="cannot be read"):
        load_checkpoint(stored)
    assert not marker.exists()
