"""A model's architecture as plain data."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from ..layers import Rope
from ..layers.drafts import DRAFTERS
from ..layers.stack import LAYER_KINDS, check_pattern
from ..ops.attention import AttentionShape
from ..ops.batch import MAX_STEP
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
MTP_PATTERN = "*-"
# A model has a head if the first of its fields is set.
HEAD_FIELDS = {
    "mtp": ("mtp_num_layers",),
    "eagle": ("eagle_taps",),
    "dspark": ("dspark_taps", "dspark_num_layers", "dspark_block_size", "dspark_markov_rank"),
}


def check_drafter(name: object) -> None:
    if name not in DRAFTERS:
        raise ValueError(f"drafter is {name!r}; expected {' or '.join(map(repr, DRAFTERS))}")


def _are_taps(value: object, last: int) -> bool:
    if not isinstance(value, tuple | list) or not all(type(tap) is int and 0 <= tap <= last for tap in value):
        return False
    return len(value) > 0 and list(value) == sorted(set(value))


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

    enable_mhc_connections: bool = False
    mhc_num_residual_streams: int = 4
    mhc_sinkhorn_iterations: int = 20
    mhc_init_gating_factor: float = 0.01
    mhc_learned_output_contract: bool = True  # False takes the mean of the streams, and not an hc_head

    mtp_num_layers: int | None = None  # depths; or end the pattern with /*- for each, as in Megatron
    eagle_taps: tuple[int, ...] | None = None  # the layers whose output EAGLE-3 reads, counted from 0
    dspark_taps: tuple[int, ...] | None = None
    dspark_num_layers: int | None = None  # each is attention and an MLP
    dspark_block_size: int = 7
    dspark_markov_rank: int = 256

    def __post_init__(self) -> None:
        self._take_mtp_pattern()
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("_taps"):
                last = len(self.hybrid_layer_pattern) - 1
                valid, wanted = _are_taps(value, last), f"layer numbers from 0 to {last}, in rising order"
                if valid:
                    object.__setattr__(self, field.name, tuple(value))  # JSON gives a list
            elif field.type is bool:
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
            if self.rope or self.eagle_taps or self.dspark_taps:
                self.draft_rope.frequencies(head_dim)
        self._sizes("-")
        if self.dspark_taps is not None and self.dspark_num_layers is None:
            raise ValueError("dspark_taps is set, which needs dspark_num_layers; with_drafter('dspark') chooses both")
        if self.dspark_block_size > MAX_STEP:
            raise ValueError(f"dspark_block_size is {self.dspark_block_size}; expected 1 to {MAX_STEP}")

    def _take_mtp_pattern(self) -> None:
        pattern = self.hybrid_layer_pattern
        if not isinstance(pattern, str) or "/" not in pattern:
            return
        main, *depths = pattern.split("/")
        if refused := [depth for depth in depths if depth != MTP_PATTERN]:
            raise ValueError(
                f"hybrid_layer_pattern has the MTP block {refused[0]!r}; expected {MTP_PATTERN!r}, attention and an MLP"
            )
        if self.mtp_num_layers not in (None, len(depths)):
            raise ValueError(f"mtp_num_layers is {self.mtp_num_layers!r}; expected {len(depths)}, as in {pattern!r}")
        object.__setattr__(self, "hybrid_layer_pattern", main)
        object.__setattr__(self, "mtp_num_layers", len(depths))

    def _sizes(self, symbol: str) -> list[int]:
        """The sizes of one kind of layer, if the model has it."""
        owners = ["hybrid_layer_pattern"] if symbol in self.hybrid_layer_pattern else []
        owners += [f"the {name} head" for name in self.drafters if symbol in MTP_PATTERN]
        names = SIZES[symbol] if owners else ()
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(f"{owners[0]} has {LAYER_KINDS[symbol]} layers, which need {', '.join(missing)}")
        return [getattr(self, name) for name in names]

    @property
    def drafters(self) -> tuple[str, ...]:
        """The learned drafters whose heads the model has."""
        return tuple(name for name in DRAFTERS if getattr(self, HEAD_FIELDS[name][0]) is not None)

    @property
    def unified_pattern(self) -> str:
        """The pattern with the MTP blocks, as Megatron writes it."""
        return self.hybrid_layer_pattern + f"/{MTP_PATTERN}" * (self.mtp_num_layers or 0)

    def with_drafter(self, name: str) -> "ModelConfig":
        """With the head of "mtp", "eagle" or "dspark". Those of its fields that are set stay."""
        check_drafter(name)
        count = len(self.hybrid_layer_pattern)
        taps = tuple(sorted({-(-count * third // 3) - 1 for third in (1, 2, 3)}))
        defaults: dict[str, Any] = {"mtp_num_layers": 1, "eagle_taps": taps, "dspark_taps": taps}
        defaults["dspark_num_layers"] = min(5, -(-count // 3))
        return dataclasses.replace(self, **{key: getattr(self, key) or defaults[key] for key in HEAD_FIELDS[name]})

    def without_drafters(self) -> "ModelConfig":
        fields = {key for keys in HEAD_FIELDS.values() for key in keys}
        return ModelConfig(**{key: value for key, value in vars(self).items() if key not in fields})

    @property
    def rope(self) -> Rope | None:
        return None if self.position_embedding_type == "none" else self.draft_rope

    @property
    def draft_rope(self) -> Rope:
        """EAGLE and DSpark rotate even if the target does not: they have no recurrent layer to tell them the order."""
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
        megatron_names.remove("mtp_num_layers")  # GDPModel builds the heads itself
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
            mhc_norm_eps_inside_sqrt=True,
            mhc_keep_mappings_in_fp32=True,
            params_dtype=DTYPES[self.dtype],
            bf16=self.dtype == "bfloat16",
            fp16=self.dtype == "float16",
        )
        if self.num_attention_heads is None:
            settings.update(num_attention_heads=1, num_query_groups=1)  # Megatron insists on heads all the same
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "HyperConnections are enabled but")  # it advises recomputation
            return TransformerConfig(**(settings | overrides))

    def stack_spec(self) -> ModuleSpec:
        options = {name: getattr(self, name) for name in MIXER_OPTIONS}
        return get_gdp_stack_spec(self.rope, norm_eps=self.mixer_norm_epsilon, **options)
