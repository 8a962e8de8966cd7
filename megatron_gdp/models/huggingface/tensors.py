"""Where each tensor of a Hugging Face checkpoint lies in our parameters. One table serves both directions."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...layers import AttentionLayer, GDPLayer, MLPLayer
from ...layers.drafts.mtp import Depth
from ..model import GDPModel

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Place(NamedTuple):
    """Views of one parameter whose values, in order, are a stored tensor's."""

    views: tuple[Tensor, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, parameter: Tensor, *views: Tensor) -> "Place":
        views = views or (parameter,)
        rows = sum(view.numel() for view in views) // parameter[0].numel()
        return cls(tuple(view.detach() for view in views), (rows, *parameter.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        return self.views[0].dtype

    def fill(self, stored: Tensor) -> None:
        parts = stored.flatten().split([view.numel() for view in self.views])
        for view, part in zip(self.views, parts, strict=True):
            view.copy_(part.view(view.shape))

    def gather(self) -> Tensor:
        return torch.cat([view.cpu().flatten() for view in self.views]).view(self.shape)


def _attention(layer: AttentionLayer) -> Iterator[tuple[str, Place]]:
    attention = layer.self_attention
    shape, weight = attention.shape, attention.linear_qkv.weight
    heads = weight.unflatten(0, (shape.groups, -1, shape.head_dim))
    # A group has its queries and then their gates; transformers has each head's query and then its gate.
    queries = heads[:, :-2].unflatten(1, (1 + shape.gated, -1)).transpose(1, 2)
    yield "input_layernorm.weight", Place.of(layer.input_layernorm.weight)
    for name, view in (("q", queries), ("k", heads[:, -2]), ("v", heads[:, -1])):
        yield f"self_attn.{name}_proj.weight", Place.of(weight, view)
    for name, norm in (("q", attention.q_layernorm), ("k", attention.k_layernorm)):
        if norm is not None:
            yield f"self_attn.{name}_norm.weight", Place.of(norm.weight)
    yield "self_attn.o_proj.weight", Place.of(attention.linear_proj.weight)


def _gated_delta_net(layer: GDPLayer) -> Iterator[tuple[str, Place]]:
    mixer = layer.mixer
    shape, weight, conv = mixer.shape, mixer.in_proj.weight, mixer.conv1d.weight
    widths = [shape.inner_width, *[shape.groups * shape.key_dim] * 2]
    z, v, k, q, b, a = weight.split([shape.inner_width, *widths, shape.heads, shape.heads])
    yield "input_layernorm.weight", Place.of(layer.norm.weight)
    for name, views in (("qkv", (q, k, v)), ("z", (z,)), ("b", (b,)), ("a", (a,))):
        yield f"linear_attn.in_proj_{name}.weight", Place.of(weight, *views)
    yield "linear_attn.conv1d.weight", Place.of(conv, *reversed(conv.split(widths)))
    for name in ("A_log", "dt_bias", "norm.weight", "out_proj.weight"):
        yield f"linear_attn.{name}", Place.of(mixer.get_parameter(name))


def _mlp(layer: MLPLayer) -> Iterator[tuple[str, Place]]:
    weight = layer.mlp.linear_fc1.weight
    yield "post_attention_layernorm.weight", Place.of(layer.pre_mlp_layernorm.weight)
    for name, view in zip(("gate", "up"), weight.chunk(2), strict=True):
        yield f"mlp.{name}_proj.weight", Place.of(weight, view)
    yield "mlp.down_proj.weight", Place.of(layer.mlp.linear_fc2.weight)


def _mtp(depth: Depth) -> Iterator[tuple[str, Place]]:
    own = {
        "fc": depth.eh_proj,
        "pre_fc_norm_embedding": depth.enorm,
        "pre_fc_norm_hidden": depth.hnorm,
        "norm": depth.final_layernorm,
    }
    yield from ((f"mtp.{name}.weight", Place.of(module.weight)) for name, module in own.items())
    block = depth.mtp_model_layer.layers
    yield from ((f"mtp.layers.0.{name}", place) for name, place in (*_attention(block[0]), *_mlp(block[1])))


def places(model: GDPModel, mtp: bool) -> dict[str, Place]:
    """By Hugging Face name. They cover the target but the rows that pad its vocabulary, and with `mtp` that head."""
    tables = {EMBEDDING: model.embedding.word_embeddings.weight}
    if not model.share_embeddings_and_output_weights:
        tables[HEAD] = model.output_weight
    found = {name: Place.of(table, table[: model.model_config.vocab_size]) for name, table in tables.items()}
    for index, layer in enumerate(model.decoder.layers):
        if isinstance(layer, MLPLayer):
            entries = _mlp(layer)
        else:
            entries = _attention(layer) if isinstance(layer, AttentionLayer) else _gated_delta_net(layer)
        found |= {f"model.layers.{index // 2}.{name}": place for name, place in entries}
    if mtp:
        found.update(_mtp(model.mtp.layers[0]))
    return found | {"model.norm.weight": Place.of(model.decoder.final_norm.weight)}
