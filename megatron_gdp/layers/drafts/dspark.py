"""DSpark: a block of drafts in one pass, a Markov head that ties each to the one before, and a confidence head."""

import dataclasses

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ...ops.arithmetic import eager
from ..context import PassContext
from ..embedding import embed
from ..mlp import MLPLayer
from ..rotary import Rope
from ..weights import Linear, Weight, new_parameter
from .head import Context, DraftAttentionLayer, DraftHead, Layers, new_linear, new_norm


class DSpark(DraftHead):
    """Position t of each layer's cache holds the target's features of token t, and depends on no later token."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        groups: ProcessGroupCollection,
        rope: Rope,
        taps: tuple[int, ...],
        layers: int,
        block_size: int,
        markov_shape: tuple[int, int],  # the padded vocabulary and the rank
    ) -> None:
        super().__init__(groups.tp)
        self.taps, self.block_size = taps, block_size
        hidden, rank = config.hidden_size, markov_shape[1]
        self.fc, self.hnorm = new_linear(config, hidden, len(taps) * hidden, groups), new_norm(config)
        self.mask_embedding = new_parameter(config, [1, hidden], config.init_method, None)
        self.layers = Layers(
            layer
            for number in range(layer_number, layer_number + layers)
            for layer in (DraftAttentionLayer(config, number, groups, rope), MLPLayer(config, number, groups))
        )
        self.final_layernorm = new_norm(config)
        # No norm follows this embedding, so it starts at the scale of a norm's output.
        self.markov_embedding = Weight(new_parameter(config, markov_shape, nn.init.normal_, 0), groups.tp)
        self.markov_proj = Linear(new_parameter(config, markov_shape, config.output_layer_init_method, 0), groups.tp)
        self.confidence_proj = Linear(new_parameter(config, [1, hidden + rank], config.init_method, None), groups.tp)

    def write(self, auxiliary: Tensor, context: Context) -> None:
        """Store every layer's keys and values for the target's rows."""
        x = self.hnorm(self.fc(auxiliary)).unsqueeze(1)
        for layer in self.layers:
            if isinstance(layer, DraftAttentionLayer):
                layer.self_attention.write(x, context)

    def block(self, embedded: Tensor, context: Context) -> Tensor:
        """Each sequence's last token, [n, hidden] -> normed rows [n * block_size, hidden]; row k gives draft k.

        The context has a segment of `block_size` rows for each, at the position of that token, which is the first
        that `write` has not seen. Their keys overwrite the cache from there on.
        """
        if isinstance(context, PassContext):
            context = dataclasses.replace(context, batch=dataclasses.replace(context.batch, bidirectional=True))
        masks = self.mask_embedding.expand(len(embedded), self.block_size - 1, -1)
        x = torch.cat([embedded.unsqueeze(1), masks], 1).flatten(0, 1).unsqueeze(1)
        for layer in self.layers:
            x = layer(x, context)
        return self.final_layernorm(x.squeeze(1))

    def markov(self, logits: Tensor, previous: Tensor) -> Tensor:
        """`logits` [n, padded vocabulary], corrected for the token before each, [n]. The ids are trusted."""
        return self.markov_proj(embed(previous, self.markov_embedding.weight), logits)

    def confidence_logits(self, hidden: Tensor, previous: Tensor) -> Tensor:
        before = embed(previous.flatten(), self.markov_embedding.weight).view(*previous.shape, -1)
        return self.confidence_proj(torch.cat([hidden, before], -1)).squeeze(-1).float()

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """fp32 [...]: how likely the draft of each row [..., hidden] is to be accepted, if those before it are."""
        logits = self.confidence_logits(hidden, previous)
        # On a CPU, torch's sigmoid rounds a value by its place in the tensor.
        return logits.sigmoid() if logits.is_cuda else eager.sigmoid(logits)
