"""The decoder of a HybridModel. Megatron builds and checkpoints its layers; every pass runs them the same way."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_allocation import get_layer_type_list_from_layer_config_list
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import WrappedTensor, make_viewless_tensor
from torch import Tensor, nn

from ..ops.attention import rotary_steps
from ..ops.checks import check_tensor
from ..ops.hyper import expand_streams, mean_of_streams
from . import limits
from .context import PassContext, describe_pass, from_rows, to_rows
from .hyper import HyperHead, HyperLayer
from .parallel import Split
from .weights import RMSNorm, ShardedModule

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
    input_tensor: Tensor  # from the pipeline stage before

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
            limits.check_config("gdp_stack_spec", limits.OWN_STACK, layer_config, pg_collection)
        check_pattern(get_layer_type_list_from_layer_config_list(layer_config_list))
        super().__init__(
            config, submodules, layer_config_list=layer_config_list, pg_collection=pg_collection, **placement
        )
        if config.enable_mhc_connections:
            # Megatron has wrapped each layer in a hyper-connection of its own.
            self.layers = nn.ModuleList(HyperLayer(own.config, own.inner_layer) for own in self.layers)
            if self.post_process:
                self.add_hc_head(config)
        self.split = Split(config, pg_collection)
        for module in self.modules():
            if isinstance(module, ShardedModule):
                module.tp_group = pg_collection.tp  # so that only one rank saves a weight that all of them hold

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
        """[s, b, h] -> [s, b, h]. Every layer is causal within each sequence, and `attention_mask` plays no part.

        Between pipeline stages, the streams of hyper-connections lie side by side in the last axis.
        """
        width = self.config.hidden_size
        if not self.pre_process:
            hidden_states = self.input_tensor
            width *= self.config.mhc_num_residual_streams if self.config.enable_mhc_connections else 1
        if isinstance(hidden_states, WrappedTensor):
            hidden_states = hidden_states.unwrap()
        device, shape = next(self.parameters()).device, ["sequence", "batch", width]
        check_tensor("hidden_states", hidden_states, shape, [self.config.params_dtype], device)
        length, sequences, _ = hidden_states.shape
        context = describe_pass(sequences, length, device, inference_context, packed_seq_params, self.split)
        if rotary_pos_emb is not None and len(rotary_pos_emb) > 1:
            context = dataclasses.replace(context, rotary=self._rotary(rotary_pos_emb))
        output = from_rows(self.features(to_rows(hidden_states), context).hidden, hidden_states)
        # Megatron's pipeline frees what it has sent, which must not be a view.
        return output if self.post_process else make_viewless_tensor(output, output.requires_grad, keep_graph=True)

    def _rotary(self, table: Tensor) -> Tensor:
        """Megatron's table holds each angle twice, and those of position 1 are the frequencies."""
        frequencies = table[1].flatten().chunk(2)[0].double()
        if self.split.cp_size > 1:  # each rank may have only the rows of its own two chunks
            if len(table) < 4:
                raise ValueError(f"a context-parallel rank has {len(table)} tokens; the model's RoPE needs at least 4")
            dist.broadcast(frequencies, group=self.split.cp, group_src=0)
        return rotary_steps(frequencies)

    def features(
        self, embedded: Tensor, context: PassContext, taps: tuple[int, ...] = (), streams: bool = False
    ) -> Features:
        """One pass over packed rows [rows, hidden]. `taps` are indices into `layers`, in the order wanted."""
        hyper = self.config.enable_mhc_connections
        if taps and not all(type(tap) is int and 0 <= tap < len(self.layers) for tap in taps):
            raise ValueError(f"taps is {taps!r}; expected layer indices from 0 to {len(self.layers) - 1}")
        if streams and not hyper:
            raise ValueError("streams is True, but only a model with enable_mhc_connections has any; pass False")
        if self.split.token_parts > 1 and context.exchange is None:
            raise ValueError(
                "a PassContext needs all rows on every rank; under sequence or context parallelism, "
                "call forward() with packed_seq_params"
            )
        if not hyper:
            x = embedded.unsqueeze(1)
        elif self.pre_process:
            x = expand_streams(embedded, self.config.mhc_num_residual_streams)
        else:  # a copy, since the layers may overwrite it
            x = embedded.unflatten(1, (-1, self.config.hidden_size)).clone()
        tapped = {}
        for index, layer in enumerate(self.layers):
            x = layer(x, context, overwrite=True) if hyper else layer(x, context)
            if index in taps:
                tapped[index] = mean_of_streams(x) if hyper else x.squeeze(1)
        hidden = self.hc_head(x) if hyper and self.post_process else x.flatten(1)
        if self.post_process and self.post_layer_norm:
            hidden = self.final_norm(hidden)
        return Features(hidden, torch.cat([tapped[tap] for tap in taps], 1) if taps else None, x if streams else None)
