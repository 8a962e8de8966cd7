"""This package's mixer core and recurrence."""

import torch
from torch import Tensor

from megatron_gdp.ops.batch import Batch, Column
from megatron_gdp.ops.gdp import gated_delta_product
from megatron_gdp.ops.mixer import MixerCache, MixerOptions, MixerShape, mixer_core

from .inputs import ACCEPTED, DEVICE, G, H, K, Layer, M, V, layer_count, offsets, random, recurrence_inputs, shuffled
from .timing import Subject, replayed, replayed_training

SHAPE = MixerShape(H, G, K, V, M)
OPTIONS = MixerOptions()


def _core(layer: Layer, batch: Batch, cache: MixerCache | None = None, projected: Tensor | None = None) -> Tensor:
    own, *parameters = layer.tensors()
    return mixer_core(own if projected is None else projected, *parameters, SHAPE, OPTIONS, batch, cache)


def _table(slots: Tensor, counts: Tensor, positions: Tensor, settled: Tensor, confirmed: Tensor) -> Tensor:
    columns = {
        Column.START: counts.cumsum(0) - counts,
        Column.COUNT: counts,
        Column.SLOT: slots,
        Column.POSITION: positions,
        Column.SETTLED: settled,
        Column.CONFIRMED: confirmed,
    }
    return torch.stack([columns[column] for column in Column], 1).to(DEVICE, torch.int32)


def _ready_to_step(index: int, requests: int, tokens: int) -> tuple[Layer, Batch, MixerCache]:
    """A layer whose requests have a real history: a prompt, and one step like the timed one."""
    layer, slots = Layer.draw(requests * tokens), shuffled(requests).cpu()
    cache = MixerCache.allocate(SHAPE, requests, tokens, torch.bfloat16, DEVICE)
    # Going on from layer to layer spreads even a single request over the positions within a chunk.
    lengths = 2 * SHAPE.chunk_tokens + (index * requests + torch.arange(requests)) % SHAPE.chunk_tokens
    zeros, ones = torch.zeros_like(lengths), torch.ones_like(lengths)
    prompt = Batch(_table(slots, lengths, zeros, zeros, lengths), tokens)
    _core(layer, prompt, cache, random(int(lengths.sum()), SHAPE.projection_width))
    previous = Batch(_table(slots, ones * tokens, lengths, lengths, ones), tokens, has_prefill=False)
    _core(layer, previous, cache, torch.randn_like(layer.projected))
    table = _table(slots, ones * tokens, lengths + min(tokens, ACCEPTED), lengths + 1, ones)
    return layer, Batch(table, tokens, has_prefill=False), cache


@torch.inference_mode()
def step(requests: int, tokens: int) -> Subject:
    layers = [_ready_to_step(index, requests, tokens) for index in range(layer_count(requests))]
    return replayed(lambda: [_core(*layer) for layer in layers][-1], len(layers))


@torch.inference_mode()
def prefill(lengths: tuple[int, ...]) -> Subject:
    layer = Layer.draw(sum(lengths))
    batch = Batch(Batch.from_offsets(offsets(lengths).to(DEVICE)).segments, max_step=1)
    cache = MixerCache.allocate(SHAPE, len(lengths), batch.max_step, torch.bfloat16, DEVICE)
    return replayed(lambda: _core(layer, batch, cache))


def train(lengths: tuple[int, ...]) -> Subject:
    layer, batch = Layer.draw(sum(lengths)), Batch.from_offsets(offsets(lengths).to(DEVICE))
    return replayed_training(lambda: _core(layer, batch), layer.tensors())


def train_op(sequences: int, tokens: int, key_heads: int) -> Subject:
    leaves = recurrence_inputs(sequences, tokens, key_heads)
    return replayed_training(lambda: gated_delta_product(*leaves, num_householder=M)[0], leaves)
