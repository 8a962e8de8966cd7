"""Hyper-connections around a residual layer, and the hc_head that ends them, under Megatron's parameter names."""

import functools

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import mark_keep_in_fp32
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from ..ops.hyper import InputNorm, Mixing, hyper_connect, hyper_head, mean_of_streams
from . import limits
from .context import PassContext
from .residual import ResidualLayer
from .weights import Initializer, ShardedModule, Weight, new_parameter


def _parameter(config: TransformerConfig, shape: list[int], initialize: Initializer) -> nn.Parameter:
    return mark_keep_in_fp32(new_parameter(config, shape, initialize, None, torch.float32))


class HyperConnection(ShardedModule):
    """The parameters of Megatron's HyperConnectionModule."""

    def __init__(self, config: TransformerConfig) -> None:
        limits.check_config("A hyper-connection", limits.HYPER, config, None)
        super().__init__(None)
        count, self.eps = config.mhc_num_residual_streams, config.layernorm_epsilon
        logits = count * (count + 2)
        self.mapping_proj = Weight(
            _parameter(config, [logits, count * config.hidden_size], nn.init.xavier_uniform_), None
        )
        gating = functools.partial(nn.init.constant_, val=config.mhc_init_gating_factor)
        self.alpha_pre, self.alpha_post, self.alpha_res = (_parameter(config, [1], gating) for _ in range(3))
        self.bias = _parameter(config, [logits], nn.init.zeros_)

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.mapping_proj.weight, self.bias, (self.alpha_pre, self.alpha_post, self.alpha_res), self.eps)


class HyperLayer(ShardedModule):
    """A GDP, attention or MLP layer whose residual is several streams."""

    def __init__(self, config: TransformerConfig, layer: ResidualLayer) -> None:
        super().__init__(layer.tp_group)
        self.config, self.layer_number = config, layer.layer_number
        self.inner_layer = layer
        self.hyper_connection = HyperConnection(config)

    def forward(self, streams: Tensor, context: PassContext, overwrite: bool = False) -> Tensor:
        """[rows, n, hidden] -> the same. `overwrite` gives `streams` up, for the result to use if autograd is off."""
        layer = self.inner_layer
        norm = layer.input_norm
        ensure_params_ready([norm.weight, *self.hyper_connection.parameters()])
        return hyper_connect(
            streams,
            lambda normed: layer.branch(normed.unsqueeze(1), context).squeeze(1),
            self.hyper_connection.mixing,
            InputNorm(norm.weight, norm.eps, norm.zero_centered),
            sinkhorn_iterations=self.config.mhc_sinkhorn_iterations,
            overwrite=overwrite,
        )


class HyperHead(nn.Module):
    """A mix-in, since Megatron keeps an hc_head's parameters on the decoder or the MTP layer itself."""

    def add_hc_head(self, config: TransformerConfig) -> None:
        limits.check_config("An hc_head", limits.HYPER, config, None)
        count = config.mhc_num_residual_streams
        self.hc_head_eps = config.layernorm_epsilon if config.mhc_learned_output_contract else None
        if config.mhc_learned_output_contract:
            self.hc_head_fn = _parameter(config, [count, count * config.hidden_size], nn.init.xavier_uniform_)
            self.hc_head_base = _parameter(config, [count], nn.init.zeros_)
            self.hc_head_scale = _parameter(config, [1], nn.init.ones_)

    def hc_head(self, streams: Tensor) -> Tensor:
        """[rows, n, hidden] -> [rows, hidden], before the final norm."""
        if self.hc_head_eps is None:
            return mean_of_streams(streams)
        return hyper_head(streams, Mixing(self.hc_head_fn, self.hc_head_base, (self.hc_head_scale,), self.hc_head_eps))
