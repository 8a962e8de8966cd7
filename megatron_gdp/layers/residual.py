"""What the GDP, attention and MLP layers have in common."""

from abc import ABC, abstractmethod

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from .context import PassContext
from .weights import Metadata, Offsets, RMSNorm, ShardedModule


class ResidualLayer(ShardedModule, ABC):
    """x + branch(input_norm(x)) for packed rows [rows, 1, hidden], with the sum taken inside the output projection."""

    norm_keys: tuple[str, str]  # how the keys of `input_norm` begin in the module, and in a checkpoint

    def __init__(self, config: TransformerConfig, layer_number: int, pg_collection: ProcessGroupCollection) -> None:
        super().__init__(pg_collection.tp)
        self.config, self.layer_number = config, layer_number

    @property
    @abstractmethod
    def input_norm(self) -> RMSNorm: ...

    @abstractmethod
    def branch(self, normed: Tensor, context: PassContext, residual: Tensor | None = None) -> Tensor: ...

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        return self.branch(self.input_norm(x), context, x)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        """The norm is stored where Megatron's default, Transformer Engine layers keep it."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        own, stored = self.norm_keys
        apply_prefix_mapping(sharded, {prefix + own: prefix + stored})
        return sharded
