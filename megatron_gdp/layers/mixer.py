"""The gated delta product mixer, with the parameters of Megatron's GatedDeltaProductMixer, and its residual layer."""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.utils import _split_tensor_factory
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import mark_keep_in_fp32
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.checks import check_tensor
from ..ops.convolution.layout import TAPS
from ..ops.mixer import MixerCache, MixerOptions, MixerShape, mixer_core
from . import limits
from .context import PassContext, describe_pass, from_rows, to_rows
from .parallel import Split
from .residual import ResidualLayer
from .weights import (
    Initializer,
    Metadata,
    Offsets,
    RMSNorm,
    ShardedModule,
    Weight,
    new_norm_weight,
    new_parameter,
    project_input,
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


def _decay_parameter(split: Split, initialize: Initializer) -> nn.Parameter:
    parameter = new_parameter(split.config, [split.config.mamba_num_heads], initialize, 0, torch.float32)
    vars(parameter).update(_no_weight_decay=True)
    return mark_keep_in_fp32(split.shard(parameter))


def _blocks(shape: MixerShape, ranks: int) -> tuple[dict[str, int], dict[str, int]]:
    """The blocks of rows in the projection and in the convolution, with the heads of `ranks` times `shape`."""
    steps, heads = range(shape.num_householder), shape.heads * ranks
    values, keys = heads * shape.value_dim, shape.groups * ranks * shape.key_dim
    conv = {f"V{m}": values for m in steps} | {f"K{m}": keys for m in steps} | {"Q": keys}
    return {"z": values} | conv | {f"b{m}": heads for m in steps} | {"a": heads}, conv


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
        tp, split = pg_collection.tp, Split(config, pg_collection)
        super().__init__(tp)
        self.config, self.layer_number, self.split = config, layer_number, split
        shape = MixerShape(
            heads=config.mamba_num_heads,
            groups=config.mamba_num_groups,
            key_dim=config.mamba_state_dim,
            value_dim=config.mamba_head_dim,
            num_householder=config.gdp_num_householder,
        )
        # What this rank runs. It holds the weights of all its context-parallel ranks.
        self.shape = dataclasses.replace(
            shape, groups=split.share("mamba_num_groups"), heads=split.share("mamba_num_heads")
        )
        self.blocks = _blocks(self.shape, split.cp_size)
        self.recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
        self.options = MixerOptions(
            negative_eigenvalues=negative_eigenvalues,
            decay_floor=config.gdp_g_clamp_value,
            norm_before_gate=norm_before_gate,
            norm_per_head=norm_per_head,
            norm_eps=norm_eps,
        )
        self.in_proj = split.input_projection(shape.projection_width, d_model)
        vars(self.in_proj.weight).update(use_muon=False)  # several projections in one, as Megatron's mixer notes
        taps = [shape.conv_width, 1, TAPS]
        self.conv1d = Weight(split.shard(new_parameter(config, taps, _initialize_conv, 0)), tp) if convolution else None
        self.dt_bias = _decay_parameter(split, _initialize_dt_bias) if decay else None
        self.A_log = _decay_parameter(split, _initialize_a_log) if decay else None
        self.shared_head_norm = shared_head_norm
        if shared_head_norm:
            norm_weight = mark_keep_in_fp32(new_norm_weight(config, shape.value_dim, None, dtype=torch.float32))
            vars(norm_weight).update(sum_gradients_across_tp_domain=True)  # a rank sees only its own heads
        else:
            norm_weight = split.shard(new_norm_weight(config, shape.inner_width, 0))
        self.norm = Weight(norm_weight, tp)
        self.out_proj = split.output_projection(d_model, shape.inner_width)

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: PassContext | None = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        residual: Tensor | None = None,
        input_norm: RMSNorm | None = None,
    ) -> tuple[Tensor, None]:
        """[s, b, h], after any `input_norm` -> the output plus any `residual`, and the bias that Megatron expects."""
        weight = self.in_proj.weight
        check_tensor(
            "hidden_states", hidden_states, ["sequence", "batch", weight.shape[1]], [weight.dtype], weight.device
        )
        length, sequences, _ = hidden_states.shape
        context = describe_pass(sequences, length, weight.device, inference_context, packed_seq_params, self.split)
        rows = to_rows(hidden_states)
        if self.recomputed and torch.is_grad_enabled():
            mixed = self._mix_recomputed(rows if input_norm is None else input_norm(rows), context)
        else:
            mixed = self._mix(project_input(self.in_proj, rows, input_norm), context)
        if context.exchange is None:
            return self.out_proj(from_rows(mixed, hidden_states), residual), None
        # Only the projection gives this rank its own rows back.
        return from_rows(self.out_proj(mixed, None if residual is None else to_rows(residual)), hidden_states), None

    def mamba_state_shapes_per_request(self) -> NoReturn:
        """The first thing that Megatron's inference engine asks of a mixer."""
        raise ValueError("the GDP mixer does not run in Megatron's inference engine. Generate with megatron_gdp.LLM")

    def _mix(self, projected: Tensor, context: PassContext) -> Tensor:
        conv = None if self.conv1d is None else self.conv1d.weight
        a_log, dt_bias, norm, exchange = self.A_log, self.dt_bias, self.norm.weight, context.exchange
        weights: tuple[Any, Any, Any, Any] = conv, a_log, dt_bias, norm
        ensure_params_ready(weights)  # overlap_param_gather waits by itself only for modules that are called
        if exchange is not None:
            projection_blocks, conv_blocks = (list(blocks.values()) for blocks in self.blocks)
            projected = exchange.to_heads(projected, projection_blocks)
            own_norm = norm if self.shared_head_norm else exchange.own(norm)
            weights = exchange.own(conv, conv_blocks), exchange.own(a_log), exchange.own(dt_bias), own_norm
        cache = context.cache(self.layer_number, MixerCache)
        mixed = mixer_core(projected, *weights, self.shape, self.options, context.batch, cache)
        return mixed if exchange is None else exchange.to_tokens(mixed)

    def _mix_recomputed(self, rows: Tensor, context: PassContext) -> Tensor:
        """The convolution, recurrence and norm are one autograd node, so either name recomputes all three."""
        again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        if "gdp_in_proj" in self.recomputed:
            return again(lambda rows: self._mix(self.in_proj(rows), context), rows)
        projected = self.in_proj(rows)
        return again(self._mix, projected, context) if "gdp_qkv" in self.recomputed else self._mix(projected, context)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        """Each block of rows in the projection and the convolution has its own key, so that it reshards by itself."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for key, blocks in zip((f"{prefix}in_proj.weight", f"{prefix}conv1d.weight"), self.blocks, strict=True):
            if key in sharded:
                sharded[key] = _split_tensor_factory(sharded[key], list(blocks.values()), list(blocks), 0)
        return sharded


class GDPLayer(ResidualLayer):
    norm_keys = "norm.", "mixer.in_proj.layer_norm_"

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

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        return self.mixer(x, context, residual=x, input_norm=self.input_norm)[0]
