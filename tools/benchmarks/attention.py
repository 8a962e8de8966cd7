"""Causal attention of the `800m` shape, by this package or by one back end of PyTorch's SDPA."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_gdp.ops.attention import PAGE_TOKENS, AttentionCache, AttentionShape, attention_core
from megatron_gdp.ops.attention.layout import Heads
from megatron_gdp.ops.batch import Batch, Column

from .inputs import DEVICE, copies, random, shuffled
from .sizes import ATTENTION
from .timing import Subject, replayed, replayed_training

SHAPE = AttentionShape(*ATTENTION)


def _draw(work: str, sequences: int, keys: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each of several layers: the new tokens' projection, and all keys and values, [sequences, keys, G, D]."""
    tokens, layers = 1 if work == "decode" else keys, []
    for _ in range(1 if work == "training" else copies(4 * sequences * keys * SHAPE.groups * SHAPE.head_dim)):
        projected = random(sequences * tokens, SHAPE.projection_width)
        k, v = random(2, sequences, keys, SHAPE.groups, SHAPE.head_dim)
        for whole, new in zip((k, v), Heads.of(projected, SHAPE)[2:], strict=True):
            whole[:, -tokens:] = new.squeeze(2).unflatten(0, (sequences, tokens))
        layers.append((projected, k, v))
    return layers


def ours(work: str, sequences: int, keys: int) -> Subject:
    layers = _draw(work, sequences, keys)
    tokens = len(layers[0][0]) // sequences
    batch = Batch.uniform(sequences, tokens, DEVICE)
    if work == "training":
        [(projected, _, _)] = layers
        return replayed_training(lambda: attention_core(projected, SHAPE, batch), [projected])
    batch.segments[:, Column.POSITION] = batch.segments[:, Column.SETTLED] = keys - tokens
    pages = shuffled(sequences * keys // PAGE_TOKENS)
    batch = dataclasses.replace(batch, max_step=1, has_prefill=tokens > 1, pages=pages.view(sequences, -1))
    paged = [
        (projected, AttentionCache(*(x.view(len(pages), PAGE_TOKENS, *x.shape[2:])[pages.argsort()] for x in dense)))
        for projected, *dense in layers
    ]
    return replayed(lambda: [attention_core(x, SHAPE, batch, cache) for x, cache in paged][-1], len(paged))


def sdpa(work: str, sequences: int, keys: int, backend: str) -> Subject:
    """Its keys and values are contiguous and already in place."""
    layers = [
        (Heads.of(projected, SHAPE).q.reshape(sequences, -1, SHAPE.heads, SHAPE.head_dim), k, v)
        for projected, k, v in _draw(work, sequences, keys)
    ]

    def attend(layer: tuple[Tensor, ...]) -> Tensor:
        by_head = (x.transpose(1, 2) for x in layer)
        return F.scaled_dot_product_attention(*by_head, is_causal=work != "decode", enable_gqa=True).transpose(1, 2)

    with sdpa_kernel(getattr(SDPBackend, backend)):
        if work == "training":
            leaves = [x.clone() for x in layers[0]]
            return replayed_training(lambda: attend(tuple(leaves)), leaves)
        with torch.no_grad():
            return replayed(lambda: [attend(layer) for layer in layers][-1], len(layers))
