import sys

import pytest
import torch
import transformers

from megatron_gdp.ops.batch import Batch

# Where flash-linear-attention is installed, transformers would run it even on the CPU and in fp32.
sys.modules["fla"] = None

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.06,
}
QWEN3_5 = SIZES | {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BUILDERS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, rope_parameters=dict(LLAMA3_ROPE))
    ),
    "mistral": lambda: transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, sliding_window=None)),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, tie_word_embeddings=True)),
    "qwen3_5_text": lambda: transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**QWEN3_5)),
    "qwen3_5": lambda: transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(
            text_config=QWEN3_5 | {"tie_word_embeddings": True}, vision_config=VISION, tie_word_embeddings=True
        )
    ),
}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By model type, the folder of a random bf16 model that transformers built and saved, Qwen3.5 in shards."""
    folders = {}
    for model_type, build in BUILDERS.items():
        torch.manual_seed(0)
        model = build().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += torch.rand_like(parameter) - 0.5
            elif "conv1d" in name:
                parameter.uniform_(-0.7, 0.7)
            elif "dt_bias" in name:
                parameter.uniform_(-6, -2)  # as built, the state would forget everything at every token
        folders[model_type] = tmp_path_factory.mktemp(model_type)
        model.bfloat16().save_pretrained(folders[model_type], max_shard_size="1MB")
    return folders


@pytest.fixture
def logprob_errors(device):
    """The mean distance of our logprobs, and of transformers' bf16 ones, from transformers' fp32 ones."""

    @torch.no_grad()
    def errors(model, source, sequences):
        tokens = torch.as_tensor(sequences, device=device)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]

        def theirs(dtype, on):
            peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(on)
            logits = peer(inputs.to(on), use_cache=False).logits.to(device)
            return logits.float().log_softmax(2).gather(2, targets[..., None]).flatten()

        exact = theirs(torch.float32, "cpu")  # where no kernel lowers its precision
        ours = model.logprobs(inputs.flatten(), targets.flatten(), Batch.uniform(*inputs.shape, device))
        found = [(logprobs - exact).abs().mean().item() for logprobs in (ours, theirs(torch.bfloat16, device))]
        print(f"\n{source} on {device}, {len(exact)} logprobs: ours {found[0]:.5f}, transformers' bf16 {found[1]:.5f}")
        return found

    return errors
