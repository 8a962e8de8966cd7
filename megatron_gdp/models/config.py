"""A model's architecture as plain data, and the presets."""

import dataclasses
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from ..layers.stack import check_pattern
from ..ops.mixer import MixerShape
from ..specs import get_gdp_stack_spec

VOCAB_MULTIPLE = 128
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class ModelConfig:
    """A field has Megatron's name if Megatron has the field."""

    hybrid_layer_pattern: str  # M is a GDP layer and - an MLP
    vocab_size: int  # without padding
    hidden_size: int
    ffn_hidden_size: int
    mamba_num_heads: int  # H
    mamba_num_groups: int  # G
    mamba_state_dim: int  # K
    mamba_head_dim: int  # V
    gdp_num_householder: int  # M
    gdp_g_clamp_value: float | None = None
    negative_eigenvalues: bool = False
    decay: bool = True
    convolution: bool = True
    norm_before_gate: bool = False
    norm_per_head: bool = False
    mixer_norm_epsilon: float = 1e-5
    layernorm_epsilon: float = 1e-5
    init_method_std: float = 0.02
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                valid, wanted = isinstance(value, bool), "True or False"
            elif field.type is str:
                valid, wanted = isinstance(value, str) and value != "", "a string that is not empty"
            elif field.type is int:
                valid, wanted = type(value) is int and value > 0, "a positive integer"
            else:
                number = type(value) in (int, float) and 0 < value < math.inf
                valid, wanted = number or (value is None and field.default is None), "a positive number"
            if not valid:
                raise ValueError(f"{field.name} is {value!r}; expected {wanted}")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype is {self.dtype!r}; expected {' or '.join(map(repr, DTYPES))}")
        check_pattern(self.hybrid_layer_pattern)
        # The op knows which shapes it takes.
        MixerShape(
            self.mamba_num_heads,
            self.mamba_num_groups,
            self.mamba_state_dim,
            self.mamba_head_dim,
            self.gdp_num_householder,
        )

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    def transformer_config(self, **overrides: object) -> TransformerConfig:
        megatron_names = {field.name for field in dataclasses.fields(TransformerConfig)}
        settings = {name: value for name, value in vars(self).items() if name in megatron_names}
        settings.update(
            num_layers=len(self.hybrid_layer_pattern),
            num_attention_heads=1,  # Megatron insists on one even where no layer attends
            is_hybrid_model=True,
            cuda_graph_modules=[],  # the default draws a deprecation warning
            transformer_impl="local",
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            params_dtype=DTYPES[self.dtype],
            bf16=self.dtype == "bfloat16",
            fp16=self.dtype == "float16",
        )
        return TransformerConfig(**(settings | overrides))

    def stack_spec(self) -> ModuleSpec:
        return get_gdp_stack_spec(
            negative_eigenvalues=self.negative_eigenvalues,
            decay=self.decay,
            convolution=self.convolution,
            norm_before_gate=self.norm_before_gate,
            norm_per_head=self.norm_per_head,
            norm_eps=self.mixer_norm_epsilon,
        )


PRESETS = {
    "tiny": ModelConfig(
        hybrid_layer_pattern="M-M-",
        vocab_size=256,
        hidden_size=128,
        ffn_hidden_size=256,
        mamba_num_heads=4,
        mamba_num_groups=2,
        mamba_state_dim=32,
        mamba_head_dim=32,
        gdp_num_householder=2,
    ),
    "800m": ModelConfig(
        hybrid_layer_pattern="M-M-M--M-M-M-M-M--M-M-M-M-M--M-M-M-M-M--M-M-",
        vocab_size=131072,
        hidden_size=1024,
        ffn_hidden_size=4096,
        mamba_num_heads=32,
        mamba_num_groups=8,
        mamba_state_dim=128,
        mamba_head_dim=64,
        gdp_num_householder=3,
    ),
}


def preset(name: str) -> ModelConfig:
    if name not in PRESETS:
        raise ValueError(f"preset is {name!r}; expected {' or '.join(map(repr, PRESETS))}")
    return PRESETS[name]
