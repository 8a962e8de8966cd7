"""Convolution, gates, recurrence and gated norm, for whole sequences or from a cache."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import convolution
from ..batch import Batch
from ..checks import FLOATS, HALF, check_tensor
from ..convolution.layout import TAPS, Weights
from ..gdp import twins as gdp
from ..gdp.layout import Saved, Stream
from ..gdp.op import dense
from ..norm import gated_norm_backward, gated_norm_forward
from .cached import continue_sequences
from .config import MixerCache, MixerOptions, MixerShape
from .plan import Plan


class WholeSequences(torch.autograd.Function):
    """One node, so that the projection has one gradient and not a sum of padded ones."""

    @staticmethod
    def forward(
        ctx: Any,
        segments: Tensor,
        plan: Plan,
        save: bool,
        projected: Tensor,
        norm_weight: Tensor,
        *weights: Tensor | None,
    ) -> Tensor:
        shape, at = plan.shape, plan.at
        blocks = gdp.plan_blocks(segments, len(projected), 0, shape)
        stream = Stream.empty(len(projected), shape, projected.dtype, projected.device)
        convolution.forward(segments, blocks, projected, Weights(*weights), stream, None, None, 0, shape, at)
        out, _, saved = gdp.forward(segments, blocks, stream, None, shape, plan.scale, False, save)
        kept = (*weights, *stream.for_backward(), *(saved or ()))
        ctx.save_for_backward(segments, blocks, projected, norm_weight, out, *kept)
        ctx.plan = plan
        return gated_norm_forward(out.flatten(1), projected[:, : at.v], norm_weight, *plan.norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        segments, blocks, projected, norm_weight, out, *rest = ctx.saved_tensors
        weights, stream, saved = Weights(*rest[:3]), Stream(*rest[3:8]), Saved(*rest[8:])
        shape, at, scale, norm = ctx.plan
        gate_grad = out.new_empty(len(out), at.v)
        out_grad, norm_grad = gated_norm_backward(
            dense(grad), out.flatten(1), projected[:, : at.v], norm_weight, gate_grad, *norm
        )
        grads, _ = gdp.backward(segments, blocks, stream, saved, out_grad.view_as(out), None, shape, scale, False)
        projected_grad = torch.empty_like(projected)  # only now, in memory that the recurrence has given back
        word = torch.int64 if at.width % 4 == 0 else out.dtype  # a strided copy moves one element at a time
        projected_grad[:, : at.v].view(word).copy_(gate_grad.view(word))
        weight_grads = convolution.backward(segments, projected, weights, grads, projected_grad, shape, at)
        return None, None, None, projected_grad, norm_grad, *weight_grads


def mixer_core(
    projected: Tensor,
    conv_weight: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    norm_weight: Tensor,
    shape: MixerShape,
    options: MixerOptions,
    batch: Batch,
    cache: MixerCache | None = None,
) -> Tensor:
    """[rows, z | v | k | q | b | a] -> [rows, H * V], with the same bits however the sequences are cut into passes.

    Without a cache the segments are whole sequences and the result is differentiable. With one, nothing waits for the
    GPU, so the segment table is trusted. No `conv_weight` means no convolution; no `a_log` and `dt_bias`, no decay.
    With a norm for each head, the heads may share a `norm_weight` of [V].
    """
    check_tensor("projected", projected, ["rows", shape.projection_width], HALF)
    device = projected.device
    check_tensor("norm_weight", norm_weight, ["channels"], FLOATS, device)
    if not (options.norm_per_head and len(norm_weight) == shape.value_dim):
        check_tensor("norm_weight", norm_weight, [shape.inner_width])
    batch.check(device, cache is not None)
    if batch.bidirectional:
        raise ValueError("batch.bidirectional is True; a recurrence is causal, and only attention can do that")
    if conv_weight is not None:
        check_tensor("conv_weight", conv_weight, [shape.conv_width, 1, TAPS], [projected.dtype], device)
    if (a_log is None) != (dt_bias is None):
        raise ValueError("a_log and dt_bias must both be tensors, or both be None for no decay")
    for name, tensor in (("a_log", a_log), ("dt_bias", dt_bias)):
        if tensor is not None:
            check_tensor(name, tensor, [shape.heads], [torch.float32], device)
    weights = Weights(*(None if x is None else x.contiguous() for x in (conv_weight, a_log, dt_bias)))
    plan, projected = Plan.of(shape, options), projected.contiguous()
    if cache is None:
        save = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (projected, norm_weight, *weights)
        )
        return WholeSequences.apply(batch.segments, plan, save, projected, norm_weight, *weights)

    if cache.shape != shape:
        raise ValueError(f"cache was allocated for {cache.shape}; expected {shape}")
    check_tensor("cache", cache.history, None, [projected.dtype], device)
    if batch.max_step > cache.max_step:
        raise ValueError(f"batch.max_step is {batch.max_step}; the cache was allocated for at most {cache.max_step}")
    with torch.no_grad():
        return continue_sequences(projected, weights, norm_weight, plan, batch, cache)
