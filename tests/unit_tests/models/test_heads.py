import dataclasses
import functools
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_gdp.layers import PassContext
from megatron_gdp.layers.drafts import DRAFTERS
from megatron_gdp.models import ModelConfig, build_model, load_checkpoint, preset, save_checkpoint
from megatron_gdp.ops import Batch

TINY = preset("tiny")


def with_every_head(config):
    return functools.reduce(ModelConfig.with_drafter, DRAFTERS, config)


@pytest.mark.parametrize("name", ["tiny", "tiny-mhc"])
@torch.no_grad()
def test_heads_change_neither_the_weights_nor_the_bits_of_the_target(name, device):
    plain, model = build_model(preset(name), 3), build_model(with_every_head(preset(name)), 3)
    assert all(torch.equal(weight, model.get_parameter(key)) for key, weight in plain.named_parameters())
    tokens, context = torch.randint(256, [20], device=device), PassContext(Batch.uniform(2, 10, device))
    expected = plain.hidden_states(tokens, context)
    for drafter in (None, *DRAFTERS):
        hidden, auxiliary, streams = model.features(tokens, context, drafter)
        assert torch.equal(hidden, expected)
        assert (auxiliary is not None) == (drafter in ("eagle", "dspark"))
        assert (streams is not None) == (drafter == "mtp" and name == "tiny-mhc")
    numbers = [layer.layer_number for drafter in DRAFTERS for layer in model.draft_head(drafter).attentions()]
    assert len(set(numbers)) == len(numbers) == 4 and min(numbers) > len(model.decoder.layers)


@pytest.mark.parametrize(
    ("name", "own", "inner"),
    [
        ("tiny", ["eh_proj.weight"], ""),
        ("tiny-mhc", ["e_proj.weight", "h_proj.weight", "hc_head_fn", "hc_head_base", "hc_head_scale"], "inner_layer."),
    ],
)
def test_heads_are_saved_and_mtp_has_megatrons_keys(name, own, inner, tmp_path):
    model = build_model(with_every_head(preset(name)))
    save_checkpoint(model, None, tmp_path)
    loaded, _ = load_checkpoint(tmp_path)
    assert loaded.model_config == model.model_config
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), loaded.parameters(), strict=True))
    attention, mlp = (f"mtp_model_layer.layers.{index}.{inner}" for index in (0, 1))
    expected = ["enorm.weight", "hnorm.weight", "final_layernorm.weight", *own]
    expected += [
        f"{attention}self_attention.linear_{end}" for end in ("qkv.layer_norm_weight", "qkv.weight", "proj.weight")
    ]
    expected += [f"{mlp}mlp.linear_{end}" for end in ("fc1.layer_norm_weight", "fc1.weight", "fc2.weight")]
    stored = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    found = {key for key in stored if key.startswith("mtp.") and "hyper_connection" not in key}
    assert found == {f"mtp.layers.0.{key}" for key in expected}

    description = json.loads((tmp_path / "megatron_gdp.json").read_text())
    description["model"]["eagle_taps"] = None
    (tmp_path / "megatron_gdp.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match="no place for the tensor eagle"):
        load_checkpoint(tmp_path)


def test_a_missing_head_is_an_error_that_says_how_to_train_it():
    model = build_model(TINY)
    for name in DRAFTERS:
        with pytest.raises(ValueError, match=f"--pretrained-checkpoint MODEL --drafters {name}"):
            model.draft_head(name)
    with pytest.raises(ValueError, match="drafter is 'decoder'"):
        model.draft_head("decoder")


def test_megatrons_pattern_names_the_depths():
    assert dataclasses.replace(TINY, hybrid_layer_pattern="M-M-*-/*-/*-") == dataclasses.replace(TINY, mtp_num_layers=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hybrid_layer_pattern": "M-*-/M-"}, "the MTP block 'M-'"),
        ({"hybrid_layer_pattern": "M-*-/*-", "mtp_num_layers": 2}, "mtp_num_layers is 2; expected 1"),
        ({"hybrid_layer_pattern": "M-", "kv_channels": None, "mtp_num_layers": 1}, "mtp head .* need kv_channels"),
        ({"eagle_taps": (1, 6)}, r"eagle_taps is \(1, 6\); expected layer numbers from 0 to 5"),
        ({"eagle_taps": (3, 1)}, "rising order"),
        ({"dspark_taps": ()}, "dspark_taps is"),
        ({"dspark_taps": (1,)}, "needs dspark_num_layers"),
        ({"dspark_block_size": 9}, "dspark_block_size is 9; expected 1 to 8"),
    ],
)
def test_a_head_that_cannot_be_built_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(TINY, **fields)
