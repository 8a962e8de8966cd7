"""Launch settings for the GEMM. Every tile takes the summed axis in order and whole, so none changes a bit."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # move blocks by descriptor
    swap: bool = False  # compute the transpose, which lets wgmma (64 rows at least) serve few rows
    resident: int = 0  # programs on each multiprocessor, which loop over the tiles; 0 starts one program a tile


# A product uses the first line and column of TILES whose limits it does not exceed.
ROW_LIMITS = (16, 32, 128, 512, 2048)
COLUMN_LIMITS = (2048, 8192, 16384)

_16_WIDE = Tile(16, 64, 128, 4, 5, tma=True, swap=True)
_32_WIDE = Tile(32, 64, 128, 4, 4, tma=True, swap=True)
_SQUARE = Tile(128, 128, 64, 8, 6, tma=True, resident=1)
_LARGE = Tile(128, 256, 64, 8, 4, tma=True, resident=1)
TILES = (
    (Tile(16, 16, 256, 2, 6), _16_WIDE, _16_WIDE, _16_WIDE),
    (Tile(16, 16, 256, 2, 6), _32_WIDE, _32_WIDE, _32_WIDE),
    (Tile(64, 16, 256, 4, 5, tma=True), Tile(128, 64, 128, 8, 4, tma=True), _SQUARE, _SQUARE),
    (Tile(64, 64, 128, 4, 6, tma=True), _LARGE, Tile(128, 128, 64, 4, 5, tma=True, resident=1), _LARGE),
    (Tile(128, 128, 128, 8, 3, tma=True, resident=1), _LARGE, _LARGE, _LARGE),
    (_LARGE, _LARGE, _LARGE, _LARGE),
)

# For operands whose strides or alignment rule out wide loads, and for fp32, which no tensor core multiplies.
GENERAL = Tile(64, 64, 16, 4, 3)


def tile_for(rows: int, columns: int) -> Tile:
    return TILES[bisect_left(ROW_LIMITS, rows)][bisect_left(COLUMN_LIMITS, columns)]
