"""The checked entry points, and autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..batch import MAX_STEP, Batch
from ..checks import FLOATS, HALF, check_table, check_tensor
from ..gdp.op import dense
from . import twins
from .layout import PAGE_TOKENS, AttentionCache, AttentionShape, HeadNorm, Heads


class Plan(NamedTuple):
    shape: AttentionShape
    rotary: Tensor | None
    norm: HeadNorm | None
    scale: float

    @property
    def transforms(self) -> bool:
        """Whether attention sees other queries and keys than the projection's."""
        return self.rotary is not None or self.norm is not None

    def seen(self, heads: Heads) -> Heads:
        return heads.with_new_q_and_k() if self.transforms else heads


class WholeSequences(torch.autograd.Function):
    """One node, so that every kernel writes its own columns of one gradient of the projection."""

    @staticmethod
    def forward(ctx: Any, segments: Tensor, plan: Plan, projected: Tensor, *norm_weights: Tensor) -> Tensor:
        shape, rotary, norm, scale = plan
        spans, heads = twins.plan(segments, len(projected), 0), Heads.of(projected, shape)
        seen = plan.seen(heads)
        if plan.transforms:
            twins.rotate(segments, spans, heads, seen, rotary, norm, None, 0, shape)
        out = projected.new_empty(len(projected), shape.inner_width)
        lse = projected.new_empty(shape.heads, len(projected), dtype=torch.float32)
        twins.prefill(segments, spans, seen, None, out.view(heads.q.shape), lse, 0, shape, scale)
        ctx.save_for_backward(segments, spans, projected, seen.q, seen.k, out, lse, *norm_weights)
        ctx.plan = plan
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        segments, spans, projected, q, k, out, lse, *_ = ctx.saved_tensors
        shape, rotary, norm, scale = plan = ctx.plan
        projected_grad, norm_grads = torch.empty_like(projected), None
        heads, grads = Heads.of(projected, shape), Heads.of(projected_grad, shape)
        out, grad, seen_grads = out.view(q.shape), dense(grad).view(q.shape), plan.seen(grads)
        twins.backward(segments, spans, heads._replace(q=q, k=k), out, lse, grad, seen_grads, shape, scale)
        if plan.transforms:
            norm_grads = twins.rotate_backward(segments, spans, heads, seen_grads, grads, rotary, norm, shape)
        return None, None, projected_grad, *(() if norm_grads is None else norm_grads)


@torch.no_grad()
def continue_sequences(projected: Tensor, plan: Plan, batch: Batch, cache: AttentionCache, out: Tensor | None) -> None:
    """Write the pages, and attend if there is an `out`."""
    shape, rotary, norm, scale = plan
    segments, max_step, heads = batch.segments, max(batch.max_step, 1), Heads.of(projected, shape)
    pages, seen = _checked_pages(projected, shape, batch, cache), cache.beside(plan.seen(heads))
    # Keys that attention takes as they are need no launch of their own.
    fresh = None if plan.transforms or out is None else heads
    if batch.has_prefill:
        spans = twins.plan(segments, len(projected), max_step)
        if fresh is None:
            twins.rotate(segments, spans, heads, seen, rotary, norm, pages, max_step, shape)
        if out is not None:
            twins.prefill(segments, spans, seen, pages, out, None, max_step, shape, scale, fresh)
    if fresh is None:
        twins.rotate(segments, None, heads, seen, rotary, norm, pages, max_step, shape, batch.paths)
    if out is not None:
        twins.step(segments, seen, pages, out, max_step, shape, scale, batch.paths, batch.bidirectional, fresh)


def _checked_pages(projected: Tensor, shape: AttentionShape, batch: Batch, cache: AttentionCache) -> Tensor:
    device = projected.device
    if batch.pages is None:
        raise ValueError("batch.pages is None; attention with a cache needs the table of each slot's pages")
    check_table("batch.pages", batch.pages, ["slots", "pages"], torch.int32, device)
    for name, pool in (("cache.keys", cache.keys), ("cache.values", cache.values)):
        check_table(name, pool, [len(cache.keys), PAGE_TOKENS, shape.groups, shape.head_dim], projected.dtype, device)
    if batch.max_step > MAX_STEP:
        raise ValueError(f"batch.max_step is {batch.max_step}; expected at most {MAX_STEP}")
    return batch.pages


def _checked_norm(norm: HeadNorm, shape: AttentionShape, device: torch.device) -> HeadNorm:
    check_tensor("norm.q_weight", norm.q_weight, [shape.head_dim], FLOATS, device)
    check_tensor("norm.k_weight", norm.k_weight, [shape.head_dim], [norm.q_weight.dtype], device)
    if not 0 < norm.eps < math.inf:
        raise ValueError(f"norm.eps is {norm.eps}; expected a positive number")
    return HeadNorm(norm.q_weight.contiguous(), norm.k_weight.contiguous(), float(norm.eps), norm.zero_centered)


def _checked_plan(
    projected: Tensor, shape: AttentionShape, rotary: Tensor | None, norm: HeadNorm | None, scale: float | None
) -> Plan:
    check_tensor("projected", projected, ["rows", shape.projection_width], HALF)
    device, scale = projected.device, shape.head_dim**-0.5 if scale is None else scale
    if rotary is not None:
        check_table("rotary", rotary, ["pairs"], torch.int64, device)
        if not 1 <= len(rotary) <= shape.head_dim // 2:
            raise ValueError(f"rotary has {len(rotary)} pairs of channels; expected 1 to {shape.head_dim // 2}")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}; expected a positive number")
    norm = None if norm is None else _checked_norm(norm, shape, device)
    return Plan(shape, rotary, norm, float(scale))


def attention_core(
    projected: Tensor,
    shape: AttentionShape,
    batch: Batch,
    cache: AttentionCache | None = None,
    *,
    rotary: Tensor | None = None,
    norm: HeadNorm | None = None,
    scale: float | None = None,
) -> Tensor:
    """[rows, G * (q heads | gate heads | k | v) * D] -> [rows, H * D], with the same bits however sequences are cut.

    Without a cache the segments are whole sequences and the result is differentiable. With one, nothing waits for the
    GPU, so the segment and page tables are trusted, and a segment may share only pages that earlier calls filled.
    `rotary`, from `rotary_steps`, turns channel c with channel c + len(rotary). A gated shape multiplies the result by
    sigmoid(gate). `scale` defaults to 1 / sqrt(D).
    """
    plan, projected = _checked_plan(projected, shape, rotary, norm, scale), dense(projected)
    batch.check(projected.device, cache is not None)
    if cache is None:
        return WholeSequences.apply(batch.segments, plan, projected, *(plan.norm or ())[:2])
    out = projected.new_empty(len(projected), shape.groups, shape.members, shape.head_dim)
    continue_sequences(projected, plan, batch, cache, out)
    return out.flatten(1)


def write_pages(
    projected: Tensor,
    shape: AttentionShape,
    batch: Batch,
    cache: AttentionCache,
    *,
    rotary: Tensor | None = None,
    norm: HeadNorm | None = None,
) -> None:
    """Leave in `cache` what `attention_core` would, without attending."""
    plan = _checked_plan(projected, shape, rotary, norm, None)
    batch.check(projected.device, True)
    continue_sequences(dense(projected), plan, batch, cache, None)
