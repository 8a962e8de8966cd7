"""One step on the device: draft, lay out, run the model, sample, accept and commit. The host reads nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models import GDPModel
from ..ops.arithmetic.launch import compiling_together
from ..ops.checks import INTEGERS, check_tensor
from ..ops.drafting import Ahead, follow_step, recall_drafts, share_rows
from ..ops.logprobs import rank_logits
from ..ops.sampling import sample
from ..ops.sequences import Field, Layout, Plan, commit_step, commit_tree, lay_out_step, lay_out_tree, penalize_step
from .buckets import Shape
from .context import DynamicInferenceContext
from .drafters import Drafts, History
from .drafters.learned import LearnedDrafter, Round
from .results import encode_top
from .sampling_params import MAX_TOP_LOGPROBS
from .settings import Extras
from .speculation import Speculation

FEWEST_SHARING = 4  # entries; fewer have too little to trade


class Results(NamedTuple):
    table: Tensor  # for `decode_step`
    width: int  # the most tokens that it holds for an entry
    hidden: Tensor  # the final rows


class DeviceStep:
    """Runs the first entries of `plan`, in which a decoding sample has `width` rows."""

    def __init__(self, model: GDPModel, context: DynamicInferenceContext, speculation: Speculation) -> None:
        self._model, self._context, self._speculation = model, context, speculation
        entries = context.max_requests + 1
        self.plan = torch.zeros(entries, len(Plan), dtype=torch.int32, device=context.device)

    @torch.no_grad()
    def __call__(self, shape: Shape, extras: Extras, width: int) -> Results:
        context, plan = self._context, self.plan[: shape.entries]
        learned = None if Extras.RESTING in extras else self._speculation.learned
        # When rows are short, a confident sample may take up to twice its share from the others.
        rated = Extras.SHARING in extras and 1 < width < context.max_step and shape.entries >= FEWEST_SHARING
        count = (min(2 * width, context.max_step) if rated else width) - 1
        if rated and not shape.has_prefill:
            plan, width = share_rows(plan, context.drafts.confidences, shape.rows, count), 1 + count

        layout = self._lay_out(plan, shape.rows, width - 1)
        verifying = context.pass_context(layout.segments, shape.has_prefill, width, layout.paths, shape.alone)
        features = self._model.features(layout.tokens, verifying, learned.name if learned else None)
        table, heads = self._pick(self._logits(features.hidden, layout, shape.has_prefill), layout, extras)
        if learned:
            ahead = learned.ahead(count) if count else Ahead(0)
            following = follow_step(
                context.history, context.fields, context.settings, plan, layout.segments, heads, shape.rows, ahead
            )
            committed = context.pass_context(following.segments, shape.has_prefill, width)
            learned.follow(Round(context, features, following, committed, count, Extras.NOISE in extras, rated))
        return Results(table, width, features.hidden)

    @torch.no_grad()
    def compile(self, shape: Shape, width: int) -> None:
        """The model's and the sampler's kernels side by side, where a first step would compile them one by one."""
        context = self._context
        layout = self._lay_out(self.plan[: shape.entries], shape.rows, width - 1)
        verifying = context.pass_context(layout.segments, shape.has_prefill, width, layout.paths, shape.alone)
        with compiling_together(context.device):  # so nothing in here may index by what a kernel gives
            hidden = self._model.features(layout.tokens, verifying).hidden
            self._pick(self._logits(hidden, layout, shape.has_prefill), layout, Extras.NONE)

    def _lay_out(self, plan: Tensor, rows: int, count: int) -> Layout:
        context = self._context
        step = context.history, context.fields, context.settings, plan, rows, context.vocab_size
        if not count:
            return lay_out_step(*step)
        drafts, parents = self._draft(plan[:, Plan.SLOT], count)
        if self._speculation.trees and parents is not None:
            return lay_out_tree(*step, drafts, parents)
        return lay_out_step(*step, drafts, parents)

    def _logits(self, hidden: Tensor, layout: Layout, has_prefill: bool) -> Tensor:
        if has_prefill:
            return self._model.logits(hidden.index_select(0, layout.head_rows))
        # The rows already are the head's, unless they were shared out by confidence.
        logits = self._model.logits(hidden)
        return logits if len(logits) == len(layout.head_rows) else logits.index_select(0, layout.head_rows)

    def _pick(self, logits: Tensor, layout: Layout, extras: Extras) -> tuple[Tensor, Tensor | None]:
        """The table of results, and for trees the head rows of the accepted paths."""
        context, vocab_size = self._context, self._context.vocab_size
        history, fields, penalized = context.history, context.fields, logits
        if Extras.PENALTIES in extras:
            penalized = penalize_step(logits, history, fields, context.settings, layout, vocab_size)
        picked, logprobs = sample(
            penalized,
            temperature=layout.temperature,
            top_k=layout.top_k,
            top_p=layout.top_p,
            min_p=layout.min_p,
            seeds=layout.seeds,
            sample_indices=layout.sample_indices,
            positions=layout.positions,
            vocab_size=vocab_size,
            logprob_temperature=layout.logprob_temperature,
        )
        count = min(MAX_TOP_LOGPROBS, vocab_size) if Extras.TOP_LOGPROBS in extras else 0
        if count or Extras.PENALTIES in extras:
            # What is reported comes from the logits before penalties.
            ranking = rank_logits(logits, picked, count, vocab_size=vocab_size, temperature=layout.logprob_temperature)
            logprobs = ranking.logprobs
        if layout.paths is None:
            table, heads = commit_step(history, fields, layout, picked, logprobs), None
        else:
            table, heads, moves = commit_tree(history, fields, layout, picked, logprobs)
            context.keep_paths(moves)
        if count:
            top = encode_top(ranking) if heads is None else encode_top(ranking).index_select(0, heads.flatten())
            table = torch.cat([table, top.view(len(table), -1)], 1)
        return table, heads

    def _draft(self, slots: Tensor, count: int) -> Drafts:
        context, drafter = self._context, self._speculation.drafter
        if isinstance(drafter, LearnedDrafter):
            tokens, parents = recall_drafts(slots, context.drafts, count)
            return Drafts(tokens, parents if self._speculation.trees and count > 1 else None)
        assert drafter is not None
        history = History(context.history, context.fields[:, Field.LENGTH], context.fields[:, Field.SEED])
        drafts = drafter.propose(history, slots, context.max_step - 1)
        source = f"{type(drafter).__name__}.propose()"
        if not isinstance(drafts, Drafts):
            raise ValueError(f"{source} returned a {type(drafts).__name__}; expected Drafts")

        def checked(name: str, tensor: Tensor) -> Tensor:
            check_tensor(f"{source}.{name}", tensor, [len(slots), context.max_step - 1], INTEGERS, slots.device)
            return tensor[:, :count].int().contiguous()

        tokens = checked("tokens", drafts.tokens)
        return Drafts(tokens, None if drafts.parents is None else checked("parents", drafts.parents))
