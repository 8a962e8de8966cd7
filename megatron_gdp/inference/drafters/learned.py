"""What the learned drafters share. They work at the end of a step, and their drafts wait for the next one."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from ...layers import PassContext
from ...layers.drafts import DraftHead
from ...layers.stack import Features
from ...models import GDPModel
from ...ops.drafting import Ahead, Following, keep_drafts
from ...ops.gemm import linear
from ...ops.sampling import pick
from ..context import DynamicInferenceContext


class Round(NamedTuple):
    """A committed step, as a drafter finds it."""

    context: DynamicInferenceContext
    features: Features  # a row for each of `following.tokens`
    following: Following
    committed: PassContext  # for a pass over those rows
    drafts: int  # to make for each entry
    noisy: bool  # some request has a temperature
    rated: bool  # the next step may share its rows by confidence


class Proposal(NamedTuple):
    columns: list[Tensor]  # one draft of each entry
    parents: Tensor | None = None
    confidences: Tensor | None = None


class LearnedDrafter[Head: DraftHead]:
    """Runs the model's head called `name`, which keeps its keys and values in the model's pages."""

    peeks = False  # its cache at a position depends on the token after that
    rates = False  # it can give confidences

    def __init__(self, model: GDPModel, name: str, head: Head) -> None:
        self.model, self.name, self.head = model, name, head

    @abstractmethod
    def ahead(self, count: int) -> Ahead:
        """Its passes for at least one draft."""

    @abstractmethod
    def catch_up(self, step: Round) -> None:
        """Bring its cache up to date, and no more."""

    @abstractmethod
    def draft(self, step: Round) -> Proposal:
        """Catch up, and draft."""

    def follow(self, step: Round) -> None:
        if step.drafts:
            proposal = self.draft(step)
        else:
            proposal = Proposal([])
            self.catch_up(step)
        keep_drafts(step.following.slots, *proposal, step.context.drafts)

    def _logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.model.output_weight)

    def _pick(self, logits: Tensor, step: Round, depth: int) -> Tensor:
        return pick(logits, step.following.draw(depth) if step.noisy else None, step.context.vocab_size)
