"""The checked entry point of the n-gram match."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..checks import INTEGERS, check_tensor
from . import kernel, reference

MAX_NGRAM = 32

match = Twins(kernel.match, reference.match)


def ngram_drafts(history: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int) -> Tensor:
    """For each of `slots`, the `count` tokens that followed the longest earlier occurrence of its suffix.

    `history` is int32 [all slots, capacity], and `lengths` [all slots] says how much of each row is written. Suffixes
    of `shortest` to `longest` tokens are tried, the latest occurrence wins a tie, and a continuation that reaches the
    end of the sequence repeats itself. Returns int32 [len(slots), count], with -1 for no match and for slot -1.
    """
    check_tensor("history", history, ["all slots", "capacity"], [torch.int32])
    check_tensor("lengths", lengths, [len(history)], INTEGERS, history.device)
    check_tensor("slots", slots, ["slots"], INTEGERS, history.device)
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    check_ngram_range(shortest, longest)
    return match(history.contiguous(), lengths, slots, count, shortest, longest)


def check_ngram_range(shortest: int, longest: int) -> None:
    if not 1 <= shortest <= longest <= MAX_NGRAM:
        raise ValueError(f"expected 1 <= shortest <= longest <= {MAX_NGRAM}, got {shortest=} and {longest=}")
