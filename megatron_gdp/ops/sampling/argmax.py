"""The largest logit's token, in one launch: a program reads one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..logprobs.rank import key_id
from ..logprobs.softmax import load_ordered
from .noise import best_candidate

MAX_TILE = 16384


@triton.jit
def argmax_kernel(
    logits: tl.tensor, row_stride: tl.tensor, vocab_size: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    await_inputs()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    logits += row * row_stride
    best, ids = load_ordered(logits, lanes, vocab_size), lanes
    for first in range(TILE, vocab_size, TILE):
        values = load_ordered(logits, first + lanes, vocab_size)
        ids = tl.where(values > best, first + lanes, ids)
        best = tl.maximum(values, best)
    tl.store(tokens + row, key_id(best_candidate(best, ids, ids < vocab_size)))


def argmax(logits: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    tokens, tile = logits.new_empty(rows, dtype=torch.int64), min(triton.next_power_of_2(vocab_size), MAX_TILE)
    arguments = logits, logits.stride(0), vocab_size, tokens, tile
    launch(argmax_kernel, (rows,), *arguments, num_warps=max(tile // 1024, 1), early=True)
    return tokens
