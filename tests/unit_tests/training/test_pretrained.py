import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

from megatron_gdp.data.command import PrepareData
from megatron_gdp.models import (
    HuggingFaceTokenizer,
    ModelConfig,
    build_model,
    load_checkpoint,
    preset,
    save_checkpoint,
    save_huggingface,
)

TOKENIZER = Path(__file__).parents[2] / "fixtures/tokenizer.json"
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}c"
LLAMA = ModelConfig(
    "*-",
    vocab_size=265,
    hidden_size=64,
    ffn_hidden_size=64,
    num_attention_heads=2,
    num_query_groups=1,
    kv_channels=32,
    position_embedding_type="rope",
    max_position_embeddings=64,
    share_embeddings_and_output_weights=True,
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A Hugging Face folder."""
    folder = tmp_path_factory.mktemp("llama")
    settings = json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE})
    tokenizer = HuggingFaceTokenizer(TOKENIZER.read_text("utf-8"), companions={"tokenizer_config.json": settings})
    save_huggingface(build_model(LLAMA, seed=7), tokenizer, folder)
    return folder


def test_training_starts_from_the_weights_and_keeps_the_tokenizer_through_a_resumption(new_run, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    whole, run = (new_run(4, "--pretrained-checkpoint", source, "--hidden-size", 64) for _ in range(2))
    assert whole.train() == 0 and run.train("--exit-interval", 2) == 0
    shutil.rmtree(source)
    assert run.train("--load", run.out) == 0
    run.assert_same_bits(whole)
    (before, original), (after, tokenizer) = load_checkpoint(llama), load_checkpoint(run.out)
    assert after.model_config == before.model_config and after.origin == before.origin is not None
    # Four steps at the fine-tuning rate move a weight by a hundredth of what other initial weights would.
    assert 0 < (after.output_weight - before.output_weight).abs().max() < 1e-3
    messages = [{"role": "user", "content": "ab"}]
    assert tokenizer.chat_prompt(messages) == original.chat_prompt(messages) and tokenizer.eos_ids == {1}


def test_float16_weights_without_a_tokenizer_take_one_and_train_in_bfloat16(new_run, tmp_path, capsys):
    save_checkpoint(build_model(dataclasses.replace(LLAMA, dtype="float16")), None, tmp_path)
    run = new_run(1, "--pretrained-checkpoint", tmp_path, "--seq-length", 80, "--max-position-embeddings", 80)
    assert run.train() == 1 and "has no tokenizer" in capsys.readouterr().err
    assert run.train("--tokenizer-model", TOKENIZER) == 0
    model, tokenizer = load_checkpoint(run.out)
    assert model.output_weight.dtype == torch.bfloat16 and model.model_config.max_position_embeddings == 80
    assert tokenizer.vocab_size == 265


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--preset", "tiny"], "--preset is 'tiny'"),
        (["--hidden-size", "128"], "--hidden-size is 128; expected 64"),
        (["--share-embeddings-and-output-weights", "False"], "--share-embeddings-and-output-weights is False"),
        (["--seq-length", "65"], "--seq-length is 65; expected at most the model's 64"),
        (["--eos-token", "a"], "--eos-token is 'a'; expected '</s>'"),
        (["--tokenizer-model", "swapped.json"], "--tokenizer-model swapped.json has another tokenizer"),
        (["--data", "bytes"], "--data bytes has another tokenizer"),
        (["--pretrained-checkpoint", "small", "--tokenizer-model", TOKENIZER], "265 tokens; expected at most 256"),
    ],
)
def test_a_conflicting_flag_is_refused_by_name(new_run, llama, text, tmp_path, monkeypatch, capsys, more, message):
    monkeypatch.chdir(tmp_path)
    Path("swapped.json").write_bytes(TOKENIZER.read_bytes().replace(b'"b": 4, "c": 5', b'"b": 5, "c": 4'))
    if "bytes" in more:
        PrepareData(inputs=(text,), out=Path("bytes")).run()
    if "small" in more:
        save_checkpoint(build_model(preset("tiny")), None, "small")
    run = new_run(1, "--pretrained-checkpoint", llama)
    assert run.train(*more) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not run.out.exists()
