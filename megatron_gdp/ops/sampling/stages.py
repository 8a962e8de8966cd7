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
from .perturb import perturb_kernel
from .reference import Draw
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


def _per_row(logits: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return logits.new_empty((len(logits), *shape), dtype=dtype)


def _draw(logits: Tensor, draw: Draw, logprob_temperature: Tensor | None, masses: Tensor | None) -> tuple[Tensor, ...]:
    """The first four stages: the blocks' maxima, the cuts, and the tiles' three tables of candidates."""
    rows, vocab_size = logits.shape
    block_count, tiles = triton.cdiv(vocab_size, BLOCK), triton.cdiv(vocab_size, DRAW_TILE)
    padded_blocks = triton.next_power_of_2(block_count)
    source = logits, logits.stride(0), vocab_size
    settings = draw.temperature, draw.top_k, draw.top_p
    maxima, cuts = _per_row(logits, torch.float32, block_count), _per_row(logits, torch.int32, 3)
    counts = _per_row(logits, torch.int32, BINS.value), _per_row(logits, torch.int64)
    candidates = [_per_row(logits, dtype, tiles) for dtype in (torch.int64, torch.int64, torch.int32)]

    grid = _grid(rows, vocab_size, READ_TILE)
    launch(survey_kernel, grid, *source, *settings, logprob_temperature, maxima, masses, *counts, READ_TILE, early=True)
    launch(count_kernel, grid, *source, *settings, maxima, *counts, READ_TILE, padded_blocks, early=True)
    arguments = logits, vocab_size, *settings, draw.min_p, maxima, *counts, cuts
    launch(cut_kernel, (rows,), *arguments, CUT_TILE, padded_blocks, num_warps=16, early=True)
    grid, keys = _grid(rows, vocab_size, DRAW_TILE), (draw.seeds, draw.sample_indices, draw.positions)
    launch(draw_kernel, grid, *source, draw.temperature, *keys, cuts, *candidates, DRAW_TILE, early=True)
    return maxima, cuts, *candidates


def _choose(logits: Tensor, draw: Draw, logprob_temperature: Tensor | None, logprobs: Tensor | None) -> Tensor:
    rows, vocab_size = logits.shape
    masses = None if logprobs is None else _per_row(logits, torch.float32, triton.cdiv(vocab_size, BLOCK))
    maxima, *tables = _draw(logits, draw, logprob_temperature, masses)
    tokens = _per_row(logits, torch.int64)
    arguments = logits, logits.stride(0), vocab_size, *draw, logprob_temperature, maxima, masses, *tables
    sizes = (triton.next_power_of_2(table.shape[1]) for table in (tables[-1], maxima))
    launch(choose_kernel, (rows,), *arguments, tokens, logprobs, DRAW_TILE, *sizes, early=True)
    return tokens


def pick(logits: Tensor, draw: Draw) -> Tensor:
    return _choose(logits, draw, None, None)


def perturb(logits: Tensor, draw: Draw) -> Tensor:
    rows, vocab_size = logits.shape
    _, cuts, _, _, tie_counts = _draw(logits, draw, None, None)
    scores, tiles = _per_row(logits, torch.float32, vocab_size), tie_counts.shape[1]
    keys = draw.seeds, draw.sample_indices, draw.positions
    arguments = logits, logits.stride(0), vocab_size, draw.temperature, *keys, cuts, tie_counts, scores
    launch(perturb_kernel, (rows, tiles), *arguments, DRAW_TILE, triton.next_power_of_2(tiles), early=True)
    return scores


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
    draw = Draw(temperature, top_k, top_p, min_p, seeds, sample_indices, positions)
    logprobs = _per_row(logits, torch.float32)
    return _choose(logits, draw, logprob_temperature, logprobs), logprobs
