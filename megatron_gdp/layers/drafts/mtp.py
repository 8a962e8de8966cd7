"""Multi-token prediction, under the parameter names of Megatron's hybrid MultiTokenPredictionBlock."""

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ...ops.hyper import InputNorm, hyper_connect
from ..embedding import embed
from ..hyper import HyperHead, HyperLayer
from ..mlp import MLPLayer
from ..rotary import Rope
from ..stack import Features
from ..weights import ShardedModule
from .head import (
    Context,
    DraftAttention,
    DraftAttentionLayer,
    DraftHead,
    Embedded,
    Layers,
    Lookup,
    new_linear,
    new_norm,
    side_by_side,
)


class Block(ShardedModule):
    def __init__(
        self, config: TransformerConfig, layer_number: int, groups: ProcessGroupCollection, rope: Rope | None
    ) -> None:
        super().__init__(groups.tp)
        self.config = config  # Megatron's schedules look for it
        layers = DraftAttentionLayer(config, layer_number, groups, rope), MLPLayer(config, layer_number, groups)
        self.layers = Layers(HyperLayer(config, layer) if config.enable_mhc_connections else layer for layer in layers)


class Depth(ShardedModule):
    """Its state is what its final norm gives, as the target's is."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, groups: ProcessGroupCollection, rope: Rope | None
    ) -> None:
        super().__init__(groups.tp)
        self.enorm, self.hnorm, self.final_layernorm = (new_norm(config) for _ in range(3))
        self.mtp_model_layer = Block(config, layer_number, groups, rope)
        self.add_projections(config, groups)

    def add_projections(self, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        self.eh_proj = new_linear(config, config.hidden_size, 2 * config.hidden_size, groups)

    def join(self, embedded: Embedded, state: Tensor) -> Tensor:
        return self.eh_proj(side_by_side(self.enorm, embedded, self.hnorm, state)).unsqueeze(1)

    def forward(self, embedded: Embedded, state: Tensor, context: Context) -> Tensor:
        attention, mlp = self.mtp_model_layer.layers
        return self.final_layernorm(mlp(attention(self.join(embedded, state), context), context).squeeze(1))

    def write(self, embedded: Embedded, state: Tensor, context: Context) -> None:
        layer = self.mtp_model_layer.layers[0]
        layer.self_attention.write(layer.input_norm(self.join(embedded, state)), context)

    def readout(self, state: Tensor) -> Tensor:
        return state


class HyperDepth(Depth, HyperHead):
    """Its state is the streams, side by side."""

    def add_projections(self, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        self.e_proj, self.h_proj = (new_linear(config, config.hidden_size, config.hidden_size, groups) for _ in "eh")
        self.add_hc_head(config)
        self.streams = config.mhc_num_residual_streams, config.hidden_size

    def join(self, embedded: Embedded, state: Tensor) -> Tensor:
        embedded = embed(*embedded) if isinstance(embedded, Lookup) else embedded
        normed = self.hnorm(state.unflatten(1, self.streams))
        return self.h_proj(normed, self.e_proj(self.enorm(embedded)).unsqueeze(1).expand_as(normed))

    def forward(self, embedded: Embedded, state: Tensor, context: Context) -> Tensor:
        streams = self.join(embedded, state)
        for layer in self.mtp_model_layer.layers:
            streams = layer(streams, context, overwrite=True)
        return streams.flatten(1)

    def write(self, embedded: Embedded, state: Tensor, context: Context) -> None:
        layer = self.mtp_model_layer.layers[0]
        norm = layer.inner_layer.input_norm

        def store(normed: Tensor) -> Tensor:
            layer.inner_layer.self_attention.write(normed.unsqueeze(1), context)
            return normed

        hyper_connect(
            self.join(embedded, state),
            store,
            layer.hyper_connection.mixing,
            InputNorm(norm.weight, norm.eps, norm.zero_centered),
            sinkhorn_iterations=layer.config.mhc_sinkhorn_iterations,
            overwrite=True,
        )

    def readout(self, state: Tensor) -> Tensor:
        return self.final_layernorm(self.hc_head(state.unflatten(1, self.streams)))


class MTP(DraftHead):
    """At position t, depth k (from 0) reads the state before it and token t + k + 1, and predicts the token after that.

    Drafting repeats depth 0 at later positions, on its own state.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        groups: ProcessGroupCollection,
        rope: Rope | None,
        depths: int,
    ) -> None:
        super().__init__(groups.tp)
        self.reads_streams = hyper = config.enable_mhc_connections
        self.state_width = config.hidden_size * (config.mhc_num_residual_streams if hyper else 1)
        kind = HyperDepth if hyper else Depth
        self.layers = Layers(kind(config, layer_number + depth, groups, rope) for depth in range(depths))

    def attentions(self) -> list[DraftAttention]:
        return super().attentions()[:1]

    def read(self, features: Features) -> Tensor:
        """The target's rows as states, [rows, state_width]."""
        return features.hidden if features.streams is None else features.streams.flatten(1)

    def forward(self, embedded: Embedded, state: Tensor, context: Context, depth: int = 0) -> Tensor:
        """The next state of each row, from its state and the embedding of the token after it."""
        return self.layers[depth](embedded, state, context)

    def write(self, embedded: Embedded, state: Tensor, context: Context) -> None:
        """Leave the cache as `forward` would, without attending."""
        self.layers[0].write(embedded, state, context)

    def readout(self, state: Tensor, depth: int = 0) -> Tensor:
        """Rows for the target's output weight."""
        return self.layers[depth].readout(state)
