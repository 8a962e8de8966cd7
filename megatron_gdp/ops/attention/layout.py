"""Sizes and buffers of attention."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import HALF
from ..gdp.layout import HEAD_DIM_MULTIPLE, MAX_HEAD_DIM, tile

# These fix the bits. Keys are absorbed a page at a time, and the softmax starts afresh in each split of pages.
PAGE_TOKENS = 64
SPLIT_PAGES = 8
MASS_LANES = 8  # a page's weights are folded to this many sums, which a tensor core leaves within each thread
LOWEST_TOP = -1e30  # finite, so that a row that sees no key of a page or split is left exactly as it was

# These fix only the order in which the gradients of the norms' weights are summed.
SPAN_TOKENS = 128
ROTATE_TOKENS = 16

MIN_HEAD_DIM = 16


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    groups: int  # of keys and values
    head_dim: int
    gated: bool = False

    def __post_init__(self) -> None:
        if self.heads < 1 or self.groups < 1 or self.heads % self.groups:
            raise ValueError(f"{self.heads} heads cannot share {self.groups} key groups; expected a positive multiple")
        if self.head_dim not in range(MIN_HEAD_DIM, MAX_HEAD_DIM + 1, HEAD_DIM_MULTIPLE):
            raise ValueError(
                f"head_dim is {self.head_dim!r}; attention needs a multiple of {HEAD_DIM_MULTIPLE} "
                f"from {MIN_HEAD_DIM} to {MAX_HEAD_DIM}"
            )

    @property
    def members(self) -> int:
        """Query heads in a group."""
        return self.heads // self.groups

    @property
    def head_tile(self) -> int:
        return tile(self.head_dim)

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def projection_width(self) -> int:
        return (1 + self.gated) * self.inner_width + 2 * self.groups * self.head_dim


class HeadNorm(NamedTuple):
    """RMSNorm of each query and key head, before the rotation."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    zero_centered: bool = False  # the gain is 1 + weight


class Heads(NamedTuple):
    """Views [rows, G, members or 1, D], whose groups are evenly spaced from one row to the next."""

    q: Tensor
    gate: Tensor | None
    k: Tensor
    v: Tensor

    @classmethod
    def of(cls, projected: Tensor, shape: AttentionShape) -> "Heads":
        heads = projected.unflatten(1, (shape.groups, -1, shape.head_dim))
        q, gate, k, v = heads.split([shape.members, shape.members * shape.gated, 1, 1], 2)
        return cls(q, gate if shape.gated else None, k, v)

    def with_new_q_and_k(self) -> "Heads":
        return self._replace(q=self.q.new_empty(self.q.shape), k=self.k.new_empty(self.k.shape))


@dataclass(frozen=True)
class AttentionCache:
    """One layer's pages, each [pages, PAGE_TOKENS, G, D]. Only what a sequence wrote there is ever used."""

    keys: Tensor
    values: Tensor

    @classmethod
    def allocate(cls, shape: AttentionShape, pages: int, dtype: torch.dtype, device: torch.device) -> "AttentionCache":
        if not 1 <= pages <= 2**31 // PAGE_TOKENS:
            raise ValueError(f"pages is {pages}; expected 1 to {2**31 // PAGE_TOKENS}")
        if dtype not in HALF:
            raise ValueError(f"dtype is {dtype}; expected torch.bfloat16 or torch.float16")
        size = (pages, PAGE_TOKENS, shape.groups, shape.head_dim)
        return cls(torch.empty(size, dtype=dtype, device=device), torch.empty(size, dtype=dtype, device=device))

    def tensors(self) -> list[Tensor]:
        return [self.keys, self.values]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def beside(self, heads: Heads) -> Heads:
        """`heads` with the keys and values of every page in place of their own."""
        k, v = (pool.flatten(0, 1).unsqueeze(2) for pool in self.tensors())
        return heads._replace(k=k, v=v)
