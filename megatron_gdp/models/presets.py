"""Architectures with a name."""

import dataclasses

from .config import ModelConfig

PRESETS = {
    "tiny": ModelConfig(
        hybrid_layer_pattern="M-M-*-",
        vocab_size=256,
        hidden_size=128,
        ffn_hidden_size=256,
        mamba_num_heads=4,
        mamba_num_groups=2,
        mamba_state_dim=32,
        mamba_head_dim=32,
        gdp_num_householder=2,
        num_attention_heads=4,
        num_query_groups=2,
        kv_channels=32,
        position_embedding_type="rope",
    ),
    "800m": ModelConfig(
        hybrid_layer_pattern="M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-",
        vocab_size=131072,
        hidden_size=1024,
        ffn_hidden_size=4096,
        mamba_num_heads=32,
        mamba_num_groups=8,
        mamba_state_dim=128,
        mamba_head_dim=64,
        gdp_num_householder=3,
        num_attention_heads=16,
        num_query_groups=8,
        kv_channels=64,
    ),
}
PRESETS["tiny-mhc"] = dataclasses.replace(PRESETS["tiny"], enable_mhc_connections=True, layernorm_epsilon=1e-6)


def preset(name: str) -> ModelConfig:
    if name not in PRESETS:
        raise ValueError(f"preset is {name!r}; expected {' or '.join(map(repr, PRESETS))}")
    return PRESETS[name]
