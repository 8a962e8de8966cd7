"""Everything that live requests keep on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layers import GDPMixer, PassContext
from ..models import GDPModel
from ..models.model import check_model
from ..ops.batch import MAX_STEP, Batch
from ..ops.mixer import MixerCache
from ..ops.sequences import Field, Setting
from . import checks
from .sampling_params import SamplingParams
from .transfer import upload

MAX_CONTEXT = 2**30  # positions are int32


class DynamicInferenceContext:
    """Slots for `max_requests` sequences of up to `max_context` tokens, which advance by up to `max_step` at a time.

    A slot is a row of `history` (its tokens), of `fields` and `settings` (see ops.sequences), and of every layer's
    cache. The tensors never move, so that CUDA graphs can hold them, and a slot needs no clearing between requests.
    """

    def __init__(self, model: GDPModel, max_requests: int, max_context: int, max_step: int = 1) -> None:
        self.max_requests = checks.integer("max_requests", max_requests, 1)
        self.max_context = checks.integer("max_context", max_context, 2, MAX_CONTEXT)
        self.max_step = checks.integer("max_step", max_step, 1, MAX_STEP)
        self.vocab_size = check_model(model).model_config.vocab_size
        self.device = device = model.output_weight.device
        self.history = torch.zeros(max_requests, max_context, dtype=torch.int32, device=device)
        self.fields = torch.zeros(max_requests, len(Field), dtype=torch.int64, device=device)
        self.settings = torch.zeros(max_requests, len(Setting), dtype=torch.float32, device=device)
        self.caches = {
            mixer.layer_number: MixerCache.allocate(
                mixer.shape, max_requests, max_step, model.output_weight.dtype, device
            )
            for mixer in model.modules()
            if isinstance(mixer, GDPMixer)
        }

    def tensors(self) -> list[Tensor]:
        """All the state, each tensor with the slot as its first axis."""
        layers = [tensor for cache in self.caches.values() for tensor in cache.tensors()]
        return [self.history, self.fields, self.settings, *layers]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def admit(self, slot: int, prompt: Sequence[int], max_tokens: int, seed: int, params: SamplingParams) -> None:
        """Start a request in `slot`, after the steps that are already queued."""
        checks.integer("slot", slot, 0, self.max_requests - 1)
        prompt = checks.token_ids("prompt", prompt, self.vocab_size)
        checks.integer("the prompt's length", len(prompt), 1, self.max_context - 1)
        checks.integer("max_tokens", max_tokens, 1, self.max_context - len(prompt))
        checks.integer("seed", seed, 0)
        fields = {
            Field.LENGTH: len(prompt),
            Field.LIMIT: len(prompt) + max_tokens,
            Field.POSITION: 0,
            Field.SETTLED: 0,
            Field.SEED: seed,
            Field.TOP_K: params.top_k if params.top_k < self.vocab_size else 0,
        }
        settings = {
            Setting.TEMPERATURE: params.temperature,
            Setting.TOP_P: params.top_p,
            Setting.LOGPROB_TEMPERATURE: params.temperature if params.tempered_logprobs else 1.0,
        }
        upload(self.history[slot, : len(prompt)], prompt)
        upload(self.fields[slot], [fields[column] for column in Field])
        upload(self.settings[slot], [settings[column] for column in Setting])

    def pass_context(self, segments: Tensor, has_prefill: bool) -> PassContext:
        """What the layers need to run `segments` on these slots."""
        return PassContext(Batch(segments, self.max_step, has_prefill), self.caches)
