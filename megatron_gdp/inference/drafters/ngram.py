"""A drafter without weights."""

from dataclasses import dataclass

from torch import Tensor

from ...ops.ngram import check_ngram_range, ngram_drafts
from .base import Drafter, Drafts, History


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Proposes what followed the longest earlier occurrence of the last `shortest` to `longest` tokens."""

    shortest: int = 1
    longest: int = 8

    def __post_init__(self) -> None:
        check_ngram_range(self.shortest, self.longest)

    def propose(self, history: History, slots: Tensor, count: int) -> Drafts:
        return Drafts(ngram_drafts(history.tokens, history.lengths, slots, count, self.shortest, self.longest))
