"""One step on the device: draft, lay out, run the model, sample, accept and commit. The host reads nothing."""

import torch
from torch import Tensor

from ..models import GDPModel
from ..ops.checks import INTEGERS, check_tensor
from ..ops.gemm import linear
from ..ops.logprobs import rank_logits
from ..ops.sampling import sample
from ..ops.sequences import Field, Layout, Plan, commit_step, lay_out_step, penalize_step
from .buckets import Shape
from .context import DynamicInferenceContext
from .drafters import Drafter, Drafts, History
from .results import encode_top
from .sampling_params import MAX_TOP_LOGPROBS
from .settings import Extras


class DeviceStep:
    """Runs the first entries of `plan`, and returns a table for `decode_step` and the final hidden rows."""

    def __init__(self, model: GDPModel, context: DynamicInferenceContext, drafter: Drafter | None) -> None:
        self._model, self._context, self._drafter = model, context, drafter
        entries = context.max_requests + 1
        self.plan = torch.zeros(entries, len(Plan), dtype=torch.int32, device=context.device)

    @torch.no_grad()
    def __call__(self, shape: Shape, extras: Extras) -> tuple[Tensor, Tensor]:
        context, plan = self._context, self.plan[: shape.entries]
        drafts, parents = self._draft(plan[:, Plan.SLOT])
        layout = lay_out_step(
            context.history, context.fields, context.settings, plan, shape.rows, context.vocab_size, drafts, parents
        )
        hidden = self._model.hidden_states(layout.tokens, context.pass_context(layout.segments, shape.has_prefill))
        # Without prefill the rows already are the head's.
        heads = hidden.index_select(0, layout.head_rows) if shape.has_prefill else hidden
        return self._pick(linear(heads, self._model.output_weight), layout, extras), hidden

    def _pick(self, logits: Tensor, layout: Layout, extras: Extras) -> Tensor:
        history, fields, vocab_size = self._context.history, self._context.fields, self._context.vocab_size
        penalized = logits
        if Extras.PENALTIES in extras:
            penalized = penalize_step(logits, history, fields, self._context.settings, layout, vocab_size)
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
        if not extras:
            return commit_step(history, fields, layout, picked, logprobs)
        # What is reported comes from the logits before penalties.
        count = min(MAX_TOP_LOGPROBS, vocab_size) if Extras.TOP_LOGPROBS in extras else 0
        ranking = rank_logits(logits, picked, count, vocab_size=vocab_size, temperature=layout.logprob_temperature)
        table = commit_step(history, fields, layout, picked, ranking.logprobs)
        return torch.cat([table, encode_top(ranking).view(len(table), -1)], 1) if count else table

    def _draft(self, slots: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self._drafter is None:
            return None, None
        context, count = self._context, self._context.max_step - 1
        history = History(context.history, context.fields[:, Field.LENGTH], context.fields[:, Field.SEED])
        drafts = self._drafter.propose(history, slots, count)
        source = f"{type(self._drafter).__name__}.propose()"
        if not isinstance(drafts, Drafts):
            raise ValueError(f"{source} returned a {type(drafts).__name__}; expected Drafts")

        def checked(name: str, tensor: Tensor) -> Tensor:
            check_tensor(f"{source}.{name}", tensor, [len(slots), count], INTEGERS, slots.device)
            return tensor.int().contiguous()

        return checked("tokens", drafts.tokens), None if drafts.parents is None else checked("parents", drafts.parents)
