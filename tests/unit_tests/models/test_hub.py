import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.models import HuggingFaceTokenizer, load_checkpoint

TOKENIZER = Path(__file__).parents[2] / "fixtures/tokenizer.json"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PASSAGE = (
    "A lighthouse keeper climbs the stairs twice a night. At dusk she lights the lamp, and at three she winds the "
    "clockwork that turns the lens. In between she writes down the wind, the ships that pass and the oil that is left. "
    "In the winter of 1891 the supply boat was 23 days late, and the log shows how she kept the light burning: first "
    "by trimming the wick, then with the lard from the kitchen.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain because the air presses on it less. That is why rice takes "
    "longer to cook there, and why a pressure cooker does the opposite. Der Zug nach Hamburg fährt um acht Uhr ab."
)


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    """A hub of one model, owner/name, whose `cache` folder holds what has been downloaded."""
    remote, cache = shutil.copytree(saved["qwen3_5"], tmp_path / "remote"), tmp_path / "0123abcd"
    shutil.copy(TOKENIZER, remote)
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (remote / name).touch()
    cache.mkdir()
    calls = []

    def snapshot_download(name, revision, allow_patterns):
        calls.append((name, revision))
        if name != "owner/name":
            raise OSError("404 Client Error.\nRepository Not Found")
        for file in filter(Path.exists, map(remote.joinpath, allow_patterns)):
            shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return remote, cache, calls


def test_a_name_fetches_what_is_needed_from_one_commit(hub):
    remote, cache, calls = hub
    index = json.loads((remote / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.fc.weight"] = "consolidated.safetensors"
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    assert load_checkpoint("owner/name@v2")[1].vocab_size == 265
    assert [revision for _, revision in calls] == ["v2", *[cache.name] * 3]
    assert not any((cache / name).exists() for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"))


def test_a_refused_architecture_and_a_tokenizer_fetch_no_weights(hub):
    remote, cache, _ = hub
    (remote / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="gpt2"):
        load_checkpoint("owner/name")
    assert HuggingFaceTokenizer.load("owner/name").vocab_size == 265
    assert not list(cache.glob("*.safetensors"))


def test_a_mistyped_path_is_not_sent_to_the_hub(hub):
    *_, calls = hub
    Path("owner").mkdir()
    for source in ("owner/name", "demo", "./runs/demo", "runs/demo/iter_1", Path("runs/demo")):
        with pytest.raises(ValueError, match="does not exist"):
            load_checkpoint(source)
    assert calls == []
    load_checkpoint("hf://owner/name")
    with pytest.raises(ValueError, match="rnus/demo: it is not a local folder.*404 Client Error. Repository"):
        load_checkpoint("rnus/demo")


@pytest.fixture(scope="module")
def smollm2():
    try:
        huggingface_hub.hf_hub_download(SMOLLM2, "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    return LLM(SMOLLM2, max_requests=1, max_context=256)


def test_smollm2_answers_a_question(smollm2):
    [answer] = smollm2.chat(QUESTION, SamplingParams(temperature=0, max_tokens=16))
    print(f"\n{answer.text!r}")
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    prompt = smollm2.tokenizer.chat_prompt(QUESTION)
    [scored] = smollm2.score([prompt + answer.token_ids])
    assert scored[len(prompt) - 1 :].tolist() == answer.logprobs


def test_smollm2_is_as_close_to_fp32_as_transformers_own_bf16(smollm2, logprob_errors):
    messages = [{"role": "user", "content": "Tell me three things."}, {"role": "assistant", "content": PASSAGE}]
    ids = smollm2.tokenizer.chat_prompt(messages)
    peer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert ids == peer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ours, theirs = logprob_errors(smollm2.model, SMOLLM2, [ids])
    assert ours <= 1.1 * theirs  # over so few tokens, theirs moves by 5% between versions of torch
