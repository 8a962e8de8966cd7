"""Stage 4: add the noise, and find each tile's best token above the cut and its best token at the cut."""

import triton
import triton.language as tl

from ..arithmetic.launch import await_inputs
from ..logprobs.rank import NO_KEY
from ..logprobs.softmax import load_inverse_temperature, load_ordered
from .filters import GREEDY, load_cut
from .noise import best_candidate, noisy_scores, random_bits


@triton.jit(do_not_specialize=["temperature", "seeds", "sample_indices", "positions"])
def draw_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    sample_indices: tl.tensor,
    positions: tl.tensor,
    cuts: tl.tensor,
    best_above: tl.tensor,
    best_tied: tl.tensor,
    tie_counts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(vocab_size, TILE)
    top, cutoff, ties = load_cut(cuts, row, logits.dtype.element_ty)
    if ties != GREEDY:
        inverse = load_inverse_temperature(temperature, row)
        seed, sample_index, position = tl.load(seeds + row), tl.load(sample_indices + row), tl.load(positions + row)
        for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
            tokens = tile * TILE + tl.arange(0, TILE)
            values = load_ordered(logits + row * row_stride, tokens, vocab_size)
            above, tied = tl.full((), NO_KEY, tl.int64), tl.full((), NO_KEY, tl.int64)
            tie_count = tl.zeros((), tl.int32)
            if tl.max(values, 0) >= cutoff:
                scores = noisy_scores(values, top, inverse, random_bits(seed, sample_index, position, tile, TILE))
                above = best_candidate(scores, tokens, values > cutoff)
                if ties > 0:
                    tied = best_candidate(scores, tokens, values == cutoff)
                    tie_count = tl.sum((values == cutoff).to(tl.int32), 0)
            tl.store(best_above + row * tiles + tile, above)
            tl.store(best_tied + row * tiles + tile, tied)
            tl.store(tie_counts + row * tiles + tile, tie_count)
