"""DSpark: one pass gives the logits of a whole block, and the Markov head picks from them in turn."""

import torch

from ...layers.drafts import DSpark
from ...ops.drafting import Ahead
from .learned import LearnedDrafter, Proposal, Round


class BlockDrafter(LearnedDrafter[DSpark]):
    rates = True

    def ahead(self, count: int) -> Ahead:
        return Ahead(depths=count, passes=1, rows=self.head.block_size)

    def catch_up(self, step: Round) -> None:
        assert step.features.auxiliary is not None
        self.head.write(step.features.auxiliary, step.committed)

    def draft(self, step: Round) -> Proposal:
        self.catch_up(step)
        following, size = step.following, self.head.block_size
        # The whole block runs however few drafts are wanted, since its rows see each other.
        context = step.context.pass_context(following.ahead[0], False, size)
        hidden = self.head.block(self.model.embed(following.anchors), context).unflatten(0, (-1, size))[
            :, : step.drafts
        ]
        tokens = [following.anchors]
        for depth, logits in enumerate(self._logits(hidden).unbind(1)):
            tokens.append(self._pick(self.head.markov(logits, tokens[-1]), step, depth))
        confidences = self.head.confidence(hidden, torch.stack(tokens[:-1], 1)).contiguous() if step.rated else None
        return Proposal(tokens[1:], confidences=confidences)
