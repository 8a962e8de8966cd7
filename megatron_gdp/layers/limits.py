"""Configuration fields that the layers cannot honour. They are refused by name, never ignored."""

from collections.abc import Mapping

import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_pg_size

from ..ops.checks import HALF
from ..ops.hyper import STREAM_COUNTS

type Allowed = Mapping[str, tuple[object, ...]]

GROUP_SIZES = {"tp": "tensor_model_parallel_size", "cp": "context_parallel_size", "pp": "pipeline_model_parallel_size"}
RECOMPUTED = ("gdp_in_proj", "gdp_qkv")

EVERY_LAYER: Allowed = {
    "params_dtype": HALF,
    "gtp_weight_remat_size": (1,),
    "dynamic_context_parallel": (False,),
    "linear_cp_mode": ("headwise",),
    "fp8": (None,),
    "fp4": (None,),
    "quant_recipe": (None,),
    "use_kitchen": (False,),
    "enable_autocast": (False,),
    "delay_wgrad_compute": (False,),
    "cpu_offloading": (False,),
    "fine_grained_activation_offloading": (False,),
    "init_model_with_meta_device": (False,),
    "cuda_graph_impl": ("none",),
}
MIXER: Allowed = {
    **EVERY_LAYER,
    "gdp_cutedsl_kernel": (False,),
}
MLP: Allowed = {
    **EVERY_LAYER,
    "gated_linear_unit": (True,),
    "activation_func": (F.silu,),
    "add_bias_linear": (False,),
    "glu_linear_offset": (0.0,),
    "activation_func_clamp_value": (None,),
    "activation_func_tanh_clamp_scale": (None,),
    "activation_func_tanh_clamp_scale_linear": (None,),
    "mlp_chunks_for_training": (1,),
}
ATTENTION: Allowed = {
    **EVERY_LAYER,
    "add_bias_linear": (False,),
    "add_qkv_bias": (False,),
    "attention_dropout": (0.0,),
    "softmax_type": ("vanilla",),
    "attn_logit_softcapping": (None,),
    "apply_query_key_layer_scaling": (False,),
    "window_size": (None,),
    "qk_l2_norm": (False,),
    "qk_clip": (False,),
    "log_max_attention_logit": (False,),
    "multi_latent_attention": (False,),
    "experimental_attention_variant": (None,),
    "rotary_interleaved": (False,),
    "no_rope_freq": (None,),
    "mrope_section": (None,),
    "yarn_rotary_scaling_factor": (None,),  # set beside position_embedding_type="yarn"; absent otherwise
}
OWN_STACK: Allowed = {
    **EVERY_LAYER,
    "virtual_pipeline_model_parallel_size": (None,),
    "tp_comm_overlap": (False,),
    "defer_embedding_wgrad_compute": (False,),
    "mtp_num_layers": (None, 0),
    "hidden_dropout": (0.0,),
    "normalization": ("RMSNorm",),
    "fp32_residual_connection": (False,),
    "apply_residual_connection_post_layernorm": (False,),
    "wide_residual": (None,),
    "moe_shortcut_connection": (False,),
    "recompute_granularity": (None, "selective"),
}
# For a stack whose projections are not our own.
STACK: Allowed = {**OWN_STACK, **dict.fromkeys(GROUP_SIZES.values(), (1,)), "recompute_granularity": (None,)}
HYPER: Allowed = {
    **EVERY_LAYER,
    "mhc_num_residual_streams": STREAM_COUNTS,
    "mhc_norm_eps_inside_sqrt": (True,),
    "mhc_keep_mappings_in_fp32": (True,),
    "use_fused_mhc": (False,),  # Megatron's own kernels
}


def check_config(
    owner: str, allowed: Allowed, config: TransformerConfig, groups: ProcessGroupCollection | None
) -> None:
    found = [(name, getattr(config, name, None)) for name in allowed]
    refused = {
        name: f"{name}={_show(value)} (use {' or '.join(map(_show, allowed[name]))})"
        for name, value in found
        if value not in allowed[name]
    }
    if config.recompute_granularity == "selective" and "recompute_granularity" in allowed:
        others = [name for name in config.recompute_modules if name not in RECOMPUTED]
        refused |= {name: f"{name!r} in recompute_modules (use {' or '.join(RECOMPUTED)})" for name in others}
    for key, name in GROUP_SIZES.items() if groups is not None else ():
        if (ranks := get_pg_size(getattr(groups, key))) != getattr(config, name):
            refused[name] = f"{name}={getattr(config, name)} with a {key} group of {ranks} (use the same size)"
    if refused:
        raise ValueError(f"{owner} does not support {', '.join(refused.values())}")


def _show(value: object) -> str:
    return getattr(value, "__name__", repr(value))
