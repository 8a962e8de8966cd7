"""Stage 3: walk each histogram from the largest logit down to where top-k and top-p end, or min-p if sooner."""

import triton
import triton.language as tl

from ..arithmetic import device
from ..arithmetic.launch import await_inputs
from ..logprobs.softmax import BLOCK, INFINITY, load_row, relative_weight
from .filters import BINS, GREEDY, from_bin, integer_mass, load_settings, load_share, store_cut, to_bin


@triton.jit
def load_bins(
    histogram: tl.tensor, bins: tl.tensor, top: tl.tensor, inverse: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each bin's number of tokens, and the mass of one of them."""
    counts = tl.load(histogram + bins)
    return counts, integer_mass(tl.where(counts > 0, relative_weight(from_bin(bins, dtype), top, inverse), 0.0))


@triton.jit
def walk(
    histogram: tl.tensor,
    top: tl.tensor,
    inverse: tl.tensor,
    goal: tl.tensor,
    dtype: tl.constexpr,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take tokens until their number or mass reaches `goal`: the last bin, the tokens taken from it, the mass taken."""
    tile = to_bin(top, dtype) // TILE
    taken_mass = tl.zeros((), tl.int64)
    counts, masses = load_bins(histogram, tile * TILE + tl.arange(0, TILE), top, inverse, dtype)
    amounts = counts * masses if BY_MASS else counts
    amount = tl.sum(amounts, 0)
    while (amount < goal) & (tile + 1 < BINS // TILE):
        goal -= amount
        taken_mass += tl.sum(counts * masses, 0)
        tile += 1
        counts, masses = load_bins(histogram, tile * TILE + tl.arange(0, TILE), top, inverse, dtype)
        amounts = counts * masses if BY_MASS else counts
        amount = tl.sum(amounts, 0)
    whole = tl.cumsum(amounts, 0) < goal
    last_bin = tile * TILE + tl.sum(whole.to(tl.int32), 0)
    goal -= tl.sum(tl.where(whole, amounts, 0), 0)
    mass = integer_mass(relative_weight(from_bin(last_bin, dtype), top, inverse))
    ties = tl.cdiv(goal, mass) if BY_MASS else goal
    return last_bin, ties.to(tl.int32), taken_mass + tl.sum(tl.where(whole, counts * masses, 0), 0) + ties * mass


@triton.jit
def last_likely_bin(
    top: tl.tensor, inverse: tl.tensor, share: tl.tensor, last_bin: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """The last bin up to `last_bin` whose tokens are at least `share` times as likely as the first, by bisection."""
    found, lowest = to_bin(top, dtype), device.log(share)
    for bit in range(16):
        trial = tl.minimum(found + (0x8000 >> bit), last_bin)
        found = tl.where((from_bin(trial, dtype) - top) * inverse >= lowest, trial, found)
    return found


@triton.jit(do_not_specialize=["temperature", "top_k", "top_p", "min_p"])
def cut_kernel(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    maxima: tl.tensor,
    histograms: tl.tensor,
    total_masses: tl.tensor,
    cuts: tl.tensor,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = logits.dtype.element_ty
    _, noisy, filtered, inverse, k, p = load_settings(temperature, top_k, top_p, row, vocab_size)
    top = tl.max(load_row(maxima, row, tl.cdiv(vocab_size, BLOCK), -INFINITY, BLOCKS), 0)
    valid, share = load_share(min_p, row)
    noisy &= valid & (tl.abs(top) < INFINITY)
    last_bin = to_bin(tl.full((), -INFINITY, tl.float32), dtype)
    likely_bin = last_bin
    if noisy & (share > 0):
        likely_bin = last_likely_bin(top, inverse, share, last_bin, dtype)
    ties = tl.where(noisy, 0, GREEDY)
    if filtered & noisy:
        histogram = histograms + row * BINS
        total = tl.load(total_masses + row)
        if k > 0:
            last_bin, ties, total = walk(histogram, top, inverse, k, dtype, False, TILE)
        if p < 1:
            goal = tl.maximum(tl.ceil(p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)
            last_bin, ties, total = walk(histogram, top, inverse, goal, dtype, True, TILE)
    ties = tl.where(likely_bin < last_bin, 0, ties)
    store_cut(cuts, row, to_bin(top, dtype), tl.minimum(likely_bin + 1, last_bin), ties)
