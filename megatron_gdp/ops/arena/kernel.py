"""The row copy: one program moves one piece of one row."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch

PIECE = 2048  # words


@triton.jit(do_not_specialize=["piece_count"])
def copy_rows_kernel(
    words: tl.tensor, pieces: tl.tensor, pairs: tl.tensor, piece_count: tl.tensor, PIECE: tl.constexpr
) -> None:
    piece, pair = pieces + tl.program_id(0) % piece_count * 3, pairs + tl.program_id(0) // piece_count * 2
    start, stride, size = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    source, target = words + start + tl.load(pair) * stride, words + start + tl.load(pair + 1) * stride
    lanes = tl.arange(0, PIECE)
    inside = lanes < size.to(tl.int32)
    tl.store(target + lanes, tl.load(source + lanes, inside), inside)


def copy_rows(words: Tensor, pieces: Tensor, pairs: Tensor) -> None:
    """Each of `pieces` is its start in row 0, the distance between rows and its size, all in words."""
    launch(copy_rows_kernel, (len(pairs) * len(pieces),), words, pieces, pairs, len(pieces), PIECE=PIECE, num_warps=8)
