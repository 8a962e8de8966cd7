"""What the GDP, attention and MLP layers have in common."""

from abc import ABC, abstractmethod

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from .context import PassContext
from .weights import RMSNorm, ShardedModule


class ResidualLayer(ShardedModule, ABC):
    """x + branch(input_norm(x)) for packed rows [rows, 1, hidden], with the sum taken inside the output projection."""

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
