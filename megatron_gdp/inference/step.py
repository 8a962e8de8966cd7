"""One step on the device: draft, lay out, run the model, sample, accept and commit. The host reads nothing."""

from typing import Any

import torch
from torch import Tensor

from ..models import GDPModel
from ..ops.checks import INTEGERS, check_tensor
from ..ops.gemm import linear
from ..ops.sampling import sample
from ..ops.sequences import Field, Plan, commit_step, lay_out_step
from .buckets import Shape
from .context import DynamicInferenceContext
from .drafters import Drafter, Drafts, History
from .settings import Extras


class DeviceStep:
    """Runs the first entries of `plan`, and returns their ops.sequences.Result table."""

    def __init__(self, model: GDPModel, context: DynamicInferenceContext, drafter: Drafter | None) -> None:
        self._model, self._context, self._drafter = model, context, drafter
        entries = context.max_requests + 1
        self.plan = torch.zeros(entries, len(Plan), dtype=torch.int32, device=context.device)
        self._sample_indices = self.plan.new_zeros(entries * context.max_step)  # each request is one sample

    def __call__(self, shape: Shape, extras: Extras | None = None) -> Any:
        return self._run(shape, Extras.NONE)[0] if extras is None else self._run(shape, extras)

    @torch.no_grad()
    def _run(self, shape: Shape, extras: Extras) -> tuple[Tensor, Tensor]:
        context, plan = self._context, self.plan[: shape.entries]
        drafts, parents = self._draft(plan[:, Plan.SLOT])
        layout = lay_out_step(
            context.history, context.fields, context.settings, plan, shape.rows, context.vocab_size, drafts, parents
        )
        hidden = self._model.hidden_states(layout.tokens, context.pass_context(layout.segments, shape.has_prefill))
        # Without prefill the rows already are the head's.
        heads = hidden.index_select(0, layout.head_rows) if shape.has_prefill else hidden
        picked, logprobs = sample(
            linear(heads, self._model.output_weight),
            temperature=layout.temperature,
            top_k=layout.top_k,
            top_p=layout.top_p,
            seeds=layout.seeds,
            sample_indices=self._sample_indices[: len(heads)],
            positions=layout.positions,
            vocab_size=context.vocab_size,
            logprob_temperature=layout.logprob_temperature,
        )
        return commit_step(context.history, context.fields, layout, picked, logprobs), hidden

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
