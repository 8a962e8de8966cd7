"""The eager twins of the attention forward."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic import eager
from ..paths.reference import Path, unfold
from ..segments.reference import split
from .layout import LOWEST_TOP, MASS_LANES, PAGE_TOKENS, SPLIT_PAGES, AttentionShape, Heads
from .rotate_reference import key_rows, rotate


class Softmax(NamedTuple):
    """For each row: the top score so far, and the sums of weights and of weighted values, relative to it."""

    top: Tensor
    mass: Tensor
    total: Tensor

    @classmethod
    def begin(cls, q: Tensor, lanes: int) -> "Softmax":
        top = q.new_full((*q.shape[:-1], 1), LOWEST_TOP, dtype=torch.float32)
        return cls(top, top.new_zeros(*q.shape[:-1], lanes), top.new_zeros(q.shape))

    def since(self, row: int) -> "Softmax":
        return Softmax(*(x[..., row:, :] for x in self))


def _absorb(state: Softmax, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: Tensor) -> None:
    scores = eager.dot(q, k.mT)
    scores[..., : len(hidden), :].masked_fill_(hidden, -torch.inf)
    top = torch.maximum(state.top, scores.amax(-1, keepdim=True) * scale)
    fade = eager.exp2(state.top - top)
    folded = weights = eager.exp2(eager.fma(scores, scale, -top))
    while folded.shape[-1] > MASS_LANES:
        folded = torch.add(*folded.chunk(2, -1))
    state.top.copy_(top)
    state.mass.mul_(fade).add_(folded)
    state.total.copy_(eager.dot(weights.to(v.dtype), v, state.total * fade))


def _merge(merged: Softmax, part: Softmax) -> None:
    top = torch.maximum(merged.top, part.top)
    earlier, later = eager.exp2(merged.top - top), eager.exp2(part.top - top)
    merged.top.copy_(top)
    merged.mass.mul_(earlier).add_(eager.row_sum(part.mass)[..., None] * later)
    merged.total.mul_(earlier).add_(part.total * later)


def by_group(x: Tensor) -> Tensor:
    """[tokens, G, members, D] -> [G, tokens * members, D]."""
    return x.transpose(0, 1).flatten(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, bidirectional: bool) -> Softmax:
    """The last tokens of a sequence, [tokens, G, members, D], over all its keys and values."""
    tokens, _, members, _ = q.shape
    end, position = len(k), len(k) - tokens
    q, log2_scale = by_group(q), q.new_tensor(scale * eager.LOG2_E, dtype=torch.float32)
    k, v = (F.pad(by_group(x), (0, 0, 0, -end % PAGE_TOKENS)) for x in (k, v))
    keys = torch.arange(k.shape[1], device=q.device)
    queries = keys[position:end].clamp(min=end - 1 if bidirectional else 0).repeat_interleave(members)
    merged = Softmax.begin(q, 1)
    for start in range(0, end, SPLIT_PAGES * PAGE_TOKENS):
        part = Softmax.begin(q, MASS_LANES)
        for first in range(start, min(start + SPLIT_PAGES * PAGE_TOKENS, end), PAGE_TOKENS):
            # Rows before `row` see none of the page, and rows from `clear` on see all of it.
            page = slice(first, first + PAGE_TOKENS)
            row, clear = (max(key - position, 0) * members for key in (page.start, page.stop))
            if bidirectional:
                row, clear = 0, len(queries)
            hidden = keys[page] > queries[row:clear, None]
            _absorb(part.since(row), q[:, row:], k[:, page], v[:, page], hidden, log2_scale)
        _merge(merged, part)
    return Softmax(*(x.unflatten(1, (tokens, members)).transpose(0, 1) for x in merged))


def _run(
    paths: list[Path],
    heads: Heads,
    pages: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    bidirectional: bool = False,
) -> None:
    for part, offsets, shared in paths:
        rows = torch.tensor(offsets, dtype=torch.int64, device=out.device) + part.start
        if part.slot < 0 or not part.tokens:
            out[rows] = 0
            continue
        keys = key_rows(part, pages)
        if isinstance(keys, Tensor):
            keys = torch.cat([keys[: part.position], keys[part.position :][offsets]])
        rows = rows[shared:]
        top, mass, total = _attend(heads.q[rows], heads.k[keys], heads.v[keys], scale, bidirectional)
        total = total * mass.reciprocal()
        if heads.gate is not None:
            total = total * eager.sigmoid(heads.gate[rows].float())
        out[rows] = total.to(out.dtype)
        if lse is not None:
            lse[:, rows] = (top + eager.log(mass) * eager.LOG2_E).flatten(1).T


def prefill(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    pages: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    max_step: int,
    shape: AttentionShape,
    scale: float,
    fresh: Heads | None = None,
) -> None:
    """Write `out` [rows, G, members, D], and `lse` [H, rows] in base 2, for the segments longer than a step.

    The keys and values of `fresh` are first written to the pages as they are.
    """
    if fresh is not None:
        rotate(segments, spans, fresh, heads, None, None, pages, max_step, shape)
    _run(unfold(split(segments, max_step, 1)[1], None), heads, pages, out, lse, scale)


def step(
    segments: Tensor,
    heads: Heads,
    pages: Tensor,
    out: Tensor,
    max_step: int,
    shape: AttentionShape,
    scale: float,
    paths: Tensor | None = None,
    bidirectional: bool = False,
    fresh: Heads | None = None,
) -> None:
    """Write `out` for the other segments, and zeros for padding."""
    if fresh is not None:
        rotate(segments, None, fresh, heads, None, None, pages, max_step, shape)
    _run(unfold(split(segments, max_step, 1)[0], paths), heads, pages, out, None, scale, bidirectional)
