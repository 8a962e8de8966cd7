"""In place of stage 5: write every token's noisy score, for a caller that wants more than the best one."""

import triton
import triton.language as tl

from ..arithmetic.launch import await_inputs
from ..logprobs.softmax import INFINITY, load_inverse_temperature, load_ordered, load_row
from .filters import GREEDY, load_cut
from .noise import noisy_scores, random_bits


@triton.jit(do_not_specialize=["temperature", "seeds", "sample_indices", "positions"])
def perturb_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    sample_indices: tl.tensor,
    positions: tl.tensor,
    cuts: tl.tensor,
    tie_counts: tl.tensor,
    scores: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    await_inputs()
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = tile * TILE + tl.arange(0, TILE)
    values = load_ordered(logits + row * row_stride, tokens, vocab_size)
    top, cutoff, ties = load_cut(cuts, row, logits.dtype.element_ty)
    if ties != GREEDY:
        counts = load_row(tie_counts, row, tl.num_programs(1), 0, TILES)
        ties -= tl.sum(tl.where(tl.arange(0, TILES) < tile, counts, 0), 0)
        kept = (values > cutoff) | ((values == cutoff) & (tl.cumsum((values == cutoff).to(tl.int32), 0) <= ties))
        bits = random_bits(tl.load(seeds + row), tl.load(sample_indices + row), tl.load(positions + row), tile, TILE)
        values = tl.where(kept, noisy_scores(values, top, load_inverse_temperature(temperature, row), bits), -INFINITY)
    tl.store(scores + row * vocab_size + tokens, values, tokens < vocab_size)
