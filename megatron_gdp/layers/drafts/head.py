"""What the heads share: attention that can also write without attending and train on branches, and their base class."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ...ops import attention as attention_ops
from ...ops.attention import AttentionCache, HeadNorm
from ...ops.drafting import join_normed
from ..attention import Attention, AttentionLayer
from ..context import PassContext
from ..rotary import Rope
from ..weights import Linear, RMSNorm, ShardedModule, new_parameter
from .branches import Branches

type Context = PassContext | Branches


class Lookup(NamedTuple):
    """Embeddings that have yet to be read. A head that is given these saves launches, and has no gradient."""

    tokens: Tensor  # trusted
    table: Tensor


type Embedded = Tensor | Lookup


def side_by_side(enorm: RMSNorm, embedded: Embedded, hnorm: RMSNorm, state: Tensor) -> Tensor:
    if isinstance(embedded, Lookup):
        return join_normed(*embedded, state, (enorm.weight, hnorm.weight), enorm.eps, enorm.zero_centered)
    return torch.cat([enorm(embedded), hnorm(state)], 1)


def new_linear(config: TransformerConfig, outputs: int, inputs: int, groups: ProcessGroupCollection) -> Linear:
    return Linear(new_parameter(config, [outputs, inputs], config.init_method, 0), groups.tp)


def new_norm(config: TransformerConfig) -> RMSNorm:
    return RMSNorm(config, config.hidden_size, config.layernorm_epsilon)


class Layers(ShardedModule, nn.ModuleList):
    def __init__(self, layers: Iterable[ShardedModule]) -> None:
        super().__init__(None)
        self.extend(layers)

    if TYPE_CHECKING:  # each place in such a list has a type of its own

        def __getitem__(self, index: Any) -> Any: ...


class DraftAttention(Attention):
    def forward(self, x: Tensor, context: Context, residual: Tensor | None = None) -> Tensor:
        """On Branches, the first rows that a layer meets are the trunk, and later ones grow the branches."""
        if isinstance(context, PassContext):
            return super().forward(x, context, residual)
        projected = self.linear_qkv(x.squeeze(1))
        if self.layer_number in context.trunks:
            attended = context.grow(self, projected)
        else:
            context.write(self, projected)
            attended = attention_ops.attention_core(
                projected,
                self.shape,
                context.batch,
                rotary=self.rotary,
                norm=self._norm(),
                scale=self.config.softmax_scale,
            )
        return self.linear_proj(attended.unsqueeze(1), residual)

    def write(self, x: Tensor, context: Context) -> None:
        """Store the keys and values of `x` [rows, 1, width], and attend to nothing."""
        projected = self.linear_qkv(x.squeeze(1))
        if isinstance(context, Branches):
            context.write(self, projected)
            return
        cache = context.cache(self.layer_number, AttentionCache)
        if cache is None:
            raise ValueError("context has no caches; expected a PassContext with one for each of the head's layers")
        attention_ops.write_pages(projected, self.shape, context.batch, cache, rotary=self.rotary, norm=self._norm())

    def _norm(self) -> HeadNorm | None:
        q, k = self.q_layernorm, self.k_layernorm
        return None if q is None or k is None else HeadNorm(q.weight, k.weight, q.eps, q.zero_centered)


class DraftAttentionLayer(AttentionLayer):
    self_attention: DraftAttention

    def __init__(
        self, config: TransformerConfig, layer_number: int, groups: ProcessGroupCollection, rope: Rope | None
    ) -> None:
        super().__init__(config, layer_number, groups, rope)
        self.self_attention = DraftAttention(config, layer_number, groups, rope)


class DraftHead(ShardedModule):
    """Rows are packed and two-dimensional. With a PassContext, no method waits for the GPU."""

    taps: tuple[int, ...] = ()  # the target's layers whose output it reads
    reads_streams = False

    def attentions(self) -> list[DraftAttention]:
        """Those that need a cache for drafting."""
        return [module for module in self.modules() if isinstance(module, DraftAttention)]
