"""Causal self-attention, with the parameters of Megatron's SelfAttention, and its residual layer."""

import dataclasses

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from ..ops.attention import AttentionCache, AttentionShape, HeadNorm, attention_core, rotary_steps
from . import limits
from .context import PassContext
from .parallel import Split
from .residual import ResidualLayer
from .rotary import Rope
from .weights import RMSNorm, ShardedModule


class Attention(ShardedModule):
    rotary: Tensor | None

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        rope: Rope | None = None,
    ) -> None:
        limits.check_config("Attention", limits.ATTENTION, config, pg_collection)
        split, hidden = Split(config, pg_collection), config.hidden_size
        super().__init__(split.tp)
        self.config, self.layer_number = config, layer_number
        shape = AttentionShape(
            config.num_attention_heads, config.num_query_groups, config.kv_channels, config.attention_output_gate
        )
        groups = split.share("num_query_groups")
        self.shape = dataclasses.replace(shape, heads=groups * shape.members, groups=groups)  # what this rank runs
        self.linear_qkv = split.input_projection(shape.projection_width, hidden)
        self.q_layernorm, self.k_layernorm = (
            RMSNorm(config, shape.head_dim, config.layernorm_epsilon) if config.qk_layernorm else None for _ in "qk"
        )
        self.linear_proj = split.output_projection(hidden, shape.inner_width)
        weight = self.linear_proj.weight
        steps = None if rope is None else rotary_steps(rope.frequencies(shape.head_dim)).to(weight.device)
        self.register_buffer("rotary", steps, persistent=False)

    def forward(self, x: Tensor, context: PassContext, residual: Tensor | None = None) -> Tensor:
        """The packed rows of `context.batch`, [rows, 1, hidden] -> the output, plus `residual` if given."""
        if self.rotary is not None and context.rotary is not None:
            raise ValueError(
                "both the model's position_embedding_type and the spec's rope set a RoPE; "
                "use position_embedding_type='none', or a spec without rope"
            )
        q, k = self.q_layernorm, self.k_layernorm
        ensure_params_ready(norm.weight for norm in (q, k) if norm is not None)
        projected, exchange = self.linear_qkv(x.squeeze(1)), context.exchange
        attended = attention_core(
            projected if exchange is None else exchange.to_heads(projected),
            self.shape,
            context.batch,
            context.cache(self.layer_number, AttentionCache),
            rotary=context.rotary if self.rotary is None else self.rotary,
            norm=None if q is None or k is None else HeadNorm(q.weight, k.weight, q.eps, q.zero_centered),
            scale=self.config.softmax_scale,
        )
        if exchange is not None:
            attended = exchange.to_tokens(attended)
        return self.linear_proj(attended.unsqueeze(1), residual)


class AttentionLayer(ResidualLayer):
    norm_keys = "input_layernorm.", "self_attention.linear_qkv.layer_norm_"

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        rope: Rope | None = None,
        **placement: object,
    ) -> None:
        super().__init__(config, layer_number, pg_collection)
        self.input_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention = Attention(config, layer_number, pg_collection, rope)

    @property
    def input_norm(self) -> RMSNorm:
        return self.input_layernorm

    def branch(self, normed: Tensor, context: PassContext, residual: Tensor | None = None) -> Tensor:
        return self.self_attention(normed, context, residual)
