"""MTP and EAGLE: one layer that feeds on its own output, a pass for each depth of a chain or a tree."""

import torch
from torch import Tensor

from ...layers.drafts import MTP, Eagle
from ...layers.drafts.head import Lookup
from ...models import GDPModel
from ...ops.drafting import Ahead, grow_tree
from ...ops.logprobs import rank_logits
from ...ops.paths import trace_paths
from ...ops.sampling import perturb
from .learned import LearnedDrafter, Proposal, Round

MAX_TREE_DEPTH = 4  # a node further down is too rarely accepted to pay for its pass


class ChainDrafter(LearnedDrafter[MTP | Eagle]):
    """Scores would decide nothing, so it runs no softmax."""

    peeks = True

    def ahead(self, count: int) -> Ahead:
        return Ahead(depths=count, passes=count - 1)

    def catch_up(self, step: Round) -> None:
        self.head.write(self._lookup(step.following.tokens), self._read(step), step.committed)

    def draft(self, step: Round) -> Proposal:
        state = self._first_states(self._read(step), step)
        columns = [self._pick(self._logits(self.head.readout(state)), step, 0)]
        for depth, segments in enumerate(step.following.ahead, 1):
            state = self.head(self._lookup(columns[-1]), state, step.context.pass_context(segments, False, 1))
            columns.append(self._pick(self._logits(self.head.readout(state)), step, depth))
        return Proposal(columns)

    def _lookup(self, tokens: Tensor) -> Lookup:
        return Lookup(tokens, self.model.embedding.word_embeddings.weight)

    def _read(self, step: Round) -> Tensor:
        return self.head.read(step.features)

    def _first_states(self, read: Tensor, step: Round) -> Tensor:
        states = self.head(self._lookup(step.following.tokens), read, step.committed)
        return states.index_select(0, step.following.last_rows)


class TreeDrafter(ChainDrafter):
    """Each depth expands the best `topk` nodes of the one before by `topk` children, and the best nodes are kept."""

    def __init__(self, model: GDPModel, name: str, head: MTP | Eagle, topk: int) -> None:
        super().__init__(model, name, head)
        self._topk = min(topk, model.model_config.vocab_size)

    def ahead(self, count: int) -> Ahead:
        depths = min(count, MAX_TREE_DEPTH)
        return Ahead(depths, depths - 1, rows=1 + count, offset=-2, stride=0, fan=min(self._topk, count))

    def draft(self, step: Round) -> Proposal:
        if step.drafts == 1:  # the best node is the chain's first
            return super().draft(step)
        following, read = step.following, self._read(step)
        states = self._first_states(read, step)
        roots = read.index_select(0, following.last_rows)[:: self.ahead(step.drafts).fan]
        frontier = grow_tree(*self._children(states, step, 0), following.anchors, None, step.drafts)
        # A pass runs the whole tree after its root again, since the nodes that are kept change places.
        for depth, segments in enumerate(following.ahead, 1):
            tree = frontier.tree
            context = step.context.pass_context(segments, False, 1 + step.drafts, trace_paths(segments, tree.parents))
            inputs = torch.cat([states, roots]).index_select(0, frontier.sources)
            states = self.head(self._lookup(frontier.tokens), inputs, context)
            children = self._children(states.index_select(0, frontier.rows), step, depth)
            frontier = grow_tree(*children, following.anchors, tree, step.drafts)
        return Proposal(list(frontier.tree.tokens.unbind(1)), frontier.tree.parents)

    def _read(self, step: Round) -> Tensor:
        return super()._read(step).index_select(0, step.following.sources)

    def _children(self, states: Tensor, step: Round, depth: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens and their logprobs, given the noise that the model will add too."""
        logits, vocab_size = self._logits(self.head.readout(states)), step.context.vocab_size
        if step.noisy:
            logits = perturb(logits, step.following.draw(depth), vocab_size)
        ranking = rank_logits(logits, step.following.anchors, self.ahead(step.drafts).fan, vocab_size=vocab_size)
        return ranking.top_tokens, ranking.top_logprobs
