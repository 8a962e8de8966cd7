"""EAGLE-3: one decoder layer that starts from several of the target's layers and then feeds on its own output."""

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ..mlp import MLPLayer
from ..rotary import Rope
from ..stack import Features
from .head import Context, DraftAttention, DraftHead, Embedded, new_linear, new_norm, side_by_side


class Eagle(DraftHead):
    """Position t holds the state of token t beside token t + 1, and predicts token t + 2."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        groups: ProcessGroupCollection,
        rope: Rope,
        taps: tuple[int, ...],
    ) -> None:
        super().__init__(groups.tp)
        self.taps, self.state_width = taps, config.hidden_size
        hidden = config.hidden_size
        self.fc = new_linear(config, hidden, len(taps) * hidden, groups)
        self.enorm, self.hnorm = new_norm(config), new_norm(config)
        self.self_attention = DraftAttention(config, layer_number, groups, rope)
        self.self_attention.linear_qkv = new_linear(
            config, self.self_attention.shape.projection_width, 2 * hidden, groups
        )
        self.mlp_layer = MLPLayer(config, layer_number, groups)
        self.final_layernorm = new_norm(config)

    def read(self, features: Features) -> Tensor:
        """The target's rows as states, [rows, state_width]."""
        return self.fc(features.auxiliary)

    def forward(self, embedded: Embedded, state: Tensor, context: Context) -> Tensor:
        """The next state of each row, from its state and the embedding of the token after it."""
        x = self.self_attention(self._join(embedded, state), context, state.unsqueeze(1))
        return self.mlp_layer(x, context).squeeze(1)

    def write(self, embedded: Embedded, state: Tensor, context: Context) -> None:
        """Leave the cache as `forward` would, and compute nothing else."""
        self.self_attention.write(self._join(embedded, state), context)

    def readout(self, state: Tensor) -> Tensor:
        """Rows for the target's output weight."""
        return self.final_layernorm(state)

    def _join(self, embedded: Embedded, state: Tensor) -> Tensor:
        return side_by_side(self.enorm, embedded, self.hnorm, state).unsqueeze(1)
