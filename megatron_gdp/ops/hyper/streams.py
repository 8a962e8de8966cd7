"""Device functions for a row's streams. They are held as a tuple of tiles, so that mixing them moves no data."""

import triton
import triton.language as tl

BLOCK_CHANNELS = 1024
CHANNELS_PER_WARP = 256  # one wide load a thread


def channel_blocks(width: int) -> tuple[int, int, int]:
    """For a kernel that sums across streams only: blocks in a row, channels in a block, and warps."""
    block = min(BLOCK_CHANNELS, triton.next_power_of_2(width))
    return triton.cdiv(width, block), block, max(1, block // CHANNELS_PER_WARP)


@triton.jit
def own_block(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the channels of this program."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_each(first: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    """COUNT fp32 tiles or scalars that lie STRIDE apart."""
    loaded: tl.tuple = ()
    for index in tl.static_range(COUNT):
        loaded += (tl.load(first + index * STRIDE, inside, 0.0).to(tl.float32),)
    return loaded


@triton.jit
def weighted_sum(streams: tl.tuple, gates: tl.tuple) -> tl.tensor:
    total = streams[0] * gates[0]
    for index in tl.static_range(1, len(streams)):
        total += streams[index] * gates[index]
    return total
