"""The decoder of a HybridModel. Megatron builds and checkpoints its layers; every pass runs them the same way."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_allocation import get_layer_type_list_from_layer_config_list
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import WrappedTensor
from torch import Tensor, nn

from ..ops.attention import rotary_steps
from ..ops.checks import check_tensor
from ..ops.hyper import expand_streams, mean_of_streams
from . import limits
from .context import PassContext, describe_pass, from_rows, to_rows
from .hyper import HyperHead, HyperLayer
from .weights import RMSNorm

LAYER_KINDS = {"M": "GDP", "*": "attention", "-": "MLP"}


def check_pattern(symbols: Sequence[str]) -> None:
    names = {"E": "MoE", "/": "MTP", "|": "pipeline stages"}
    for symbol in symbols:
        if symbol not in LAYER_KINDS:
            raise ValueError(
                f"hybrid_layer_pattern has {symbol!r} ({names.get(symbol, 'another kind of layer')}), which is not "
                f"supported; use {', '.join(f'{key!r} ({kind})' for key, kind in LAYER_KINDS.items())}"
            )


class Features(NamedTuple):
    hidden: Tensor  # [rows, hidden], after the final norm
    auxiliary: Tensor | None  # [rows, taps * hidden]: the residual after each tapped layer, or its mean over streams
    streams: Tensor | None  # [rows, n, hidden], before the hc_head


class GDPStack(HybridStack, HyperHead):
    config: TransformerConfig
    layers: Any  # Megatron's ModuleList
    final_norm: RMSNorm

    def __init__(
        self,
        config: TransformerConfig,
        submodules: HybridStackSubmodules,
        *,
        layer_config_list: Sequence[TransformerConfig],
        pg_collection: ProcessGroupCollection,
        **placement: Any,
    ) -> None:
        for layer_config in (config, *layer_config_list):
            limits.check_config("gdp_stack_spec", limits.STACK, layer_config, pg_collection)
        check_pattern(get_layer_type_list_from_layer_config_list(layer_config_list))
        super().__init__(
            config, submodules, layer_config_list=layer_config_list, pg_collection=pg_collection, **placement
        )
        if config.enable_mhc_connections:
            # Megatron has wrapped each layer in a hyper-connection of its own.
            self.layers = nn.ModuleList(HyperLayer(own.config, own.inner_layer) for own in self.layers)
            self.add_hc_head(config)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        inference_context: PassContext | None = None,
        rotary_pos_emb: Tensor | None = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        **for_other_layers: object,
    ) -> Tensor:
        """[s, b, h] -> [s, b, h]. Every layer is causal within each sequence, and `attention_mask` plays no part."""
        if isinstance(hidden_states, WrappedTensor):
            hidden_states = hidden_states.unwrap()
        device, shape = next(self.parameters()).device, ["sequence", "batch", self.config.hidden_size]
        check_tensor("hidden_states", hidden_states, shape, [self.config.params_dtype], device)
        length, sequences, _ = hidden_states.shape
        context = describe_pass(sequences, length, hidden_states.device, inference_context, packed_seq_params)
        if rotary_pos_emb is not None and len(rotary_pos_emb) > 1:
            # Megatron's table holds each angle twice, and those of position 1 are the frequencies.
            frequencies = rotary_pos_emb[1].flatten().chunk(2)[0]
            context = dataclasses.replace(context, rotary=rotary_steps(frequencies.double()))
        return from_rows(self.features(to_rows(hidden_states), context).hidden, hidden_states)

    def features(
        self, embedded: Tensor, context: PassContext, taps: tuple[int, ...] = (), streams: bool = False
    ) -> Features:
        """One pass over packed rows [rows, hidden]. `taps` are indices into `layers`, in the order wanted."""
        hyper = self.config.enable_mhc_connections
        if taps and not all(type(tap) is int and 0 <= tap < len(self.layers) for tap in taps):
            raise ValueError(f"taps is {taps!r}; expected layer indices from 0 to {len(self.layers) - 1}")
        if streams and not hyper:
            raise ValueError("streams is True, but only a model with enable_mhc_connections has any; pass False")
        x = expand_streams(embedded, self.config.mhc_num_residual_streams) if hyper else embedded.unsqueeze(1)
        tapped = {}
        for index, layer in enumerate(self.layers):
            x = layer(x, context, overwrite=True) if hyper else layer(x, context)
            if index in taps:
                tapped[index] = mean_of_streams(x) if hyper else x.squeeze(1)
        hidden = self.hc_head(x) if hyper else x.squeeze(1)
        if self.post_process and self.post_layer_norm:
            hidden = self.final_norm(hidden)
        return Features(hidden, torch.cat([tapped[tap] for tap in taps], 1) if taps else None, x if streams else None)
