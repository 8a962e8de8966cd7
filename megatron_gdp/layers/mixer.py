"""The gated delta product mixer, with the parameters of Megatron's GatedDeltaProductMixer, and its residual layer."""

import functools
import math

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.utils import _split_tensor_factory
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import mark_keep_in_fp32
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from ..ops.checks import check_tensor
from ..ops.convolution.layout import TAPS
from ..ops.mixer import MixerCache, MixerOptions, MixerShape, mixer_core
from . import limits
from .context import PassContext, describe_pass, from_rows, to_rows
from .residual import ResidualLayer
from .weights import (
    Initializer,
    Linear,
    Metadata,
    Offsets,
    RMSNorm,
    ShardedModule,
    Weight,
    new_norm_weight,
    new_parameter,
)

MAX_DECAY_RATE = 16.0
TIME_STEPS = (1e-3, 0.1)


def _initialize_conv(weight: Tensor) -> None:
    weight.uniform_(-(TAPS**-0.5), TAPS**-0.5)


def _initialize_a_log(a_log: Tensor) -> None:
    # A draw of exactly zero would give -inf.
    a_log.uniform_(0.0, MAX_DECAY_RATE).clamp_(min=1e-6).log_()


def _initialize_dt_bias(dt_bias: Tensor) -> None:
    """The inverse softplus of a log-uniform time step."""
    dt_bias.uniform_(math.log(TIME_STEPS[0]), math.log(TIME_STEPS[1])).exp_().expm1_().log_()


def _decay_parameter(config: TransformerConfig, initialize: Initializer) -> nn.Parameter:
    parameter = new_parameter(config, [config.mamba_num_heads], initialize, 0, torch.float32)
    vars(parameter).update(_no_weight_decay=True)
    return mark_keep_in_fp32(parameter)


class GDPMixer(ShardedModule):
    """The arguments up to `name` are those that Megatron's MambaLayer passes; the rest come from the spec."""

    def __init__(
        self,
        config: TransformerConfig,
        d_model: int,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        pp_layer_offset: int = 0,
        name: str | None = None,
        *,
        negative_eigenvalues: bool = False,
        decay: bool = True,
        convolution: bool = True,
        norm_before_gate: bool = False,
        norm_per_head: bool = False,
        shared_head_norm: bool = False,
        norm_eps: float = 1e-5,
    ) -> None:
        limits.check_config("The GDP mixer", limits.MIXER, config, pg_collection)
        if config.mamba_num_heads is None:
            raise ValueError("mamba_num_heads is None; the GDP mixer needs its number of heads")
        tp = pg_collection.tp
        super().__init__(tp)
        self.config, self.layer_number = config, layer_number
        self.shape = shape = MixerShape(
            heads=config.mamba_num_heads,
            groups=config.mamba_num_groups,
            key_dim=config.mamba_state_dim,
            value_dim=config.mamba_head_dim,
            num_householder=config.gdp_num_householder,
        )
        self.options = MixerOptions(
            negative_eigenvalues=negative_eigenvalues,
            decay_floor=config.gdp_g_clamp_value,
            norm_before_gate=norm_before_gate,
            norm_per_head=norm_per_head,
            norm_eps=norm_eps,
        )
        parameter = functools.partial(new_parameter, config)
        self.in_proj = Linear(parameter([shape.projection_width, d_model], config.init_method, 0), tp)
        self.conv1d = Weight(parameter([shape.conv_width, 1, TAPS], _initialize_conv, 0), tp) if convolution else None
        self.dt_bias = _decay_parameter(config, _initialize_dt_bias) if decay else None
        self.A_log = _decay_parameter(config, _initialize_a_log) if decay else None
        if shared_head_norm:
            norm_weight = mark_keep_in_fp32(new_norm_weight(config, shape.value_dim, None, dtype=torch.float32))
        else:
            norm_weight = new_norm_weight(config, shape.inner_width, 0)
        self.norm = Weight(norm_weight, tp)
        self.out_proj = Linear(parameter([d_model, shape.inner_width], config.output_layer_init_method, 1), tp)

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: PassContext | None = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """[s, b, h] -> the output, plus `residual` if given, and the bias that Megatron expects beside it."""
        weight = self.in_proj.weight
        check_tensor(
            "hidden_states", hidden_states, ["sequence", "batch", weight.shape[1]], [weight.dtype], weight.device
        )
        length, sequences, _ = hidden_states.shape
        context = describe_pass(sequences, length, hidden_states.device, inference_context, packed_seq_params)
        mixed = mixer_core(
            self.in_proj(to_rows(hidden_states)),
            None if self.conv1d is None else self.conv1d.weight,
            self.A_log,
            self.dt_bias,
            self.norm.weight,
            self.shape,
            self.options,
            context.batch,
            context.cache(self.layer_number, MixerCache),
        )
        return self.out_proj(from_rows(mixed, hidden_states), residual), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        """Each block of rows in the projection and the convolution has its own key, so that it reshards by itself."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        shape = self.shape
        steps, key_width = range(shape.num_householder), shape.groups * shape.key_dim
        conv = {f"V{m}": shape.inner_width for m in steps} | {f"K{m}": key_width for m in steps} | {"Q": key_width}
        projection = {"z": shape.inner_width} | conv | {f"b{m}": shape.heads for m in steps} | {"a": shape.heads}
        for key, blocks in ((f"{prefix}in_proj.weight", projection), (f"{prefix}conv1d.weight", conv)):
            if key in sharded:
                sharded[key] = _split_tensor_factory(sharded[key], list(blocks.values()), list(blocks), 0)
        return sharded


class GDPLayer(ResidualLayer):
    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        mixer: ModuleSpec,
        **placement: object,
    ) -> None:
        super().__init__(config, layer_number, pg_collection)
        self.norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.mixer = build_module(
            mixer, config, d_model=config.hidden_size, layer_number=layer_number, pg_collection=pg_collection
        )

    @property
    def input_norm(self) -> RMSNorm:
        return self.norm

    def branch(self, normed: Tensor, context: PassContext, residual: Tensor | None = None) -> Tensor:
        return self.mixer(normed, context, residual=residual)[0]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        """The norm is stored where Megatron's default, Transformer Engine layers keep it."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        apply_prefix_mapping(sharded, {f"{prefix}norm.": f"{prefix}mixer.in_proj.layer_norm_"})
        return sharded
