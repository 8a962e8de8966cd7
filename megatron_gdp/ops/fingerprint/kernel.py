"""The digest: one program reads one piece of one tensor."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from . import reference

BLOCK = 2048
POSITION_FACTOR, WORD_FACTOR = tl.constexpr(reference.POSITION_FACTOR), tl.constexpr(reference.WORD_FACTOR)


@triton.jit
def terms(words: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """At one position no two words give the same term, so a change of a single word always shows."""
    keys = positions * POSITION_FACTOR
    mixed = (words ^ keys) * WORD_FACTOR
    mixed ^= (mixed >> 15) & 0x1FFFF
    return mixed.to(tl.int64) * (keys | 1).to(tl.int64)


@triton.jit
def digest_kernel(pieces: tl.tensor, sums: tl.tensor, PIECE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    piece, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    address, size = tl.load(pieces + piece * 2), tl.load(pieces + piece * 2 + 1)
    total = tl.zeros((BLOCK,), tl.int64)
    if address % 16 == 0 and size >= 4 * PIECE:
        words = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
        for first in tl.static_range(0, PIECE, BLOCK):
            total += terms(tl.load(words + first + lanes), piece * PIECE + first + lanes)
    else:
        # A tensor's tail, or a tensor that a flat buffer holds at an odd offset.
        halves = address.to(tl.pointer_type(tl.uint16))
        for first in range(0, PIECE, BLOCK):
            at = (first + lanes) * 2
            low = tl.load(halves + at, at * 2 < size, 0).to(tl.int32)
            high = tl.load(halves + at + 1, at * 2 + 2 < size, 0).to(tl.int32)
            total += terms(low | (high << 16), piece * PIECE + first + lanes)
    tl.store(sums + piece, tl.sum(total))


def digest(pieces: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    sums = pieces.new_empty(len(pieces))
    launch(digest_kernel, (len(pieces),), pieces, sums, PIECE=reference.PIECE, BLOCK=BLOCK, num_warps=8)
    return sums.sum()
