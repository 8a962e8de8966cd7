"""The copies: one program moves one piece of one row, or of one path's rows."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..batch import Move
from ..paths.kernel import NODES, offset_at

PIECE = 2048  # words
MOVED_PIECE = 512
MOVE_COLUMNS = tl.constexpr(len(Move))
MOVE_SLOT, MOVE_POSITION, MOVE_ROUTE, MOVE_LENGTH = (tl.constexpr(int(column)) for column in Move)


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


@triton.jit(do_not_specialize=["piece_count", "table_width"])
def keep_paths_kernel(
    words: tl.tensor,
    pieces: tl.tensor,
    moves: tl.tensor,
    pages: tl.tensor | None,
    piece_count: tl.tensor,
    table_width: tl.tensor,
    PIECE: tl.constexpr,
) -> None:
    await_inputs()
    piece, move = pieces + tl.program_id(0) % piece_count * 4, moves + tl.program_id(0) // piece_count * MOVE_COLUMNS
    route, length = tl.load(move + MOVE_ROUTE), tl.load(move + MOVE_LENGTH)
    # Drafts rise along a path, so if the last one is in place, all are.
    if offset_at(route, length - 1) == length - 1:
        return
    slot, position = tl.load(move + MOVE_SLOT).to(tl.int64), tl.load(move + MOVE_POSITION)
    start, ring, stride, size = tl.load(piece), tl.load(piece + 1).to(tl.int32), tl.load(piece + 2), tl.load(piece + 3)
    depths, lanes = tl.arange(0, NODES)[:, None], tl.arange(0, PIECE)[None, :]
    offsets = offset_at(route, depths), depths
    moved = (depths < length) & (offsets[0] != depths)
    ends: tl.tuple = ()
    for end in tl.static_range(2):
        at, home = position + offsets[end], slot
        if pages is not None:
            home = tl.load(pages + slot * table_width + at // ring, moved, 0).to(tl.int64)
        ends += (words + start + (home * ring + at % ring) * stride + lanes,)
    inside = moved & (lanes < size.to(tl.int32))
    rows = tl.load(ends[0], inside)
    tl.debug_barrier()  # one draft's position may be where another is stored
    tl.store(ends[1], rows, inside)


def keep_paths(words: Tensor, pieces: Tensor, moves: Tensor, pages: Tensor | None) -> None:
    """Each of `pieces` is its start in row 0, the rows of a ring or page, the distance between rows and its size."""
    sizes = len(pieces), 0 if pages is None else pages.shape[1], MOVED_PIECE
    launch(keep_paths_kernel, (len(moves) * len(pieces),), words, pieces, moves, pages, *sizes, early=True)
