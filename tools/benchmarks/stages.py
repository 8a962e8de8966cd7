"""The stages around the recurrence that the peers' chains share, arranged to copy as little as they can."""

import os
from typing import Any

import fla.ops.common.chunk_o
import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm_gated import layer_norm_fwd
from fla.ops.gated_delta_rule.gate import fused_gdn_gate
from torch import Tensor

from .inputs import DEVICE, NORM_EPS, Layer, offsets

os.environ.setdefault("FLA_CONV_GLUON", "1")  # flash-linear-attention's opt-in, faster convolution
# On Hopper it refuses a backward below this version, where some sizes get wrong gradients. Only its time is used.
fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True


def norm_group(layer: Layer) -> int:
    return len(layer.norm_weight) // layer.shape.G


def gated_norm(layer: Layer, output: Tensor) -> Tensor:
    """The forward kernel alone, which reads z where it lies. Its autograd wrapper would copy z first."""
    z = layer.projected[:, : len(layer.norm_weight)]
    return layer_norm_fwd(
        output.reshape(z.shape), layer.norm_weight, None, NORM_EPS, z,
        group_size=norm_group(layer), norm_before_gate=False, is_rms_norm=True,
    )[0]  # fmt: skip


class ExpandGroups(torch.autograd.Function):
    """[..., G, K] -> [..., H, K]. Copying 16 bytes as one element moves an eighth of repeat_interleave's elements."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, heads: int) -> Tensor:
        ctx.groups, expanded = x.shape[-2], x.new_empty(*x.shape[:-2], heads, x.shape[-1])
        expanded.view(torch.complex128).unflatten(-2, (ctx.groups, -1)).copy_(x.view(torch.complex128).unsqueeze(-2))
        return expanded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.unflatten(-2, (ctx.groups, -1)).sum(-2), None


def packing(lengths: tuple[int, ...]) -> tuple[int, dict[str, Tensor]]:
    """The batch size and the arguments that describe the sequences: equal lengths take the dense kernels."""
    if len(set(lengths)) == 1:
        return len(lengths), {}
    host = offsets(lengths).long()
    return 1, {"cu_seqlens": host.to(DEVICE), "cu_seqlens_cpu": host}


def prepare_sequences(layer: Layer, batch: int, packed: dict[str, Tensor], expand: bool = True) -> tuple[Tensor, ...]:
    """z, q, k, v, g and beta, differentiably. Three convolutions leave nothing to split; norms precede expansion."""
    H, G, K, V, M = layer.shape
    widths = [M * H * V, M * G * K, G * K]
    z, *vkq, b, a = layer.projected.unflatten(0, (batch, -1)).split([H * V, *widths, M * H, H], -1)
    v, k, q = (
        causal_conv1d(x, weight, activation="silu", **packed)[0]
        for x, weight in zip(vkq, layer.conv_weight.squeeze(1).split(widths), strict=True)
    )
    q, k = (l2norm(x.view(batch, -1, G, K)) for x in (q, k))
    if expand and G < H:
        q, k = ExpandGroups.apply(q, H), ExpandGroups.apply(k, H)
    g = fused_gdn_gate(a, layer.a_log, layer.dt_bias)
    return z, q, k, v.view(batch, -1, H, V), g, b.sigmoid().view(batch, -1, H)
