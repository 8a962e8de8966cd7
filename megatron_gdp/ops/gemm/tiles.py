"""Launch settings for the GEMM. Every tile takes the summed axis in order and whole, so none changes a bit."""

import functools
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

    def count(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


# The smallest of these that covers a product with a program on each multiprocessor runs it.
_ONE_WAVE = (
    Tile(16, 16, 256, 2, 6),
    Tile(16, 64, 256, 4, 5, tma=True, swap=True),
    Tile(32, 64, 256, 4, 4, tma=True, swap=True),
    Tile(64, 64, 128, 4, 6, tma=True),
    Tile(64, 128, 128, 4, 4, tma=True),
)
# For few rows and more columns than that. Several of these programs fit on a multiprocessor.
_FLAT = (
    Tile(16, 64, 128, 4, 5, tma=True, swap=True),
    Tile(32, 64, 128, 4, 4, tma=True, swap=True),
    Tile(64, 128, 64, 4, 4, tma=True),
)
# For the rest, with the relative time of a wave.
_PERSISTENT = {Tile(128, 256, 64, 8, 4, tma=True, resident=1): 1.8, Tile(128, 128, 64, 4, 5, tma=True, resident=1): 1.0}
TILES = (*_ONE_WAVE, *_FLAT, *_PERSISTENT)

# For operands whose strides or alignment rule out wide loads, and for fp32, which no tensor core multiplies.
GENERAL = Tile(64, 64, 16, 4, 3)


@functools.lru_cache(4096)
def tile_for(rows: int, columns: int, processors: int) -> Tile:
    def waves(tile: Tile) -> int:
        return -(-tile.count(rows, columns) // processors)

    fitting = [tile for tile in _ONE_WAVE if tile.rows < 2 * max(rows, 16) and waves(tile) <= 1]
    fitting += [tile for tile in _FLAT if rows <= tile.rows]
    return fitting[0] if fitting else min(_PERSISTENT, key=lambda tile: waves(tile) * _PERSISTENT[tile])
