import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.layers import PassContext
from megatron_gdp.models import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    ModelConfig,
    build_model,
    convert_checkpoint,
    load_checkpoint,
    preset,
    save_checkpoint,
    save_huggingface,
)
from megatron_gdp.models.huggingface import folder as huggingface_folder
from megatron_gdp.ops import Batch

TOKENIZER = Path(__file__).parents[2] / "fixtures/tokenizer.json"
MODEL_TYPES = ["llama", "mistral", "qwen3", "qwen3_5_text", "qwen3_5"]
LLAMA = ModelConfig(
    "*-", 265, 64, 96, num_attention_heads=2, num_query_groups=1, kv_channels=32, position_embedding_type="rope"
)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def same_bytes(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def same_weights(a, b):
    return all(same_bytes(*pair) for pair in zip(a.parameters(), b.parameters(), strict=True))


@pytest.fixture
def edited(saved, tmp_path):
    """A copy of a saved model in one file, with other settings and tensors. A tensor of None is removed."""

    def edit(model_type, settings=None, tensors=None):
        folder = tmp_path / "edited"
        folder.mkdir()
        config = json.loads((saved[model_type] / "config.json").read_text()) | (settings or {})
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        weights = tensors_in(saved[model_type]) | (tensors or {})
        save_file({name: value for name, value in weights.items() if value is not None}, folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logprobs_are_as_close_to_fp32_as_transformers_own_bf16(saved, logprob_errors, model_type):
    model, tokenizer = load_checkpoint(saved[model_type])
    ours, theirs = logprob_errors(model, saved[model_type], torch.randint(300, (16, 201)))
    assert tokenizer is None and ours <= theirs < 0.05


def test_qwen3_5_generates_with_the_bits_of_its_training_forward(saved):
    llm, prompt = LLM(saved["qwen3_5"], max_requests=1, max_context=128), torch.randint(300, [60]).tolist()
    [done] = llm.generate([prompt], SamplingParams(max_tokens=8, seed=1))
    assert llm.score([prompt + done.token_ids])[0][59:].tolist() == done.logprobs


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_converting_there_and_back_keeps_every_byte(saved, tmp_path, model_type):
    assert convert_checkpoint(saved[model_type], tmp_path / "ours") == "megatron-gdp"
    assert convert_checkpoint(tmp_path / "ours", tmp_path / "back") == "Hugging Face"
    text = {
        name.replace("language_model.", ""): tensor
        for name, tensor in tensors_in(saved[model_type]).items()
        if "visual" not in name
    }
    back = tensors_in(tmp_path / "back")
    assert back.keys() == text.keys() and all(same_bytes(back[name], text[name]) for name in text)
    if model_type != "qwen3_5":
        assert json.loads((tmp_path / "back/config.json").read_text()) == json.loads(
            (saved[model_type] / "config.json").read_text()
        )
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(report.values())
    assert (tmp_path / "back/model.safetensors").stat().st_mode == (tmp_path / "back/config.json").stat().st_mode


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_5_text"])
def test_transformers_runs_a_model_that_we_built(saved, tmp_path, logprob_errors, model_type):
    config = dataclasses.replace(load_checkpoint(saved[model_type])[0].model_config, vocab_size=256)
    model = build_model(config, seed=3)
    save_huggingface(model, ByteTokenizer(), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type
    ours, theirs = logprob_errors(model, tmp_path, torch.randint(256, (16, 101)))
    assert ours <= theirs
    loaded, tokenizer = load_checkpoint(tmp_path)
    assert loaded.model_config == config and same_weights(loaded, model)
    for coder in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert coder.encode(" é\n") == list(" é\n".encode()) and coder.decode(list(" é\n".encode())) == " é\n"


def test_a_trained_decay_stays_in_fp32(saved, tmp_path):
    model, _ = load_checkpoint(saved["qwen3_5_text"])
    model.decoder.layers[0].mixer.A_log.data.fill_(2.7)
    save_checkpoint(model, None, tmp_path / "ours")
    convert_checkpoint(tmp_path / "ours", tmp_path / "export")
    assert same_bytes(tensors_in(tmp_path / "export")["model.layers.0.linear_attn.A_log"], torch.full([4], 2.7))
    assert same_weights(load_checkpoint(tmp_path / "export")[0], model)


def test_the_tokenizer_and_its_end_tokens_survive_both_conversions(edited, tmp_path):
    source = edited("llama", {"eos_token_id": [5, 6]})
    shutil.copy(TOKENIZER, source)
    (source / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (source / "generation_config.json").write_text('{"eos_token_id": 7}')
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    convert_checkpoint(source, tmp_path / "ours")
    convert_checkpoint(tmp_path / "ours", tmp_path / "back")
    for folder in (source, tmp_path / "ours", tmp_path / "back"):
        _, tokenizer = load_checkpoint(folder)
        assert (tokenizer.eos_id, tokenizer.eos_ids) == (1, {1, 5, 6, 7})
        assert tokenizer.chat_prompt([{"role": "user", "content": "ab"}]) == [8, 1]
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"):
        assert (tmp_path / "back" / name).read_bytes() == (source / name).read_bytes()


def test_an_export_names_an_end_token_that_no_file_did(tmp_path):
    save_huggingface(build_model(LLAMA), HuggingFaceTokenizer.load(TOKENIZER, "</s>"), tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id == 1
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [1]


def test_a_published_qwen_loads_without_its_vision_weights_or_the_draft_head_that_it_lacks(saved, edited):
    text = json.loads((saved["qwen3_5"] / "config.json").read_text())["text_config"]
    text |= {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    folder = edited("qwen3_5", {"text_config": text | {"mamba_ssm_dtype": "float32"}})
    assert any("visual" in name for name in tensors_in(folder))
    assert same_weights(load_checkpoint(folder)[0], load_checkpoint(saved["qwen3_5"])[0])


@pytest.fixture
def mtp_tensors(saved):
    """Under Qwen3.5's names. Its block is a layer of full attention, here a copy of the model's."""
    layer = "model.layers.3."
    stored = tensors_in(saved["qwen3_5_text"])
    block = {key.replace(layer, "mtp.layers.0."): value for key, value in stored.items() if key.startswith(layer)}
    norms = {
        f"mtp.{name}.weight": torch.rand(128) - 0.5 for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    return {
        key: value.bfloat16() for key, value in (block | norms | {"mtp.fc.weight": torch.randn(128, 256) / 16}).items()
    }


@torch.no_grad()
def test_the_mtp_head_of_qwen3_5_computes_what_transformers_own_layer_does(saved, edited, mtp_tensors, device):
    model, _ = load_checkpoint(edited("qwen3_5_text", {"mtp_num_hidden_layers": 1}, mtp_tensors))
    embedded, state = torch.randn(2, 40, 128).bfloat16()
    ours = model.mtp(embedded.to(device), state.to(device), PassContext(Batch.uniform(1, 40, device)))

    def norm(x, name):
        return torch.rms_norm(x.float(), [128], 1 + mtp_tensors[f"mtp.{name}.weight"].float(), 1e-6)

    peer = transformers.AutoModelForCausalLM.from_pretrained(saved["qwen3_5_text"], dtype=torch.float32).model
    x = torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(state, "pre_fc_norm_hidden")], 1)
    x = x[None] @ mtp_tensors["mtp.fc.weight"].float().T
    rotation = peer.rotary_emb(x, torch.arange(40).expand(3, 1, 40))
    theirs = norm(peer.layers[3](x, position_embeddings=rotation)[0], "norm")
    assert (ours.cpu() - theirs).norm() < 0.01 * theirs.norm()


def test_the_mtp_head_of_qwen3_5_returns_with_every_byte(edited, mtp_tensors, tmp_path):
    source = edited("qwen3_5_text", {"mtp_num_hidden_layers": 1}, mtp_tensors)
    convert_checkpoint(source, tmp_path / "ours")
    convert_checkpoint(tmp_path / "ours", tmp_path / "back")
    before, after = tensors_in(source), tensors_in(tmp_path / "back")
    assert before.keys() == after.keys() and all(same_bytes(before[name], after[name]) for name in before)
    assert load_checkpoint(tmp_path / "back")[0].model_config.drafters == ("mtp",)


def test_part_of_an_mtp_head_is_refused(edited, mtp_tensors):
    with pytest.raises(ValueError, match="no tensor mtp.norm.weight"):
        load_checkpoint(edited("qwen3_5_text", {"mtp_num_hidden_layers": 1}, mtp_tensors | {"mtp.norm.weight": None}))


def test_an_export_says_which_heads_it_leaves_out_and_refuses_hyper_connections(tmp_path):
    with pytest.warns(UserWarning, match="leaves out the draft head of mtp and eagle"):
        save_huggingface(build_model(LLAMA.with_drafter("mtp").with_drafter("eagle")), None, tmp_path / "heads")
    assert load_checkpoint(tmp_path / "heads")[0].model_config.drafters == ()
    with pytest.raises(ValueError, match="enable_mhc_connections=True"):
        save_huggingface(build_model(dataclasses.replace(LLAMA, enable_mhc_connections=True)), None, tmp_path / "mhc")


def test_an_older_config_saved_on_windows_says_the_same(saved, edited):
    rope = json.loads((saved["llama"] / "config.json").read_text())["rope_parameters"]
    folder = edited("llama", {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_checkpoint(folder)[0].model_config == load_checkpoint(saved["llama"])[0].model_config
    (folder / "config.json").write_text(text, "utf-16")
    with pytest.raises(ValueError, match="config.json is not UTF-8"):
        load_checkpoint(folder)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_config_that_spells_out_every_default_says_the_same(saved, edited, model_type):
    folder = edited(model_type, transformers.AutoConfig.from_pretrained(saved[model_type]).to_dict())
    assert load_checkpoint(folder)[0].model_config == load_checkpoint(saved[model_type])[0].model_config


def test_a_single_file_comes_before_older_shards(saved, edited):
    folder = edited("qwen3_5", tensors={"model.language_model.norm.weight": torch.full([128], 3.0).bfloat16()})
    for file in saved["qwen3_5"].glob("model*"):
        shutil.copy(file, folder)
    assert load_checkpoint(folder)[0].decoder.final_norm.weight.eq(3).all()


def test_a_tied_table_may_be_stored_as_the_head(saved, edited):
    table = tensors_in(saved["qwen3"])["model.embed_tokens.weight"]
    folder = edited("qwen3", tensors={"model.embed_tokens.weight": None, "lm_head.weight": table})
    assert same_weights(load_checkpoint(folder)[0], load_checkpoint(saved["qwen3"])[0])


def test_rounding_fp32_weights_is_announced(edited):
    with pytest.warns(UserWarning, match="model.norm.weight.*rounded to bfloat16"):
        load_checkpoint(edited("llama", tensors={"model.norm.weight": torch.rand(128)}))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"model_type": "gemma2"}, 'model_type="gemma2"'),
        ("qwen3_5", {"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"attention_bias": True}, "attention_bias=true"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, 'rope_type="yarn"'),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 4.0}}, 'rope_type="linear"'),
        ("mistral", {"rope_scaling": {"rope_type": "llama3"}}, "without factor"),
        ("mistral", {"rope_scaling": {"attention_factor": 2}}, "attention_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"hidden_size": "128"}, 'hidden_size="128"'),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("llama", {"head_dim": 512}, "head_dim is 512"),
        ("mistral", {"sliding_window": 4096}, "sliding_window=4096"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("qwen3_5", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim=3"),
        ("llama", {"intermediate_size": 64}, r"gate_proj.weight has shape \[256, 128\]; expected \[64, 128\]"),
        ("llama", {"num_hidden_layers": 1}, "no place for the tensor model.layers.1"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("qwen3", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_settings_that_we_cannot_honour_are_refused_by_name(edited, model_type, settings, message):
    with pytest.raises(ValueError, match=message):
        load_checkpoint(edited(model_type, settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(128)}, "no place for the tensor .*q_proj.bias"),
        ({"model.norm.weight": None}, "no tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(128, dtype=torch.int8)}, "model.norm.weight has dtype torch.int8"),
    ],
)
def test_tensors_that_do_not_fit_are_named(edited, tensors, message):
    with pytest.raises(ValueError, match=message):
        load_checkpoint(edited("llama", tensors=tensors))


def test_missing_and_damaged_files_are_named(saved, tmp_path):
    folder = shutil.copytree(saved["qwen3_5_text"], tmp_path / "copy")
    shard = min(folder.glob("model-*.safetensors"))
    for damage, message in [
        (lambda: os.truncate(shard, shard.stat().st_size // 2), f"{shard.name} is damaged"),
        (shard.unlink, f"no {shard.name}"),
        ((folder / "model.safetensors.index.json").unlink, "no model.safetensors.*never from a pickle"),
        ((folder / "tokenizer.model").touch, "tokenizer.model but no tokenizer.json"),
        (lambda: (folder / "config.json").write_text("{"), "config.json is malformed"),
    ]:
        damage()
        with pytest.raises(ValueError, match=message):
            load_checkpoint(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M-*-"), r"gdp_num_householder=2 \(it has 1\)"),
        (dataclasses.replace(LLAMA, hybrid_layer_pattern="*--"), "hybrid_layer_pattern"),
        (dataclasses.replace(LLAMA, position_embedding_type="none"), "position_embedding_type='none'"),
        (dataclasses.replace(LLAMA, rotary_percent=0.5), "rotary_percent=0.5"),
        (dataclasses.replace(LLAMA, softmax_scale=0.5), "softmax_scale=0.5"),
        (dataclasses.replace(LLAMA, num_attention_heads=3), "num_attention_heads=3"),
    ],
)
def test_a_model_that_hugging_face_cannot_express_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        save_huggingface(build_model(config), None, tmp_path / "export")
    assert os.listdir(tmp_path) == []


def test_an_export_is_whole_or_absent_and_overwrites_nothing(saved, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="already exists"):
        convert_checkpoint(saved["llama"], saved["mistral"])
    with pytest.raises(ValueError, match="already exists"):
        save_huggingface(build_model(LLAMA), None, saved["mistral"])

    def full_disk(model, narrow, mtp, folder):
        (folder / "model.safetensors").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_folder, "write_weights", full_disk)
    with pytest.raises(OSError):
        save_huggingface(build_model(LLAMA), None, tmp_path / "export")
    assert os.listdir(tmp_path) == []
