"""The interface between the engine and a drafter."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor


class History(NamedTuple):
    """The live sequences, indexed by slot. These are the engine's own device tensors: never write to them."""

    tokens: Tensor  # int32 [max_requests, max_context]: prompt and output, and anything at all past the length
    lengths: Tensor  # int64 [max_requests]
    seeds: Tensor  # int64 [max_requests], for a drafter that shares the target's noise


class Drafts(NamedTuple):
    """Integer tensors [entries, count]. A token outside the vocabulary, such as -1, means no draft.

    `parents[i, j]` is the index of the draft that `tokens[i, j]` follows, or -1 for the sequence's last token. None
    stands for a chain. The engine verifies the leading chain (parents -1, 0, 1, ...) and drops the drafts after it.
    """

    tokens: Tensor
    parents: Tensor | None = None


class Drafter(ABC):
    @abstractmethod
    def propose(self, history: History, slots: Tensor, count: int) -> Drafts:
        """Guess the next `count` tokens of each sequence in `slots`, int32 [entries], at the start of a step.

        Drafts for slot -1, which is padding, and for a sequence still in prefill are ignored. With CUDA graphs this
        call is captured and replayed, so it must read no tensor's values on the host and keep its state in tensors.
        """
