"""Stage 1: summarise every block of logits, and clear the histograms of the rows that have a filter."""

import triton
import triton.language as tl

from ..arithmetic.launch import await_inputs
from ..logprobs.softmax import BLOCK, load_inverse_temperature, load_ordered, summarize_tile
from .filters import BINS, load_settings


@triton.jit(do_not_specialize=["temperature", "top_k", "top_p", "logprob_temperature"])
def survey_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    logprob_temperature: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor | None,
    histograms: tl.tensor,
    total_masses: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    _, _, filtered, _, _, _ = load_settings(temperature, top_k, top_p, row, vocab_size)
    inverse = load_inverse_temperature(logprob_temperature, row)
    logits += row * row_stride
    first_block = row * tl.cdiv(vocab_size, BLOCK)
    for tile in range(part, tl.cdiv(vocab_size, TILE), parts):
        if masses is None:
            blocks = tile * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)
            values = load_ordered(logits, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], vocab_size)
            tl.store(maxima + first_block + blocks, tl.max(values, 1) + 0.0, blocks * BLOCK < vocab_size)
        else:
            summarize_tile(logits, vocab_size, tile, inverse, maxima + first_block, masses + first_block, TILE)
    if filtered:
        for tile in range(part, BINS // TILE, parts):
            tl.store(histograms + row * BINS + tile * TILE + tl.arange(0, TILE), 0)
        tl.store(total_masses + row, 0, part == 0)
