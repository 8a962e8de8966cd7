"""This package's mixer core and recurrence."""

import dataclasses

import torch
from torch import Tensor

from megatron_gdp.ops import Batch, MixerCache, MixerOptions, MixerShape, gated_delta_product, linear, mixer_core
from megatron_gdp.ops.batch import Column

from .inputs import DEVICE, G, Layer, M, StepLayers, offsets, recurrence_inputs
from .sizes import HISTORY, Pack, Step
from .timing import Subject, replayed, replayed_training

OPTIONS = MixerOptions()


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


def _ready_to_step(work: Step, layer: Layer, slots: Tensor, later: int) -> tuple[Batch, MixerCache]:
    """Give each request a real history of the tokens that it will accept: a prompt, and one step like the timed one.

    The very last request gets HISTORY tokens, as the peers' do. Counting on from there, over the `later` layers too,
    spreads even a single request over the positions within a chunk.
    """
    requests, tokens, shape = work.requests, work.tokens, MixerShape(*work.shape)
    cache = MixerCache.allocate(shape, requests, tokens, torch.bfloat16, DEVICE)
    lengths = HISTORY - work.accepted + (later * requests + torch.arange(requests).flip(0)) % shape.chunk_tokens
    zeros, ones = torch.zeros_like(lengths), torch.ones_like(lengths)
    owners = torch.repeat_interleave(lengths)
    rows = owners * tokens + (torch.arange(len(owners)) - lengths.cumsum(0)[owners]) % work.accepted
    prompt = Batch(_table(slots, lengths, zeros, zeros, lengths), tokens)
    mixer_core(layer.projected[rows], *layer.tensors()[1:], shape, OPTIONS, prompt, cache)
    previous = Batch(_table(slots, ones * tokens, lengths, lengths, ones), tokens, has_prefill=False)
    mixer_core(*layer.tensors(), shape, OPTIONS, previous, cache)
    table = _table(slots, ones * tokens, lengths + work.accepted, lengths + 1, ones)
    return Batch(table, tokens, has_prefill=False), cache


@torch.inference_mode()
def step(work: Step) -> Subject:
    stack, shape = StepLayers(work), MixerShape(*work.shape)
    if work.scope == "recurrence":
        stack.layers = [dataclasses.replace(layer, conv_weight=None) for layer in stack.layers]
    count, slots = len(stack.layers), stack.slots.cpu()
    states = [_ready_to_step(work, layer, slots, count - 1 - index) for index, layer in enumerate(stack.layers)]

    def core(index: int, layer: Layer) -> Tensor:
        return mixer_core(*layer.tensors(), shape, OPTIONS, *states[index])

    return stack.timed(lambda: stack.run(core, linear), count * states[0][1].nbytes)


@torch.inference_mode()
def prefill(pack: Pack) -> Subject:
    layer, shape = Layer.draw(sum(pack.lengths), pack.shape), MixerShape(*pack.shape)
    batch = Batch(Batch.from_offsets(offsets(pack.lengths).to(DEVICE)).segments, max_step=1)
    cache = MixerCache.allocate(shape, len(pack.lengths), batch.max_step, torch.bfloat16, DEVICE)
    return replayed(lambda: mixer_core(*layer.tensors(), shape, OPTIONS, batch, cache))


def train(pack: Pack) -> Subject:
    leaves, shape = Layer.draw(sum(pack.lengths), pack.shape).tensors(), MixerShape(*pack.shape)
    batch = Batch.from_offsets(offsets(pack.lengths).to(DEVICE))
    return replayed_training(lambda: mixer_core(*leaves, shape, OPTIONS, batch), leaves)


def train_op(sequences: int, tokens: int, key_heads: int) -> Subject:
    leaves = recurrence_inputs(sequences, tokens, key_heads)
    return replayed_training(lambda: gated_delta_product(*leaves, num_householder=M)[0], leaves)


@torch.inference_mode()
def eager_op(tokens: int) -> Subject:
    inputs = recurrence_inputs(1, tokens, G)
    return replayed(lambda: gated_delta_product(*inputs, num_householder=M)[0], capture=False)
