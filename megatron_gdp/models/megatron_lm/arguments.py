"""Megatron-LM's arguments as a ModelConfig, and the reverse."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from ..config import MIXER_FIELDS, MTP_PATTERN, SIZES, ModelConfig

# What changes the function of a kind of layer ("" is any model), with the one value that we compute.
IMPLEMENTED: dict[str, dict[str, object]] = {
    "": {
        "normalization": "RMSNorm",
        "fp32_residual_connection": False,
        "apply_residual_connection_post_layernorm": False,
        "use_mup": False,
        "wide_residual_num_streams": None,
        "heterogeneous_layers_config_path": None,
    },
    "-": {
        "swiglu": True,
        "add_bias_linear": False,
        "glu_linear_offset": 0.0,
        "activation_func_clamp_value": None,
        "activation_func_tanh_clamp_scale": None,
        "activation_func_tanh_clamp_scale_linear": None,
    },
    "*": {
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "softmax_type": "vanilla",
        "attn_logit_softcapping": None,
        "apply_query_key_layer_scaling": False,
        "window_size": None,
        "qk_l2_norm": False,
        "multi_latent_attention": False,
        "experimental_attention_variant": None,
        "rotary_interleaved": False,
        "rotary_seq_len_interpolation_factor": None,
        "no_rope_freq": None,
        "mrope_section": None,
    },
}
IMPLEMENTED_MHC = {"mhc_norm_eps_inside_sqrt": True, "mhc_keep_mappings_in_fp32": True}
# Fields of ModelConfig that are arguments of the same name, by kind of layer.
SHARED = {
    "": (
        "hidden_size",
        "max_position_embeddings",
        "layernorm_epsilon",
        "layernorm_zero_centered_gamma",
        "init_method_std",
        "position_embedding_type",
        "enable_mhc_connections",
        "mhc_num_residual_streams",
        "mhc_sinkhorn_iterations",
        "mhc_init_gating_factor",
        "mhc_learned_output_contract",
    ),
    "M": (*SIZES["M"], "gdp_g_clamp_value"),
    "-": SIZES["-"],
    "*": (*SIZES["*"], "qk_layernorm", "attention_output_gate", "rotary_base", "rotary_percent"),
}
# Ours alone. HybridModel has no scaled RoPE, and softmax_scale has no flag.
WITHOUT_FLAGS = (*(name for name in MIXER_FIELDS if name not in SHARED["M"]), "softmax_scale", "rope_scaling_factor")
# The specs in these modules leave the mixer's options at their defaults.
KNOWN_SPECS = ("megatron.core.models.hybrid.hybrid_layer_specs", "megatron_gdp.")
MAMBA_SPECS = ("hybrid_stack_spec", "mamba_stack_spec")
FLAGS = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
DEFAULTS = {field.name: field.default for field in dataclasses.fields(ModelConfig)}


def _kinds(pattern: str) -> list[str]:
    return [kind for kind in SHARED if kind in pattern]


def _pattern(args: Mapping[str, Any]) -> str:
    pattern = args.get("hybrid_layer_pattern") or args.get("hybrid_override_pattern")
    if not isinstance(pattern, str):
        raise ValueError("its arguments have no hybrid_layer_pattern; expected a hybrid model, not GPT or another")
    main, *depths = pattern.replace("|", "").split("/")
    depths = depths or [args.get("mtp_hybrid_override_pattern") or MTP_PATTERN] * (args.get("mtp_num_layers") or 0)
    return "/".join([main, *(depths[:1] if args.get("mtp_use_repeated_layer") else depths)])


def _check_spec(spec: list[str] | None) -> None:
    if not spec or spec[-1] in MAMBA_SPECS and spec[0] == KNOWN_SPECS[0]:
        raise ValueError(f"its spec is {spec}, whose M layers are Mamba's; expected a gated delta product spec")
    if not spec[0].startswith(KNOWN_SPECS):
        warnings.warn(
            f"the checkpoint was trained with --spec {' '.join(spec)}, whose options it does not store; "
            "its mixers are taken to have Megatron's defaults",
            stacklevel=2,
        )


def config_from_arguments(args: Mapping[str, Any], vocab_size: int) -> ModelConfig:
    """An argument that an older Megatron did not have is taken to be off."""
    pattern = _pattern(args)
    kinds = _kinds(pattern)
    wanted = {name: value for kind in kinds for name, value in IMPLEMENTED.get(kind, {}).items()}
    wanted |= IMPLEMENTED_MHC if args.get("enable_mhc_connections") else {}
    if refused := [name for name, value in wanted.items() if (args.get(name) or None) != (value or None)]:
        listed = ", ".join(f"{name}={args.get(name)!r} (expected {wanted[name]!r})" for name in refused)
        raise ValueError(f"it was trained with {listed}, which megatron-gdp does not implement")
    fields: dict[str, Any] = {"hidden_size": None}
    fields |= {name: args[name] for kind in kinds for name in SHARED[kind] if args.get(name) is not None}
    if "*" in kinds and not args.get("group_query_attention"):
        fields["num_query_groups"] = args.get("num_attention_heads")
    if "*" not in kinds and fields.get("position_embedding_type") in ("rope", "yarn"):
        fields["position_embedding_type"] = "none"
    if "M" in kinds:
        _check_spec(args.get("spec"))
    config = ModelConfig(
        pattern,
        vocab_size,
        **fields,
        share_embeddings_and_output_weights=not args.get("untie_embeddings_and_output_weights"),
        dtype="float16" if args.get("fp16") else "bfloat16",
    )
    if not (args.get("fp16") or args.get("bf16")):
        warnings.warn("the checkpoint was trained in fp32, and its weights are rounded to bfloat16", stacklevel=2)
    return config


def megatron_flags(config: ModelConfig) -> list[str]:
    """The flags with which Megatron-LM builds this model. Its spec, tokenizer and training flags are left to add."""
    if refused := [
        f"{name}={getattr(config, name)!r}" for name in WITHOUT_FLAGS if getattr(config, name) != DEFAULTS[name]
    ]:
        raise ValueError(f"Megatron-LM's layers have no flags for {', '.join(refused)}; expected their defaults")
    if "*" in config.unified_pattern and config.rotary_base % 1:
        raise ValueError(f"rotary_base is {config.rotary_base}; Megatron-LM takes a whole number")
    values = {name: getattr(config, name) for kind in _kinds(config.unified_pattern) for name in SHARED[kind]}
    values = {name: value for name, value in values.items() if value != DEFAULTS[name]}
    values |= {
        "hybrid_layer_pattern": config.unified_pattern,
        "padded_vocab_size": config.padded_vocab_size,
        "position_embedding_type": config.position_embedding_type,
        "num_attention_heads": config.num_attention_heads or 1,
        "group_query_attention": "num_query_groups" in values,
        "untie_embeddings_and_output_weights": not config.share_embeddings_and_output_weights,
        "normalization": "RMSNorm",
        "swiglu": True,
        "disable_bias_linear": True,
        "no_mhc_learned_output_contract": not config.mhc_learned_output_contract,
        "bf16" if config.dtype == "bfloat16" else "fp16": True,
    }
    values |= IMPLEMENTED_MHC if config.enable_mhc_connections else {}
    values |= {"rotary_base": int(config.rotary_base)} if "rotary_base" in values else {}
    flags = {"--" + FLAGS.get(name, name).replace("_", "-"): value for name, value in values.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items() if value is not False]
