"""The checked, differentiable entry point."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..batch import Batch
from ..checks import FLOATS, HALF, check_tensor
from ..norm import rms_norm
from . import twins
from .compiled import opaque, packed_batch
from .layout import HEAD_DIM_MULTIPLE, L2_EPS, Geometry, Saved, Stream, check_sizes, geometry


def dense(x: Tensor) -> Tensor:
    """x in the contiguous, aligned form that the kernels read."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


class GatedDeltaProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        segments: Tensor,
        shape: Geometry,
        scale: float,
        final: bool,
        save: bool,
        initial: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        stream = Stream(*map(dense, inputs))
        blocks = twins.plan_blocks(segments, len(stream.q), 0, shape)
        initial = None if initial is None else dense(initial)
        out, state, saved = twins.forward(segments, blocks, stream, initial, shape, scale, final, save)
        ctx.save_for_backward(segments, blocks, *stream.for_backward(), *(saved or ()))
        ctx.shape, ctx.scale = shape, scale
        return out, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor, final_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        segments, blocks, *inputs, states, residuals = ctx.saved_tensors
        final_grad = None if final_grad is None else dense(final_grad)
        kept = (segments, blocks, Stream(*inputs), Saved(states, residuals))
        grads, initial_grad = twins.backward(
            *kept, dense(out_grad), final_grad, ctx.shape, ctx.scale, ctx.needs_input_grad[5]
        )
        return None, None, None, None, None, initial_grad, *grads


def _recurrence_like(tensors: list[Tensor], householder: int, precise: bool, scale: float, final: bool) -> list[Tensor]:
    segments, q, _, v, g = tensors[:5]
    out = v.new_empty(q.shape[0], *v.shape[1:])
    return [out, g.new_empty(segments.shape[0], *v.shape[1:], q.shape[2])] if final else [out]


@opaque(_recurrence_like)
def recurrence(tensors: list[Tensor], householder: int, precise: bool, scale: float, final: bool) -> list[Tensor]:
    """The segments, a `Stream` and perhaps the initial states -> the output and, if asked, the final states."""
    segments, q, k, v, g, beta, *initial = tensors
    shape = geometry(v.shape[1], q.shape[1], q.shape[2], v.shape[2], householder, precise)
    save = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    start = initial[0] if initial else None
    out, state = GatedDeltaProduct.apply(segments, shape, scale, final, save, start, q, k, v, g, beta)
    return [out, state] if final else [out]


@opaque(lambda tensors: [tensors[0].new_empty(tensors[0].shape)])
def unit_rows(tensors: list[Tensor]) -> list[Tensor]:
    [x], width = tensors, tensors[0].shape[1]
    return [rms_norm(x, torch.full((width,), width**-0.5, dtype=torch.float32, device=x.device), L2_EPS / width)]


def l2_norm(x: Tensor) -> Tensor:
    return unit_rows([x.flatten(0, -2)])[0].view(x.shape)


def pad_heads(x: Tensor, axes: int = 1) -> Tensor:
    """Zeros up to a width that the kernels take; they change no sum."""
    padding = [side for size in reversed(x.shape[-axes:]) for side in (0, -size % HEAD_DIM_MULTIPLE)]
    return F.pad(x, padding) if any(padding) else x


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int = 3,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    max_beta: float = 2.0,
) -> tuple[Tensor, Tensor | None]:
    """Per token: S <- exp(g) S; `num_householder` (M) times S <- S + k (x) beta (v - S^T k); o = scale S^T q.

    q is [B, T, G, K], k [B, T * M, G, K] and v [B, T * M, H, V], all bf16 or all fp16, with G dividing H. g [B, T, H]
    is the log decay, or None for none, and beta is [B, T * M, H]. `cu_seqlens` [N + 1] packs N sequences into B = 1.
    States are [N, H, K, V]. `scale` defaults to K^-0.5. Returns o [B, T, H, V] and the fp32 final state or None.

    Resuming from a returned state keeps the bits only after a multiple of 32 // M tokens. `max_beta` = 1 promises
    that no beta is larger, and selects a faster arithmetic with other bits. Under torch.compile there is no graph
    break, and the backward repeats the forward.
    """
    check_tensor("q", q, ["batch", "tokens", "groups", "key_dim"], HALF)
    check_tensor("v", v, ["batch", "tokens * num_householder", "heads", "value_dim"], [q.dtype], q.device)
    (batch, tokens, groups, key_dim), (heads, value_dim) = q.shape, v.shape[2:]
    check_sizes(heads, groups, key_dim, value_dim, num_householder)
    rows = tokens * num_householder
    check_tensor("k", k, [batch, rows, groups, key_dim], [q.dtype], q.device)
    check_tensor("v", v, [batch, rows, heads, value_dim])
    check_tensor("beta", beta, [batch, rows, heads], FLOATS, q.device)
    g = q.new_zeros(batch, tokens, heads, dtype=torch.float32) if g is None else g
    check_tensor("g", g, [batch, tokens, heads], FLOATS, q.device)
    scale = key_dim**-0.5 if scale is None else float(scale)
    if not -math.inf < scale < math.inf:  # torch.compile cannot trace isfinite on a symbolic size
        raise ValueError(f"scale is {scale}; expected a finite number or None")
    if not 0 < max_beta <= 2:
        raise ValueError(f"max_beta is {max_beta}; expected a number in (0, 2]")
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"cu_seqlens needs sequences packed in one row, but q has a batch of {batch}")
    sequences = (
        Batch.uniform(batch, tokens, q.device) if cu_seqlens is None else packed_batch(cu_seqlens, tokens, q.device)
    )
    initial = []
    if initial_state is not None:
        check_tensor(
            "initial_state", initial_state, [len(sequences.segments), heads, key_dim, value_dim], FLOATS, q.device
        )
        initial = [pad_heads(initial_state.float(), 2).mT]

    if use_qk_l2norm_in_kernel:
        q, k = l2_norm(q), l2_norm(k)
    inputs = [x.flatten(0, 1) for x in (pad_heads(q), pad_heads(k), pad_heads(v), g.float(), beta.float())]
    out, *final = recurrence(
        [sequences.segments, *inputs, *initial], num_householder, max_beta > 1, scale, bool(output_final_state)
    )
    state = final[0][:, :, :value_dim, :key_dim].mT.contiguous() if final else None
    return out[..., :value_dim].unflatten(0, (batch, tokens)).contiguous(), state
