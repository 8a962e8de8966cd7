"""The eager twin of the n-gram match."""

import torch
from torch import Tensor


def match(history: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int) -> Tensor:
    drafts = history.new_full((len(slots), count), -1)
    for entry, slot in enumerate(slots.tolist()):
        length = int(lengths[slot]) if slot >= 0 else 0
        tokens = history[slot, :length]
        for size in range(min(longest, length - 1), shortest - 1, -1):
            starts = (tokens[:-1].unfold(0, size, 1) == tokens[-size:]).all(1).nonzero()
            if len(starts):
                continuation = tokens[int(starts[-1]) + size :]
                drafts[entry] = continuation[torch.arange(count, device=history.device) % len(continuation)]
                break
    return drafts
