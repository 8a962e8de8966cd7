"""Attention of many drafts at once, for training: each branches off a sequence, which `attention_core` cannot mask.

This is plain PyTorch in fp32. It has no gather and no fused back end, whose gradients a GPU would sum with atomics.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...ops.attention.layout import Heads
from ...ops.batch import Batch
from ..attention import Attention
from ..weights import RMSNorm

MAX_SCORES = 1 << 27  # more than this many are made in pieces, and made again in the backward


def _turn(x: Tensor, norm: RMSNorm | None, turns: tuple[Tensor, Tensor] | None) -> Tensor:
    x = (x if norm is None else norm(x)).float()
    if turns is None:
        return x
    cosine, sine = turns
    a, b, rest = x.split([sine.shape[-1], sine.shape[-1], x.shape[-1] - 2 * sine.shape[-1]], -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], -1)


def _heads(attention: Attention, projected: Tensor, positions: Tensor) -> Heads:
    """Normed and rotated, each [lines, G, *positions.shape[1:], members or 1, D]."""
    heads, turns = Heads.of(projected, attention.shape), None
    if attention.rotary is not None:
        # The product wraps around, as a whole turn does.
        angles = (positions.reshape(-1, 1, 1, 1) * attention.rotary).float() * (math.tau / 2**64)
        turns = angles.cos(), angles.sin()

    def by_group(x: Tensor) -> Tensor:
        return x.unflatten(0, positions.shape).movedim(-3, 1)

    q, k = _turn(heads.q, attention.q_layernorm, turns), _turn(heads.k, attention.k_layernorm, turns)
    return Heads(by_group(q), heads.gate, by_group(k), by_group(heads.v.float()))


def _attend(q: Tensor, keys: Tensor, values: Tensor, own_keys: Tensor, own_values: Tensor, hidden: Tensor) -> Tensor:
    """q [lines, G, branches, queries, D] over a line's keys [lines, G, length, D] and its branch's own."""
    shared = (q.flatten(2, 3) @ keys.mT).unflatten(2, q.shape[2:4]).masked_fill(hidden[:, None, :, None], -math.inf)
    weights = torch.cat([shared, q @ own_keys.mT], -1).softmax(-1)
    shared, own = weights.split([keys.shape[2], own_keys.shape[3]], -1)
    return (shared.flatten(2, 3) @ values).view(q.shape) + own @ own_values


@dataclass
class Branches:
    """Takes the place of a PassContext and its caches, for one training pass.

    The trunk is the packed rows of `batch`, in lines of `length` rows that no sequence crosses. A branch sees the
    columns of its line from `first` to just before `fork`, and all its own rows so far, which sit at `fork` and on.
    """

    batch: Batch
    length: int
    first: Tensor  # int64 [lines, branches]
    fork: Tensor  # the same
    trunks: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values, by layer number
    grown: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the branches' own

    def write(self, attention: Attention, projected: Tensor) -> None:
        """Keep the keys and values of the trunk's rows."""
        columns = torch.arange(self.length, device=projected.device)
        heads = _heads(attention, projected, columns.expand(len(self.fork), -1))
        self.trunks[attention.layer_number] = heads.k.squeeze(3).contiguous(), heads.v.squeeze(3).contiguous()

    def grow(self, attention: Attention, projected: Tensor) -> Tensor:
        """Add equally many consecutive rows to each branch, and attend: [lines * branches * count, heads * D]."""
        layer, (lines, branches), device = attention.layer_number, self.fork.shape, projected.device
        done, count = self.grown[layer][0].shape[3] if layer in self.grown else 0, len(projected) // (lines * branches)
        heads = _heads(attention, projected, self.fork[:, :, None] + torch.arange(done, done + count, device=device))
        keys, values = heads.k.squeeze(4), heads.v.squeeze(4)
        if done:
            keys, values = torch.cat([self.grown[layer][0], keys], 3), torch.cat([self.grown[layer][1], values], 3)
        self.grown[layer] = keys, values
        q = heads.q.flatten(3, 4) * (attention.config.softmax_scale or attention.shape.head_dim**-0.5)
        columns = torch.arange(self.length, device=device)
        hidden = (columns < self.first[:, :, None]) | (columns >= self.fork[:, :, None])
        size, trunk = max(1, MAX_SCORES // (lines * attention.shape.heads * count * self.length)), self.trunks[layer]
        if size >= branches:
            out = _attend(q, *trunk, keys, values, hidden)
        else:
            pieces = zip(
                q.split(size, 2), keys.split(size, 2), values.split(size, 2), hidden.split(size, 1), strict=True
            )
            out = torch.cat([checkpoint(_attend, part, *trunk, *own, use_reentrant=False) for part, *own in pieces], 2)
        out = out.unflatten(3, (count, -1)).movedim(1, 3).flatten(0, 2)
        if heads.gate is not None:
            out = out * heads.gate.float().sigmoid()
        return out.to(projected.dtype).flatten(1)
