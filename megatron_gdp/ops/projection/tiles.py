"""Launch settings for the projection kernel. None changes a bit."""

from bisect import bisect_left
from enum import IntEnum
from typing import NamedTuple


class Release(IntEnum):
    """When the next kernel may start to load its weights. That gives it a head start, and holds up this one's loads."""

    AT_START = 0
    AFTER_WAIT = 1
    AT_END = 2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    weight_stages: int  # at least 2, as are the input's
    input_stages: int
    release: Release = Release.AFTER_WAIT
    # Stages that the head start has in flight. More would queue in front of the loads of the kernel that is running.
    window: int = 16


ROW_LIMITS = (1, 2, 4, 8, 16, 32, 64, 128)
# So few columns are spread thinly, to give every multiprocessor some. The table is for models whose hidden size is at
# most this: at twice that it lost to the GEMM.
NARROW = 1024
SHALLOW = 2048  # channels

_START, _END = Release.AT_START, Release.AT_END
# For each limit on the rows: a wide projection, a narrow and shallow one, a gated one, and a narrow and deep one.
# Neighbours overlap only while their stages fit into shared memory together, so time a line as a whole, in that order.
# None leaves the work to the GEMM, which is faster there.
TILES = (
    (
        Tile(4, 64, 128, 6, 8, window=4),
        Tile(1, 8, 1024, 4, 4, _START),
        Tile(4, 64, 256, 4, 4, window=2),
        Tile(1, 8, 1024, 4, 4, window=2),
    ),
    (
        Tile(4, 64, 128, 6, 8, window=4),
        Tile(2, 8, 1024, 4, 4, _START),
        Tile(4, 64, 256, 4, 4, window=2),
        Tile(2, 8, 1024, 4, 4, window=2),
    ),
    (
        Tile(4, 64, 128, 6, 8, window=4),
        Tile(4, 8, 1024, 4, 4, _START),
        Tile(4, 64, 256, 4, 4, window=2),
        Tile(4, 8, 1024, 3, 3, window=2),
    ),
    (
        Tile(8, 64, 256, 2, 4),
        Tile(8, 8, 1024, 4, 4),
        Tile(8, 64, 256, 4, 4, window=2),
        Tile(8, 8, 1024, 4, 4, window=2),
    ),
    (
        Tile(16, 64, 128, 5, 3, _END, 2),
        Tile(8, 16, 512, 4, 4, _START, 2),
        Tile(16, 64, 256, 4, 4, window=2),
        Tile(8, 16, 512, 4, 4, window=2),
    ),
    (
        Tile(32, 64, 128, 4, 2, _END, 1),
        Tile(16, 16, 512, 4, 4, _START, 1),
        Tile(32, 64, 256, 4, 4, window=2),
        Tile(16, 16, 512, 4, 4, window=2),
    ),
    (
        Tile(64, 64, 128, 3, 3, _END, 1),
        Tile(16, 32, 512, 4, 4, window=2),
        Tile(64, 64, 128, 5, 4, window=2),
        Tile(16, 32, 512, 4, 4, window=2),
    ),
    (None, Tile(32, 32, 512, 3, 3, window=1), Tile(128, 64, 128, 4, 4, window=2), None),
)


def tile_for(rows: int, columns: int, depth: int, normed: bool, gated: bool) -> Tile | None:
    """Every program repeats a norm, so a projection with one takes wide tiles."""
    if rows > ROW_LIMITS[-1] or min(columns, depth) > NARROW:
        return None
    kind = 2 if gated else 0 if normed or columns > NARROW else 1 if depth <= SHALLOW else 3
    return TILES[bisect_left(ROW_LIMITS, rows)][kind]
