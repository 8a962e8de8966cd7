"""A model's architecture as plain data, and the presets."""

import dataclasses
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from ..layers import Rope
from ..layers.stack import LAYER_KINDS, check_pattern
from ..ops.attention import AttentionShape
from ..ops.mixer import MixerShape
from ..specs import get_gdp_stack_spec

VOCAB_MULTIPLE = 128
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
CHOICES = {"dtype": tuple(DTYPES), "position_embedding_type": ("none", "rope")}
SIZES = {
    "M": ("mamba_num_heads", "mamba_num_groups", "mamba_state_dim", "mamba_head_dim", "gdp_num_householder"),
    "*": ("num_attention_heads", "num_query_groups", "kv_channels"),
    "-": ("ffn_hidden_size",),
}
MIXER_OPTIONS = (
    "negative_eigenvalues",
    "decay",
    "convolution",
    "norm_before_gate",
    "norm_per_head",
    "shared_head_norm",
)
MIXER_FIELDS = (*SIZES["M"], *MIXER_OPTIONS, "gdp_g_clamp_value", "mixer_norm_epsilon")


@dataclass(frozen=True)
class ModelConfig:
    """A field has Megatron's name if Megatron has the field."""

    hybrid_layer_pattern: str  # M is a GDP layer, * attention and - an MLP
    vocab_size: int  # without padding
    hidden_size: int
    ffn_hidden_size: int | None = None

    mamba_num_heads: int | None = None  # H
    mamba_num_groups: int | None = None  # G
    mamba_state_dim: int | None = None  # K
    mamba_head_dim: int | None = None  # V
    gdp_num_householder: int | None = None  # M
    gdp_g_clamp_value: float | None = None
    negative_eigenvalues: bool = False
    decay: bool = True
    convolution: bool = True
    norm_before_gate: bool = False
    norm_per_head: bool = False
    shared_head_norm: bool = False  # one fp32 weight [V] for all heads
    mixer_norm_epsilon: float = 1e-5

    num_attention_heads: int | None = None
    num_query_groups: int | None = None
    kv_channels: int | None = None
    qk_layernorm: bool = False
    attention_output_gate: bool = False
    softmax_scale: float | None = None  # by default 1 / sqrt(kv_channels)
    position_embedding_type: str = "none"
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    rope_scaling_factor: float | None = None  # Llama 3's scaling, which the next three shape
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    max_position_embeddings: int | None = None  # the longest sequence that the weights were made for
    share_embeddings_and_output_weights: bool = False
    layernorm_zero_centered_gamma: bool = False
    layernorm_epsilon: float = 1e-5
    init_method_std: float = 0.02
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                valid, wanted = isinstance(value, bool), "True or False"
            elif field.name in CHOICES:
                valid, wanted = value in CHOICES[field.name], " or ".join(map(repr, CHOICES[field.name]))
            elif field.type is str:
                valid, wanted = isinstance(value, str) and value != "", "a string that is not empty"
            elif field.type in (int, int | None):
                valid, wanted = type(value) is int and value > 0, "a positive integer"
            else:
                valid, wanted = type(value) in (int, float) and 0 < value < math.inf, "a positive number"
            if not valid and not (value is None and field.default is None):
                raise ValueError(f"{field.name} is {value!r}; expected {wanted}")
        check_pattern(self.hybrid_layer_pattern)
        # The ops know which shapes they take.
        if sizes := self._sizes("M"):
            MixerShape(*sizes)
        if sizes := self._sizes("*"):
            heads, groups, head_dim = sizes
            AttentionShape(heads, groups, head_dim)
            if self.rope:
                self.rope.frequencies(head_dim)
        self._sizes("-")

    def _sizes(self, symbol: str) -> list[int]:
        """The sizes of one kind of layer, if the model has it."""
        names = SIZES[symbol] if symbol in self.hybrid_layer_pattern else ()
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(f"hybrid_layer_pattern has {LAYER_KINDS[symbol]} layers, which need {', '.join(missing)}")
        return [getattr(self, name) for name in names]

    @property
    def rope(self) -> Rope | None:
        if self.position_embedding_type == "none":
            return None
        return Rope(
            self.rotary_base,
            self.rotary_percent,
            self.rope_scaling_factor,
            self.rope_low_freq_factor,
            self.rope_high_freq_factor,
            self.original_max_position_embeddings,
        )

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    def transformer_config(self, **overrides: object) -> TransformerConfig:
        megatron_names = {field.name for field in dataclasses.fields(TransformerConfig)}
        settings = {name: value for name, value in vars(self).items() if name in megatron_names and value is not None}
        settings.update(
            num_layers=len(self.hybrid_layer_pattern),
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
        if self.num_attention_heads is None:
            settings.update(num_attention_heads=1, num_query_groups=1)  # Megatron insists on heads all the same
        return TransformerConfig(**(settings | overrides))

    def stack_spec(self) -> ModuleSpec:
        options = {name: getattr(self, name) for name in MIXER_OPTIONS}
        return get_gdp_stack_spec(self.rope, norm_eps=self.mixer_norm_epsilon, **options)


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


def preset(name: str) -> ModelConfig:
    if name not in PRESETS:
        raise ValueError(f"preset is {name!r}; expected {' or '.join(map(repr, PRESETS))}")
    return PRESETS[name]
