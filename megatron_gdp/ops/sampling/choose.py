"""Stage 5: choose each row's token among its tiles' candidates, and work out its logprob if that is wanted."""

import triton
import triton.language as tl

from ..arithmetic.launch import await_inputs
from ..logprobs.rank import NO_KEY, key_id
from ..logprobs.softmax import (
    BLOCK,
    INFINITY,
    load_inverse_temperature,
    load_ordered,
    load_row,
    logprob,
    merge_blocks,
)
from .filters import GREEDY, load_cut, load_settings, load_share
from .noise import best_candidate, noisy_scores, random_bits


@triton.jit
def first_index(found: tl.tensor) -> tl.tensor:
    """The length of `found` if it is all false."""
    return tl.min(tl.where(found, tl.arange(0, found.shape[0]), found.shape[0]), 0)


@triton.jit(
    do_not_specialize=[
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "seeds",
        "sample_indices",
        "positions",
        "logprob_temperature",
    ]
)
def choose_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seeds: tl.tensor,
    sample_indices: tl.tensor,
    positions: tl.tensor,
    logprob_temperature: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor | None,
    cuts: tl.tensor,
    best_above: tl.tensor,
    best_tied: tl.tensor,
    tie_counts: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor | None,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    await_inputs()
    row, block_count, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(vocab_size, BLOCK), tl.cdiv(vocab_size, TILE)
    logits += row * row_stride
    valid, _, _, inverse, _, _ = load_settings(temperature, top_k, top_p, row, vocab_size)
    valid &= load_share(min_p, row)[0]
    _, cutoff, ties = load_cut(cuts, row, logits.dtype.element_ty)
    logprob_inverse = load_inverse_temperature(logprob_temperature, row)
    row_maxima = load_row(maxima, row, block_count, -INFINITY, BLOCKS)
    if logprobs is None:
        top = tl.max(row_maxima, 0)
    else:
        top, log_mass = merge_blocks(row_maxima, load_row(masses, row, block_count, 0.0, BLOCKS), logprob_inverse)
    if ties == GREEDY:
        start = first_index(row_maxima == top) * BLOCK
        token = start + first_index(load_ordered(logits, start + tl.arange(0, BLOCK), vocab_size) == top)
    else:
        counts = load_row(tie_counts, row, tiles, 0, TILES)
        whole = tl.cumsum(counts, 0) <= ties
        tied = tl.where(whole, load_row(best_tied, row, tiles, NO_KEY, TILES), NO_KEY)
        best = tl.max(tl.maximum(load_row(best_above, row, tiles, NO_KEY, TILES), tied), 0)
        ties -= tl.sum(tl.where(whole, counts, 0), 0)
        if ties > 0:
            # The cut falls among the ties of one tile, whose best tied token may lie beyond it.
            tile = tl.sum(whole.to(tl.int32), 0)
            columns = tile * TILE + tl.arange(0, TILE)
            values = load_ordered(logits, columns, vocab_size)
            bits = random_bits(
                tl.load(seeds + row), tl.load(sample_indices + row), tl.load(positions + row), tile, TILE
            )
            kept = (values == cutoff) & (tl.cumsum((values == cutoff).to(tl.int32), 0) <= ties)
            best = tl.maximum(best, best_candidate(noisy_scores(values, top, inverse, bits), columns, kept))
        token = key_id(best)
    if logprobs is None:
        tl.store(tokens + row, token)
    else:
        result = logprob(load_ordered(logits, token, vocab_size), top, log_mass, logprob_inverse)
        tl.store(tokens + row, token)
        tl.store(logprobs + row, tl.where(valid & (result == result), result, float("nan")))
