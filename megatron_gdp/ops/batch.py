"""The batch description: where each sequence starts, what it continues from, and where its state lives."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from .checks import INTEGERS, check_table, check_tensor

MAX_STEP = 8
ROUTE_BITS = (MAX_STEP - 1).bit_length()


class Column(IntEnum):
    """Columns of a segment table. A segment is a run of one sequence's tokens in consecutive rows of a pass."""

    START = 0  # its first row
    COUNT = 1  # its rows; 0 marks an unused table row
    SLOT = 2  # where its state lives; -1 marks padding, whose rows give zeros and touch no state
    POSITION = 3  # tokens of the sequence before it; at 0 the slot's contents are ignored
    SETTLED = 4  # POSITION + CONFIRMED of the slot's previous segment, and 0 for a new sequence
    CONFIRMED = 5  # its leading tokens that are no drafts, at least 1


class Node(IntEnum):
    """Columns of a table of paths, which has MAX_STEP rows for each segment: one for each draft, then unused ones."""

    ROUTE = 0  # the drafts from the last confirmed token to this one, ROUTE_BITS each, the first lowest
    LENGTH = 1  # how many they are
    # The rows whose outputs come from this path: bit 0 for the confirmed ones, and bit 1 + d for draft d. Each row is
    # owned by the last draft whose path holds it, so only leaves own any. Without drafts, the first node owns bit 0.
    OWNS = 2


class Move(IntEnum):
    """Columns of a table of accepted paths."""

    SLOT = 0
    POSITION = 1  # of the first draft
    ROUTE = 2  # as in Node
    LENGTH = 3


@dataclass(frozen=True)
class Batch:
    """One pass over packed rows. `segments` is int32 [n, len(Column)] on the device, sorted by START.

    Segments cover every row exactly once, and a slot appears once. With a cache, a segment of at most `max_step`
    tokens may end in drafts. A longer one is a prefill: all of it is confirmed, SETTLED equals POSITION, and
    `has_prefill` must be set. Without a cache each segment is a whole sequence.

    Attention with a cache also needs `pages`, int32 [slots, n]: the page that holds each run of a slot's positions.

    With `paths`, from `trace_paths`, a segment's drafts are a tree, and each sees only its ancestors. Caches store them
    in the order of their rows, like a chain, until `Rings.keep_paths` moves the accepted ones to their positions.
    With `bidirectional`, attention lets every row of a segment see all of it. `alone` says that all segments but one
    are padding, which lets a long prefill run faster and changes no bit.
    """

    segments: Tensor
    max_step: int = 0
    has_prefill: bool = True
    pages: Tensor | None = None
    paths: Tensor | None = None
    bidirectional: bool = False
    alone: bool = False

    def check(self, device: torch.device, cached: bool) -> None:
        check_table("batch.segments", self.segments, ["segments", len(Column)], torch.int32, device)
        if self.paths is not None:
            check_table("batch.paths", self.paths, [len(self.segments), MAX_STEP, len(Node)], torch.int32, device)
            if not cached:
                raise ValueError("batch.paths was given without a cache; a tree continues a cached sequence")
        if self.bidirectional and (not cached or self.has_prefill or self.paths is not None):
            raise ValueError("batch.bidirectional is True; that needs a cache, has_prefill=False and no paths")

    @classmethod
    def from_offsets(cls, offsets: Tensor) -> "Batch":
        """Whole sequences between trusted offsets, [n + 1]."""
        offsets = offsets.int()
        counts, zeros = offsets.diff(), torch.zeros_like(offsets[1:])
        slots = torch.arange(len(counts), dtype=torch.int32, device=offsets.device)
        return cls(torch.stack([offsets[:-1], counts, slots, zeros, zeros, counts], 1))

    @classmethod
    def uniform(cls, sequences: int, length: int, device: torch.device) -> "Batch":
        return cls.from_offsets(torch.arange(sequences + 1, device=device) * length)

    @classmethod
    def packed(cls, cu_seqlens: Tensor, tokens: int, device: torch.device) -> "Batch":
        """Whole sequences between a caller's offsets. Checking CUDA offsets waits for the GPU, except in a capture."""
        check_tensor("cu_seqlens", cu_seqlens, ["sequences + 1"], INTEGERS)
        if not (cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing()):
            host = cu_seqlens.cpu()
            if len(host) == 0 or host[0] != 0 or host[-1] != tokens or (host.diff() < 0).any():
                raise ValueError(f"cu_seqlens must start at 0, never fall and end at the {tokens} tokens; got {host}")
        return cls.from_offsets(cu_seqlens.to(device, non_blocking=not cu_seqlens.is_cuda))
