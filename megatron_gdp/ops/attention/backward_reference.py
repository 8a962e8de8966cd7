"""The eager twin of the attention backward."""

import torch
from torch import Tensor

from ..arithmetic import eager
from ..segments.reference import split
from .layout import AttentionShape, Heads

QUERIES_AT_ONCE = 256  # bounds the memory; on a GPU any multiple of 16 gives the same bits


def _sequence(heads: Heads, upstream: Tensor, lse: Tensor, expected: Tensor, grads: Heads, scale: float) -> None:
    """One sequence. A key's gradient adds up the first head's queries in order, then the next head's."""
    k, v = (x[:, :, 0].transpose(0, 1) for x in (heads.k, heads.v))
    dk, dv = (torch.zeros(k.shape, device=k.device) for _ in range(2))
    log2_scale, positions = lse.new_tensor(scale * eager.LOG2_E), torch.arange(len(upstream), device=k.device)
    for member in range(heads.q.shape[2]):
        for first in range(0, len(upstream), QUERIES_AT_ONCE):
            end = first + QUERIES_AT_ONCE
            q, do, logs, means = (x[first:end, :, member].transpose(0, 1) for x in (heads.q, upstream, lse, expected))
            scores = eager.dot(q, k[:, :end].mT).masked_fill(positions[:end] > positions[first:end, None], -torch.inf)
            weights = eager.exp2(eager.fma(scores, log2_scale, -logs))
            dscores = (weights * (eager.dot(do, v[:, :end].mT) - means)).to(q.dtype)
            grads.q[first:end, :, member] = (eager.dot(dscores, k[:, :end]) * scale).transpose(0, 1)
            dk[:, :end] = eager.dot(dscores.mT, q, dk[:, :end])
            dv[:, :end] = eager.dot(weights.to(q.dtype).mT, do, dv[:, :end])
    grads.k[:, :, 0], grads.v[:, :, 0] = (dk * scale).transpose(0, 1), dv.transpose(0, 1)


def backward(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    grads: Heads,
    shape: AttentionShape,
    scale: float,
) -> None:
    """Write `grads` for whole sequences. The gate cancels in the mean of the weights' gradients, so `out` is gated."""
    products, upstream = out_grad.float() * out.float(), out_grad
    if heads.gate is not None and grads.gate is not None:
        opening = eager.sigmoid(heads.gate.float())
        grads.gate.copy_(products * (1.0 - opening))
        upstream = (out_grad.float() * opening).to(out.dtype)
    expected, lse = eager.row_sum(products)[..., None], lse.T.reshape(*out.shape[:3], 1)
    for part in split(segments, 0, 1)[1]:
        rows = slice(part.start, part.start + part.tokens)
        own, own_grads = (Heads(x.q[rows], None, x.k[rows], x.v[rows]) for x in (heads, grads))
        _sequence(own, upstream[rows], lse[rows], expected[rows], own_grads, scale)
