"""Launch the five stages. Each decides from a row's own settings whether it has work, so one graph serves any mix."""

import torch
import triton
from torch import Tensor

from ..arithmetic.launch import launch
from ..logprobs.reference import BLOCK
from .choose import choose_kernel
from .count import count_kernel
from .cut import cut_kernel
from .draw import draw_kernel
from .filters import BINS
from .survey import survey_kernel

# None of these changes a bit.
READ_TILE = 2048  # tokens, in the stages that do little with each
DRAW_TILE = 1024
CUT_TILE = 4096  # bins
PROGRAMS = 1024  # rows are split until about this many programs share the work
FEWEST_PARTS = 8  # so that one costly row among many cheap ones is still split


def _grid(rows: int, vocab_size: int, tile: int) -> tuple[int, int]:
    parts = max(FEWEST_PARTS, triton.next_power_of_2(PROGRAMS // max(rows, 1)))
    return rows, min(parts, triton.cdiv(vocab_size, tile))


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    sample_indices: Tensor,
    positions: Tensor,
    logprob_temperature: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    block_count, tiles = triton.cdiv(vocab_size, BLOCK), triton.cdiv(vocab_size, DRAW_TILE)
    padded_blocks, padded_tiles = triton.next_power_of_2(block_count), triton.next_power_of_2(tiles)

    def per_row(dtype: torch.dtype, *shape: int) -> Tensor:
        return logits.new_empty((rows, *shape), dtype=dtype)

    source = logits, logits.stride(0), vocab_size
    settings = temperature, top_k, top_p
    keys = seeds, sample_indices, positions
    maxima, masses = per_row(torch.float32, block_count), per_row(torch.float32, block_count)
    counts = per_row(torch.int32, BINS.value), per_row(torch.int64)
    cuts = per_row(torch.int32, 3)
    candidates = per_row(torch.int64, tiles), per_row(torch.int64, tiles), per_row(torch.int32, tiles)
    results = per_row(torch.int64), per_row(torch.float32)

    grid = _grid(rows, vocab_size, READ_TILE)
    launch(survey_kernel, grid, *source, *settings, logprob_temperature, maxima, masses, *counts, READ_TILE, early=True)
    launch(count_kernel, grid, *source, *settings, maxima, *counts, READ_TILE, padded_blocks, early=True)
    arguments = logits, vocab_size, *settings, min_p, maxima, *counts, cuts
    launch(cut_kernel, (rows,), *arguments, CUT_TILE, padded_blocks, num_warps=16, early=True)
    grid = _grid(rows, vocab_size, DRAW_TILE)
    launch(draw_kernel, grid, *source, temperature, *keys, cuts, *candidates, DRAW_TILE, early=True)
    tables = maxima, masses, cuts, *candidates, *results
    sizes = DRAW_TILE, padded_tiles, padded_blocks
    launch(choose_kernel, (rows,), *source, *settings, min_p, *keys, logprob_temperature, *tables, *sizes, early=True)
    return results
