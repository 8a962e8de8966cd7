"""The largest logit's token, in one launch if a program can hold the row, and otherwise in two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..logprobs.rank import key_id
from ..logprobs.softmax import load_ordered
from .noise import best_candidate

TILE = 4096


@triton.jit
def argmax_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    out: tl.tensor,
    TILE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """The best key of each tile, or if that is the WHOLE row, its token."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs()
    key = best_candidate(load_ordered(logits + row * row_stride, ids, vocab_size), ids, ids < vocab_size)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), key_id(key) if WHOLE else key)


@triton.jit
def best_key_kernel(keys: tl.tensor, tiles: tl.tensor, tokens: tl.tensor, TILES: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    await_inputs()
    tl.store(tokens + row, key_id(tl.max(tl.load(keys + row * tiles + tl.minimum(tl.arange(0, TILES), tiles - 1)))))


def argmax(logits: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    tile = min(triton.next_power_of_2(vocab_size), TILE)
    tiles, tokens = triton.cdiv(vocab_size, tile), logits.new_empty(rows, dtype=torch.int64)
    keys = tokens if tiles == 1 else tokens.new_empty(rows, tiles)
    arguments = logits, logits.stride(0), vocab_size, keys, tile, tiles == 1
    launch(argmax_kernel, (rows, tiles), *arguments, num_warps=max(tile // 1024, 1), early=True)
    if tiles > 1:
        launch(best_key_kernel, (rows,), keys, tiles, tokens, triton.next_power_of_2(tiles), num_warps=1, early=True)
    return tokens
