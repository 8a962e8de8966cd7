"""Device functions for a row's settings, and for the histogram that replaces a sort.

A 16-bit logit has one of 65,536 values, and a token's mass depends on that value alone. So the count of each value
decides both filters exactly. Bins run from the largest value to the smallest.
"""

import triton
import triton.language as tl

from ..logprobs.softmax import load_inverse_temperature
from . import reference

MASS_UNIT = tl.constexpr(reference.MASS_UNIT)
BINS = tl.constexpr(1 << 16)
ZERO_BIN = tl.constexpr(0x7FFF)
GREEDY = tl.constexpr(-1)  # in place of a cut's number of ties


@triton.jit
def load_settings(
    temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, row: tl.tensor, vocab_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Whether the settings are valid, whether they ask for noise and for a filter, then 1 / temperature, k and p."""
    inverse, k = load_inverse_temperature(temperature, row), tl.load(top_k + row)
    valid, p = load_share(top_p, row)
    valid &= (inverse > 0) & (k >= 0)
    noisy = valid & (tl.load(temperature + row) > 0)
    k = tl.where(k < vocab_size, k, 0)
    return valid, noisy, noisy & ((k > 0) | (p < 1)), inverse, k, p


@triton.jit
def load_share(shares: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether a row's top-p or min-p is valid, and its value."""
    share = tl.load(shares + row)
    return (share >= 0) & (share <= 1), share


@triton.jit
def to_bin(logits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bins of fp32 values that `dtype` holds exactly. Both zeros share one."""
    bits = logits.to(dtype).to(tl.int16, bitcast=True).to(tl.int32)
    return tl.where(bits < 0, bits & 0x7FFF, -bits) + ZERO_BIN


@triton.jit
def from_bin(bins: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    offsets = bins - ZERO_BIN
    bits = tl.where(offsets > 0, offsets | 0x8000, -offsets)
    return bits.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def integer_mass(weights: tl.tensor) -> tl.tensor:
    return (weights * MASS_UNIT).to(tl.int64)


@triton.jit
def store_cut(cuts: tl.tensor, row: tl.tensor, top_bin: tl.tensor, last_bin: tl.tensor, ties: tl.tensor) -> None:
    """A row keeps every token above `last_bin`, and the `ties` lowest ids in it."""
    tl.store(cuts + row * 3, top_bin)
    tl.store(cuts + row * 3 + 1, last_bin)
    tl.store(cuts + row * 3 + 2, ties)


@triton.jit
def load_cut(cuts: tl.tensor, row: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest logit, the logit at the cut, and how many tokens with that one are kept."""
    cut = cuts + row * 3
    return from_bin(tl.load(cut), dtype), from_bin(tl.load(cut + 1), dtype), tl.load(cut + 2)
