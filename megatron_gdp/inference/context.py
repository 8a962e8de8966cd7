"""Everything that live requests and the prefix cache keep on the device."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layers import Attention, GDPMixer, PassContext
from ..models import GDPModel
from ..models.model import check_model
from ..ops.arena import Arena, Rings
from ..ops.attention import AttentionCache
from ..ops.batch import MAX_STEP, Batch
from ..ops.drafting import Store
from ..ops.gdp.layout import Memory
from ..ops.mixer import MixerCache
from ..ops.sequences import Field, Setting
from . import checks
from .pages import pages_for
from .sampling_params import SamplingParams
from .settings import slot_rows
from .transfer import scatter, uploaded

MAX_CONTEXT = 2**30  # positions are int32
MAX_PAGES = pages_for(2**31)  # and so are the rows of a pool


class Pools(NamedTuple):
    slots: int
    pages: int
    snapshots: int


class Admission(NamedTuple):
    """A sequence for `slot`, whose caches hold `position` of its `tokens`, and which ends at the length `limit`."""

    slot: int
    tokens: NDArray[np.int32]
    params: SamplingParams
    prompt_length: int
    limit: int
    position: int
    seed: int
    sample_index: int


def cache_templates(
    model: GDPModel, max_step: int, draft_layers: Sequence[Attention] = ()
) -> tuple[dict[int, MixerCache], dict[int, AttentionCache]]:
    """By layer number, one slot of each recurrent layer and one page of each attention layer, without storage."""
    like, modules = (model.output_weight.dtype, torch.device("meta")), [*model.decoder.modules(), *draft_layers]
    return (
        {m.layer_number: MixerCache.allocate(m.shape, 1, max_step, *like) for m in modules if isinstance(m, GDPMixer)},
        {m.layer_number: AttentionCache.allocate(m.shape, 1, *like) for m in modules if isinstance(m, Attention)},
    )


class DynamicInferenceContext:
    """Slots for `max_requests` sequences of up to `max_context` tokens, which advance by up to `max_step` at a time.

    A slot is a row of `history` (its tokens), of `fields` and `settings` (see ops.sequences), of `page_table`, and of
    the recurrent state, which has `snapshots` more rows after the slots. Keys and values lie in `pages` pages, by
    default enough for every slot. The tensors never move, so that CUDA graphs can hold them, and nothing needs
    clearing between requests. Every change is queued after the steps that are already under way.

    `draft_layers`, the attention layers of a learned drafter, share the pages, and give each slot a row of `drafts`.
    """

    def __init__(
        self,
        model: GDPModel,
        max_requests: int,
        max_context: int,
        max_step: int = 1,
        *,
        pages: int | None = None,
        snapshots: int = 0,
        draft_layers: Sequence[Attention] = (),
    ) -> None:
        self.max_requests = checks.integer("max_requests", max_requests, 1)
        self.max_context = checks.integer("max_context", max_context, 2, MAX_CONTEXT)
        self.max_step = checks.integer("max_step", max_step, 1, MAX_STEP)
        pages = max_requests * pages_for(max_context) if pages is None else pages
        pages = checks.integer("pages", pages, 1, MAX_PAGES)
        self.pools = Pools(self.max_requests, pages, checks.integer("snapshots", snapshots, 0))
        self.vocab_size = check_model(model).model_config.vocab_size
        self.device = model.output_weight.device
        self._mixers, self._attention = cache_templates(model, max_step, draft_layers)
        self._draft_layers = {layer.layer_number for layer in draft_layers}
        self.recurrent, self.paged = bool(self._mixers), bool(self._attention)
        self.allocate()

    def allocate(self) -> None:
        self._allocate(self.pools)

    def release(self) -> None:
        """Drop every tensor, until the next `allocate`."""
        self._allocate(Pools(0, 0, 0))

    @torch.inference_mode(False)  # tensors made in that mode could not be updated outside it
    def _allocate(self, pools: Pools) -> None:
        slots, device = pools.slots, self.device
        self.history = torch.zeros(slots, self.max_context, dtype=torch.int32, device=device)
        self.fields = torch.zeros(slots, len(Field), dtype=torch.int64, device=device)
        self.settings = torch.zeros(slots, len(Setting), dtype=torch.float32, device=device)
        self.page_table = self.history.new_zeros(slots, pages_for(self.max_context))
        self.drafts = Store.allocate(slots, self.max_step - 1 if self._draft_layers else 0, device)
        self.caches: dict[int, MixerCache | AttentionCache] = {}
        self.states = Arena(
            [x for cache in self._mixers.values() for x in cache.tensors()], slots + pools.snapshots, device
        )
        self.pages = Arena([x for cache in self._attention.values() for x in cache.tensors()], pools.pages, device)
        states, pages = iter(self.states.tensors), iter(self.pages.tensors)
        for layer, mixer in self._mixers.items():
            *memory, history = (next(states)[:slots] for _ in mixer.tensors())
            self.caches[layer] = dataclasses.replace(mixer, memory=Memory(*memory), history=history)
        for layer in self._attention:
            self.caches[layer] = AttentionCache(next(pages), next(pages))
        verified = [cache for layer, cache in self.caches.items() if layer not in self._draft_layers]
        self._rings = Rings(self.states, [x for c in verified if isinstance(c, MixerCache) for x in c.rings()])
        self._paged = Rings(self.pages, [x for c in verified if isinstance(c, AttentionCache) for x in c.tensors()])

    def tensors(self) -> list[Tensor]:
        tables = self.history, self.fields, self.settings, self.page_table, *(x for x in self.drafts if x.shape[1])
        return [*tables, *self.states.tensors, *self.pages.tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Put sequences into distinct slots, in the same few copies however many they are."""
        if not admissions:
            return
        slots, places, fields, settings = [], [], [], []
        for slot, tokens, params, prompt_length, limit, position, seed, sample_index in admissions:
            slots.append(checks.integer("slot", slot, 0, self.max_requests - 1))
            length = checks.integer("the sequence's length", len(tokens), 1, self.max_context - 1)
            rows = slot_rows(
                params,
                prompt_length=prompt_length,
                length=length,
                limit=checks.integer("limit", limit, length + 1, self.max_context),
                position=checks.integer("position", position, 0, length - 1),
                seed=seed,
                sample_index=sample_index,
                vocab_size=self.vocab_size,
            )
            places.append(np.arange(slot * self.max_context, slot * self.max_context + length))
            fields.append(rows[0])
            settings.append(rows[1])
        tokens = np.concatenate([admission.tokens for admission in admissions])
        for token in (tokens.min(), tokens.max()):
            checks.integer("a token id", int(token), 0, self.vocab_size - 1)
        scatter(self.history.view(-1), np.concatenate(places), tokens)
        scatter(self.fields, slots, fields)
        scatter(self.settings, slots, settings)

    def assign_pages(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """Write (slot, index, page) entries into the page table. They are trusted, as are the pairs below."""
        if entries and self.paged:
            slots, indices, pages = np.array(entries).T
            scatter(self.page_table.view(-1), slots * self.page_table.shape[1] + indices, pages)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, target) pages of every attention layer."""
        if pairs and self.paged:
            self.pages.copy_rows(uploaded(pairs, torch.int64, self.device))

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, target) rows of every recurrent layer. A source must have no drafts in it."""
        if pairs and self.recurrent:
            self.states.copy_rows(uploaded(pairs, torch.int64, self.device))

    def keep_paths(self, moves: Tensor) -> None:
        """Leave the model's caches as if the accepted path of each tree had been a chain."""
        self._rings.keep_paths(moves)
        self._paged.keep_paths(moves, self.page_table)

    def pass_context(
        self,
        segments: Tensor,
        has_prefill: bool,
        max_step: int | None = None,
        paths: Tensor | None = None,
        alone: bool = False,
    ) -> PassContext:
        """What the layers need to run `segments` on these slots. Only attention takes a larger `max_step` than ours."""
        batch = Batch(segments, max_step or self.max_step, has_prefill, self.page_table, paths, alone=alone)
        return PassContext(batch, self.caches)
