"""Megatron's own hybrid stack, with our mixer in its `M` layers: `--spec megatron_gdp.models.hybrid NAME`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.extensions.transformer_engine import HAVE_TE, TENorm
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_specs import gated_delta_product_stack_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from megatron.core.utils import get_pg_size
from torch import Tensor, nn

from ..layers import GDPMixer
from ..layers.parallel import OutputProjection
from ..layers.weights import Linear, Metadata, Offsets, new_norm_weight
from ..ops.norm import rms_norm
from ..specs import get_gdp_mixer_spec
from .weight_files import TE_KEYS

MEGATRON = gated_delta_product_stack_spec.submodules


class Norm(nn.Module):
    """Our RMSNorm, or Megatron's norm of any other kind.

    A norm is given no process group. This one has no sharded_state_dict, so its layer saves it with its own groups.
    """

    def __new__(cls, config: TransformerConfig | None = None, *args: Any, **kwargs: Any) -> Any:
        if config is None or config.normalization == "RMSNorm":  # copying passes no arguments
            return super().__new__(cls)
        return (TENorm if HAVE_TE else WrappedTorchNorm)(config, *args, **kwargs)

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = new_norm_weight(config, hidden_size, None, self.zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        # x is in fp32 under fp32_residual_connection.
        return rms_norm(x.to(self.weight.dtype), self.weight, self.eps, zero_centered=self.zero_centered)


class MixerLayer(MambaLayer):
    """Stores the empty `_extra_state` that the projections of Megatron's mixer ask a checkpoint for."""

    EXTRA_STATES = ("mixer.in_proj._extra_state", "mixer.out_proj._extra_state")

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        groups = {"tp_group": self.tp_group, "dp_cp_group": ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"]}
        extra = make_sharded_tensors_for_checkpoint(
            dict.fromkeys(self.EXTRA_STATES), prefix, {}, sharded_offsets, **groups
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | extra

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in self.EXTRA_STATES:
            state_dict.pop(prefix + key, None)
        super()._load_from_state_dict(state_dict, prefix, *args)


class SummedProjection(Linear):
    """Sharded by input channel, with the ranks' products added, as Megatron's row-parallel layers are."""

    def __init__(self, gathering: OutputProjection, sequence_parallel: bool) -> None:
        super().__init__(gathering.weight, gathering.tp_group)
        # Its elements were all drawn alike, so any shape will do.
        self.weight.data = self.weight.data.view(len(self.weight) * get_pg_size(self.tp_group), -1)
        vars(self.weight).update(partition_dim=1)
        self.sequence_parallel = sequence_parallel

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert residual is None, "Megatron's layer adds it"
        if self.sequence_parallel:
            return mappings.reduce_scatter_to_sequence_parallel_region(super().forward(x), self.tp_group)
        return mappings.reduce_from_tensor_model_parallel_region(super().forward(x), self.tp_group)


class DropInLayer(MixerLayer):
    """Holds the shards that a rank has under Megatron's own spec, and lists them in the same order.

    The distributed optimizer's default checkpoint is a rank's flat buffer, which any other layout would scramble.
    """

    mixer: GDPMixer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.mixer.out_proj, OutputProjection):
            self.mixer.out_proj = SummedProjection(self.mixer.out_proj, self.config.sequence_parallel)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Megatron's norm lies inside the mixer, ahead of its first projection."""
        leading = (self, self.mixer, self.norm)
        yield from sorted(super().named_modules(*args, **kwargs), key=lambda named: named[1] not in leading)


class LocalAttention(SelfAttention):
    """Megatron would take the norms of qk_layernorm from Transformer Engine, and refuses them in a spec without it."""

    def __init__(self, config: TransformerConfig, submodules: SelfAttentionSubmodules, **placement: object) -> None:
        if config.qk_layernorm and not config.qk_l2_norm:
            submodules = dataclasses.replace(submodules, q_layernorm=Norm, k_layernorm=Norm)
        super().__init__(config, submodules, **placement)


def _local_mtp() -> ModuleSpec:
    projections = dict.fromkeys(("eh_proj", "e_proj", "h_proj"), ColumnParallelLinear)
    parts = mtp.MultiTokenPredictionLayerSubmodules(enorm=Norm, hnorm=Norm, layer_norm=Norm, **projections)
    depth = ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)
    return ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=mtp.MultiTokenPredictionBlockSubmodules([depth]))


def _changed(layer: ModuleSpec, **parts: object) -> ModuleSpec:
    """One of Megatron's layers with other parts. An input norm among them is stored where TE's layers keep it."""
    # They too keep an MoE layer's norm by itself.
    keys = {norm: fused for norm, fused in TE_KEYS.items() if norm[:-1] in parts and layer is not MEGATRON.moe_layer}
    submodules = dataclasses.replace(layer.submodules, **parts, sharded_state_dict_keys_map=keys)
    return dataclasses.replace(layer, submodules=submodules)


def _local_layers() -> HybridStackSubmodules:
    """Megatron's attention, MLP and MoE layers without Transformer Engine, for which it has no hybrid spec."""
    column, row = ColumnParallelLinear, RowParallelLinear
    attention = ModuleSpec(
        LocalAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(linear_qkv=column, core_attention=DotProductAttention, linear_proj=row),
    )
    mlp = functools.partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    # The number of experts comes from the configuration; this one only says that there are some.
    moe = get_moe_module_spec(use_te=False, num_experts=1, moe_grouped_gemm=False)
    return HybridStackSubmodules(
        attention_layer=_changed(MEGATRON.attention_layer, input_layernorm=Norm, self_attention=attention),
        mlp_layer=_changed(MEGATRON.mlp_layer, pre_mlp_layernorm=Norm, mlp=mlp),
        moe_layer=_changed(MEGATRON.moe_layer, pre_mlp_layernorm=Norm, mlp=moe),
        mtp_block_spec=_local_mtp(),
        final_norm=Norm,
    )


def get_gdp_hybrid_stack_spec(use_te: bool = HAVE_TE, **mixer_options: bool | float) -> ModuleSpec:
    """Megatron's gated_delta_product_stack_spec with our mixer. `mixer_options` are those of get_gdp_mixer_spec."""
    if use_te and not HAVE_TE:
        raise ValueError("use_te is True, and Transformer Engine is not installed; install it, or pass False")
    mixer = _changed(MEGATRON.mamba_layer, norm=Norm, mixer=get_gdp_mixer_spec(**mixer_options))
    mixer = dataclasses.replace(mixer, module=DropInLayer if use_te else MixerLayer)
    layers = dataclasses.replace(MEGATRON if use_te else _local_layers(), mamba_layer=mixer)
    return ModuleSpec(HybridStack, submodules=layers)


gdp_hybrid_stack_spec = get_gdp_hybrid_stack_spec()
gdp_local_stack_spec = get_gdp_hybrid_stack_spec(use_te=False)
