"""An LLM's options for drafting, checked and bound to its model."""

from dataclasses import dataclass

from ..layers import Attention
from ..layers.drafts import DRAFTERS, MTP, DSpark, Eagle
from ..models import GDPModel
from ..ops.batch import MAX_STEP
from . import checks
from .drafters import Drafter, NgramDrafter
from .drafters.block import BlockDrafter
from .drafters.learned import LearnedDrafter
from .drafters.recurrent import ChainDrafter, TreeDrafter
from .memory import Reach


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter | LearnedDrafter | None = None
    trees: bool = False
    adaptive: bool = False

    @property
    def learned(self) -> LearnedDrafter | None:
        return self.drafter if isinstance(self.drafter, LearnedDrafter) else None

    @property
    def layers(self) -> list[Attention]:
        """Those that need pages beside the model's."""
        return [*self.learned.head.attentions()] if self.learned else []

    def reach(self, count: int) -> Reach:
        if self.learned is None:
            return Reach()
        ahead = self.learned.ahead(count)
        return Reach(ahead.offset + (ahead.passes - 1) * ahead.stride + ahead.rows + 1, self.learned.peeks)


@dataclass(frozen=True)
class DraftOptions:
    """What can be checked before a model is loaded."""

    drafter: Drafter | str | None
    count: int
    topk: int
    adaptive: bool

    @classmethod
    def checked(cls, drafter: object, count: object, topk: object, adaptive: object) -> "DraftOptions":
        names = "ngram", *DRAFTERS
        if not (drafter is None or isinstance(drafter, Drafter) or (isinstance(drafter, str) and drafter in names)):
            raise checks.refusal("drafter", drafter, f"None, {', '.join(map(repr, names))} or an instance of Drafter")
        count = checks.integer("num_speculative_tokens", count, 0, MAX_STEP - 1)
        topk = checks.integer("draft_topk", topk, 1)
        if topk > 1 and drafter in (None, "ngram", "dspark"):
            expected = f"1 with drafter={drafter!r}; only 'eagle', 'mtp' and a Drafter of your own draft trees"
            raise checks.refusal("draft_topk", topk, expected)
        return cls(drafter, 0 if drafter is None else count, topk, checks.flag("adaptive_drafts", adaptive))

    def bind(self, model: GDPModel) -> Speculation:
        drafter = NgramDrafter() if self.drafter == "ngram" else self.drafter
        bound = self._learned(model, drafter) if isinstance(drafter, str) else drafter
        return Speculation(bound, self.topk > 1, self.adaptive) if self.count else Speculation()

    def _learned(self, model: GDPModel, name: str) -> LearnedDrafter:
        head = model.draft_head(name)
        if isinstance(head, MTP | Eagle):
            return TreeDrafter(model, name, head, self.topk) if self.topk > 1 else ChainDrafter(model, name, head)
        assert isinstance(head, DSpark)
        if self.count > head.block_size:
            expected = f"at most {head.block_size}, the model's dspark_block_size"
            raise checks.refusal("num_speculative_tokens", self.count, expected)
        return BlockDrafter(model, name, head)
