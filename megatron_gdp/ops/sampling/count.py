"""Stage 2: for rows with a filter, count the logits of each value, leaving out those that cannot be kept."""

import triton
import triton.language as tl

from ..arithmetic.launch import await_inputs
from ..logprobs.softmax import BLOCK, INFINITY, load_ordered, load_row, relative_weight
from .filters import BINS, integer_mass, load_settings, to_bin


@triton.jit
def kth_smallest(bins: tl.tensor, k: tl.tensor) -> tl.tensor:
    """By bisection; the last bin if there are fewer than k."""
    found = tl.zeros((), tl.int32)
    for bit in range(16):
        trial = found + (0x8000 >> bit)
        found = tl.where(tl.sum((bins < trial).to(tl.int32), 0) < k, trial, found)
    return found


@triton.jit(do_not_specialize=["temperature", "top_k", "top_p"])
def count_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    maxima: tl.tensor,
    histograms: tl.tensor,
    total_masses: tl.tensor,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    await_inputs()
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    _, _, filtered, inverse, k, p = load_settings(temperature, top_k, top_p, row, vocab_size)
    if filtered:
        dtype: tl.constexpr = logits.dtype.element_ty
        logits += row * row_stride
        histogram = histograms + row * BINS
        row_maxima = load_row(maxima, row, tl.cdiv(vocab_size, BLOCK), -INFINITY, BLOCKS)
        top = tl.max(row_maxima, 0)
        tiles = tl.where(tl.abs(top) < INFINITY, tl.cdiv(vocab_size, TILE), 0)
        if k > 0:
            # The k largest block maxima are k tokens, so nothing below them is among the first k.
            last_bin = kth_smallest(to_bin(row_maxima, dtype), k)
            for tile in range(part, tiles, parts):
                tokens = tile * TILE + tl.arange(0, TILE)
                bins = to_bin(load_ordered(logits, tokens, vocab_size), dtype)
                tl.atomic_add(histogram + bins, 1, (bins <= last_bin) & (tokens < vocab_size), sem="relaxed")
        else:
            total = tl.zeros((TILE,), tl.int64)
            for tile in range(part, tiles, parts):
                values = load_ordered(logits, tile * TILE + tl.arange(0, TILE), vocab_size)
                weights = relative_weight(values, top, inverse)
                total += integer_mass(weights)
                # Lighter tokens together weigh under half of the 1 - p that top-p drops, so it drops them all.
                tl.atomic_add(histogram + to_bin(values, dtype), 1, weights * (2.0 * vocab_size) > 1 - p, sem="relaxed")
            tl.atomic_add(total_masses + row, tl.sum(total, 0), sem="relaxed")
