"""Megatron's wrappers of Transformer Engine's layers, in the places of our own Linear and RMSNorm."""

import copy
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as wrappers
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ..layers import AttentionLayer, GDPLayer, GDPStack, HyperLayer, Linear, MLPLayer, limits
from ..layers.weights import ShardedModule, Weight, has_main_grad
from ..ops.rows import as_rows
from .context import batch_invariant_gemms
from .gemm import RESIDUAL

LIMITS: limits.Allowed = {
    **limits.STACK,
    "tp_comm_overlap": (False,),
    "symmetric_ar_type": (None,),
    "batch_invariant_mode": (False,),
}
# The names of each layer's norm, its branch, and the branch's first and last projection.
PARTS: dict[type, tuple[str, str, str, str]] = {
    GDPLayer: ("norm", "mixer", "in_proj", "out_proj"),
    AttentionLayer: ("input_layernorm", "self_attention", "linear_qkv", "linear_proj"),
    MLPLayer: ("pre_mlp_layernorm", "mlp", "linear_fc1", "linear_fc2"),
}


class _AddedResidual(torch.autograd.Function):
    """Tells autograd of a sum that the GEMM has taken."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, residual: Tensor) -> Tensor:
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class _Projection(ShardedModule):
    """Comes before a wrapper among the bases, and gives it the weight, the call and the checkpoint of a Linear."""

    # Transformer Engine's extra state is all for FP8.
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def __init__(self, linear: Linear, config: TransformerConfig, **options: bool) -> None:
        config = copy.copy(config)
        config.perform_initialization = False
        config.disable_parameter_transpose_cache = True  # or a first microbatch would overwrite main_grad
        outputs, inputs = linear.weight.shape
        options |= {"bias": False, "skip_bias_add": False, "is_expert": False}
        wrapper: Any = super(ShardedModule, self)
        wrapper.__init__(inputs, outputs, config=config, init_method=None, tp_group=linear.tp_group, **options)
        self.weight = linear.weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.__dict__["fuse_wgrad_accumulation"] = has_main_grad(self.weight)
        token = RESIDUAL.set(None if residual is None else as_rows(residual))
        try:
            with batch_invariant_gemms():
                y, _ = super().forward(x)
        finally:
            RESIDUAL.reset(token)
        return y if residual is None else _AddedResidual.apply(y, residual)


class InProjection(_Projection, wrappers.TEColumnParallelLinear):
    pass


class OutProjection(_Projection, wrappers.TERowParallelLinear):
    pass


class FusedNorm(Weight):
    """Keeps a norm's weight under its name. The projection after it does the work."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class NormedInProjection(_Projection, wrappers.TELayerNormColumnParallelLinear):
    def __init__(self, linear: Linear, config: TransformerConfig, norm: FusedNorm) -> None:
        super().__init__(linear, config, gather_output=False)
        del self.layer_norm_weight
        self.fast_setattr("norm", norm)  # not as a child: the layer owns it

    def __getattr__(self, name: str) -> Any:
        borrowed = name == "layer_norm_weight" and "norm" in vars(self)
        return self.norm.weight if borrowed else super().__getattr__(name)


class TEStack(GDPStack):
    """Built as a GDPStack, whose parameters it keeps with their names, so that a seed gives both the same weights."""

    def __init__(self, config: TransformerConfig, *arguments: Any, **options: Any) -> None:
        limits.check_config("te_stack_spec", LIMITS, config, None)
        super().__init__(config, *arguments, **options)
        for outer in self.layers:
            layer: Any = outer.inner_layer if isinstance(outer, HyperLayer) else outer
            norm, name, first, last = PARTS[type(layer)]
            branch = getattr(layer, name)
            if layer is outer:
                setattr(layer, norm, fused := FusedNorm(layer.input_norm.weight, None))
                setattr(branch, first, NormedInProjection(getattr(branch, first), layer.config, fused))
            else:  # a hyper-connection applies the norm in its own kernel
                setattr(branch, first, InProjection(getattr(branch, first), layer.config, gather_output=False))
            setattr(branch, last, OutProjection(getattr(branch, last), layer.config, input_is_parallel=True))
