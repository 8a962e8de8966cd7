"""The SwiGLU MLP, with the parameters of Megatron's gated MLP, and its residual layer."""

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from torch import Tensor

from . import limits
from .context import PassContext
from .parallel import Split, share
from .residual import ResidualLayer
from .weights import Metadata, Offsets, RMSNorm, ShardedModule, project_input


class SwiGLU(ShardedModule):
    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        limits.check_config("The SwiGLU MLP", limits.MLP, config, pg_collection)
        split, hidden, inner = Split(config, pg_collection), config.hidden_size, config.ffn_hidden_size
        share("ffn_hidden_size", inner, tensor_model_parallel_size=split.tp_size)
        super().__init__(split.tp)
        self.linear_fc1 = split.input_projection(2 * inner, hidden)
        self.linear_fc2 = split.output_projection(hidden, inner)

    def forward(self, x: Tensor, residual: Tensor | None = None, norm: RMSNorm | None = None) -> Tensor:
        return self.linear_fc2(project_input(self.linear_fc1, x, norm, gated=True), residual)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        """The gate and the value halves of the first weight reshard separately."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        key, singleton = f"{prefix}linear_fc1.weight", (metadata or {}).get("singleton_local_shards", False)
        sharded[key] = apply_swiglu_sharded_factory(sharded[key], sharded_offsets, singleton)
        return sharded


class MLPLayer(ResidualLayer):
    norm_keys = "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"

    def __init__(
        self, config: TransformerConfig, layer_number: int, pg_collection: ProcessGroupCollection, **placement: object
    ) -> None:
        super().__init__(config, layer_number, pg_collection)
        self.pre_mlp_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.mlp = SwiGLU(config, pg_collection)

    @property
    def input_norm(self) -> RMSNorm:
        return self.pre_mlp_layernorm

    def branch(self, normed: Tensor, context: PassContext, residual: Tensor | None = None) -> Tensor:
        return self.mlp(normed, residual)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        return self.mlp(x, x, self.input_norm)
