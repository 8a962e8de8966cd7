"""What each Hugging Face architecture's config.json may say, and what transformers assumes where it says nothing."""

import re
from dataclasses import dataclass, field
from typing import Any

type Settings = dict[str, Any]

# Keys that are a ModelConfig field under another name.
RENAMED = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "rms_norm_eps": "layernorm_epsilon",
    "tie_word_embeddings": "share_embeddings_and_output_weights",
    "max_position_embeddings": "max_position_embeddings",
    "initializer_range": "init_method_std",
}
RENAMED_LINEAR = {
    "linear_num_value_heads": "mamba_num_heads",
    "linear_num_key_heads": "mamba_num_groups",
    "linear_key_head_dim": "mamba_state_dim",
    "linear_value_head_dim": "mamba_head_dim",
}
RENAMED_LLAMA3 = {
    "factor": "rope_scaling_factor",
    "low_freq_factor": "rope_low_freq_factor",
    "high_freq_factor": "rope_high_freq_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
# Options of which only these values are implemented.
ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_encoder_decoder": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0.0, None),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "linear_conv_kernel_dim": (4,),
    "mlp_only_layers": ([],),
    "mamba_ssm_dtype": ("float32",),
}
# Keys that change nothing in a text model's logits.
INERT = re.compile(
    r"_.*|.*_token_id|.*_version|mtp_.*|use_cache|pretraining_tp|max_window_layers|is_llama_config|unsloth_fixed"
    r"|language_model_only|transformers\.js_config|gradient_checkpointing|chunk_size_feed_forward"
    r"|return_dict|output_attentions|output_hidden_states|id2label|label2id|problem_type"
)
# The wrapper of the published Qwen3.5 models.
MULTIMODAL_TYPE, MULTIMODAL_CLASS = "qwen3_5", "Qwen3_5ForConditionalGeneration"


@dataclass(frozen=True)
class Architecture:
    model_class: str
    defaults: Settings
    implied: Settings = field(default_factory=dict)  # ModelConfig fields that it always has
    hybrid: bool = False

    @property
    def renamed(self) -> dict[str, str]:
        return RENAMED | RENAMED_LINEAR if self.hybrid else RENAMED


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Architecture(
        "MistralForCausalLM", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": False},
        {"qk_layernorm": True},
    ),
    "qwen3_5_text": Architecture(
        "Qwen3_5ForCausalLM",
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
            "linear_num_value_heads": 32,
            "linear_num_key_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
        {
            "qk_layernorm": True,
            "attention_output_gate": True,
            "layernorm_zero_centered_gamma": True,
            "gdp_num_householder": 1,
            "norm_before_gate": True,
            "norm_per_head": True,
            "shared_head_norm": True,
        },
        hybrid=True,
    ),
}
