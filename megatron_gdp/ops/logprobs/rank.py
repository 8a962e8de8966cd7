"""Find each row's most likely tokens. The first n of them lie in the n blocks that have the largest maxima."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from .softmax import BLOCK, INFINITY, load_inverse_temperature, load_ordered, load_row, logprob

MAX_RANKS = 32
NO_KEY = tl.constexpr(1 - 2**63)


@triton.jit
def rank_key(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """An int64 that is larger for a higher fp32 value and, at equal values, for a lower id."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) - ids


@triton.jit
def key_id(key: tl.tensor) -> tl.tensor:
    return (-key).to(tl.int32)


@triton.jit
def _leading_ids(keys: tl.tensor, count: tl.tensor, filler: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """[RANKS]: the ids of the `count` largest keys in order, then `filler`."""
    ids = tl.zeros((RANKS,), tl.int32) + filler
    for rank in range(count):
        best = tl.max(keys)
        keys = tl.where(keys == best, NO_KEY, keys)
        ids = tl.where(tl.arange(0, RANKS) == rank, key_id(best), ids)
    return ids


@triton.jit(do_not_specialize=["temperature", "count"])
def rank_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    maxima: tl.tensor,
    tops: tl.tensor,
    log_masses: tl.tensor,
    top_tokens: tl.tensor,
    top_logprobs: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab_size, BLOCK)
    logits += row * row_stride
    # Padding reads as -inf and has the highest ids, so it ranks after every real block and token.
    keys = rank_key(load_row(maxima, row, block_count, -INFINITY, BLOCKS), tl.arange(0, BLOCKS))
    blocks = _leading_ids(keys, tl.minimum(count, block_count), block_count, RANKS)
    candidates = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = _leading_ids(rank_key(load_ordered(logits, candidates, vocab_size), candidates), count, 0, RANKS)
    inverse = load_inverse_temperature(temperature, row)
    values = logprob(load_ordered(logits, tokens, vocab_size), tl.load(tops + row), tl.load(log_masses + row), inverse)
    ranks = tl.arange(0, RANKS)
    tl.store(top_tokens + row * count + ranks, tokens, ranks < count)
    tl.store(top_logprobs + row * count + ranks, tl.where(values != values, float("nan"), values), ranks < count)


def rank(
    logits: Tensor, count: int, temperature: Tensor | None, maxima: Tensor, top: Tensor, log_mass: Tensor
) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    results = maxima.new_empty((rows, count), dtype=torch.int32), maxima.new_empty((rows, count))
    tensors = logits, temperature, maxima, top, log_mass, *results
    sizes = logits.stride(0), vocab_size, count, triton.next_power_of_2(maxima.shape[1]), MAX_RANKS
    launch(rank_kernel, (rows if count else 0,), *tensors, *sizes, num_warps=8)
    return results
