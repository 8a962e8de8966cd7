"""Sizes and buffers of the gated delta product."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

# These fix the bits. A chunk is the rows of the Householder-expanded stream that one triangular solve covers.
CHUNK_ROWS = 32
DECAY_FRACTION_BITS = 32
DECAY_LIMIT = 256.0  # on a token's |log2 decay|: already a clean reset, and a block's sum still fits 46 bits
ROUNDED_KEY_SLACK = 2.0**-6  # how far rounding a unit key can take beta * |k|^2 past 2, relatively
L2_EPS = 1e-6

# These fix only the gradients' bits. The forward keeps one state per block of chunks for the backward.
BLOCK_ROWS = 64
VALUE_TILE = 64

MAX_HOUSEHOLDER = 4
MAX_HEAD_DIM = 256
HEAD_DIM_MULTIPLE = 8  # the copy engine wants rows of whole 16 bytes


@dataclass(frozen=True)
class Geometry:
    """Every compile-time size. All are fields, so that all are in the compile cache's key."""

    heads: int
    groups: int
    key_dim: int
    value_dim: int
    householder: int
    precise: bool  # carry the inverse and the updates as two 16-bit terms, which beta above 1 needs
    terms: int
    group_heads: int
    key_tile: int
    value_tiles: int
    chunk_rows: int
    chunk_tokens: int
    query_tile: int
    block_chunks: int
    block_tokens: int
    block_query_tile: int


def check_sizes(heads: int, groups: int, key_dim: int, value_dim: int, num_householder: int) -> None:
    limits = {
        "num_householder": (num_householder, MAX_HOUSEHOLDER),
        "key_dim": (key_dim, MAX_HEAD_DIM),
        "value_dim": (value_dim, MAX_HEAD_DIM),
    }
    for name, (size, limit) in limits.items():
        if not isinstance(size, int) or not 1 <= size <= limit:
            raise ValueError(f"{name} is {size!r}; expected an integer from 1 to {limit}")
    if heads < 1 or groups < 1 or heads % groups:
        raise ValueError(f"{heads} value heads cannot share {groups} key groups; expected a positive multiple")


def tile(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


@functools.cache
def geometry(heads: int, groups: int, key_dim: int, value_dim: int, householder: int, precise: bool) -> Geometry:
    chunk_tokens, block_chunks = CHUNK_ROWS // householder, BLOCK_ROWS // CHUNK_ROWS
    return Geometry(
        heads,
        groups,
        key_dim,
        value_dim,
        householder,
        precise,
        terms=2 if precise else 1,
        group_heads=heads // groups,
        key_tile=tile(key_dim),
        value_tiles=triton.cdiv(value_dim, VALUE_TILE),
        chunk_rows=CHUNK_ROWS,
        chunk_tokens=chunk_tokens,
        query_tile=tile(chunk_tokens),
        block_chunks=block_chunks,
        block_tokens=block_chunks * chunk_tokens,
        block_query_tile=tile(block_chunks * chunk_tokens),
    )


class Stream(NamedTuple):
    """The recurrence's inputs or their gradients, contiguous."""

    q: Tensor  # [tokens, G, K]
    k: Tensor  # [tokens * M, G, K]
    v: Tensor  # [tokens * M, H, V]
    g: Tensor  # [tokens, H], fp32 natural log
    beta: Tensor  # [tokens * M, H], fp32

    @classmethod
    def empty(cls, tokens: int, shape: Geometry, dtype: torch.dtype, device: torch.device) -> "Stream":
        rows = tokens * shape.householder
        return cls(
            torch.empty(tokens, shape.groups, shape.key_dim, dtype=dtype, device=device),
            torch.empty(rows, shape.groups, shape.key_dim, dtype=dtype, device=device),
            torch.empty(rows, shape.heads, shape.value_dim, dtype=dtype, device=device),
            torch.empty(tokens, shape.heads, dtype=torch.float32, device=device),
            torch.empty(rows, shape.heads, dtype=torch.float32, device=device),
        )

    def for_backward(self) -> "Stream":
        """The backward reads the saved residuals and not the values, so only their shape is kept."""
        return self._replace(v=self.v.new_zeros(()).expand_as(self.v))


class Saved(NamedTuple):
    """What the forward keeps for the backward, per block and head."""

    states: Tensor  # the state at the block's start, rounded: [V, K]
    residuals: Tensor  # each row's v - S^T k: [BLOCK_ROWS, V]


class Memory(NamedTuple):
    """What each slot remembers: the state at its last chunk boundary, and the inputs since, in rings by position."""

    state: Tensor  # [slots, H, V, K], fp32
    rounded_state: Tensor  # the same in 16 bits, which is all that a step inside a chunk reads
    k: Tensor  # [slots, ring, M, G, K]
    v: Tensor  # [slots, ring, M, H, V]
    g: Tensor  # [slots, ring, H]
    beta: Tensor  # [slots, ring, M, H]

    @classmethod
    def zeros(cls, slots: int, max_step: int, shape: Geometry, dtype: torch.dtype, device: torch.device) -> "Memory":
        # An open chunk, the drafts that the last step had accepted, and this step.
        ring = (shape.chunk_tokens - 1) + (max_step - 1) + max_step
        zeros = functools.partial(torch.zeros, slots, device=device)
        return cls(
            zeros(shape.heads, shape.value_dim, shape.key_dim, dtype=torch.float32),
            zeros(shape.heads, shape.value_dim, shape.key_dim, dtype=dtype),
            zeros(ring, shape.householder, shape.groups, shape.key_dim, dtype=dtype),
            zeros(ring, shape.householder, shape.heads, shape.value_dim, dtype=dtype),
            zeros(ring, shape.heads, dtype=torch.float32),
            zeros(ring, shape.householder, shape.heads, dtype=torch.float32),
        )

    @property
    def ring(self) -> int:
        return self.g.shape[1]
