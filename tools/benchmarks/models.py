"""The whole models that are timed. Ours draws the weights, and a peer copies them."""

import dataclasses

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_gdp.models import GDPModel, ModelConfig, build_model, preset
from megatron_gdp.models.weight_files import TE_KEYS

EMBEDDING_GAIN = 16  # without it a deep random model amplifies rounding until no two implementations agree


def model_config(pattern: str) -> ModelConfig:
    return dataclasses.replace(preset("800m"), hybrid_layer_pattern=pattern)


def our_model(config: ModelConfig, groups: ProcessGroupCollection | None = None) -> GDPModel:
    model = build_model(config, groups=groups)
    model.embedding.word_embeddings.weight.detach().mul_(EMBEDDING_GAIN)
    return model


@torch.no_grad()
def copy_our_weights(pattern: str, theirs: torch.nn.Module) -> None:
    """Into a HybridModel on Megatron's local layers or Transformer Engine's. A draft head keeps its own."""
    ours = dict(our_model(model_config(pattern)).named_parameters())
    for name, weight in theirs.named_parameters():
        for local, fused in TE_KEYS.items():
            name = name.replace(fused, local)
        if not name.startswith("mtp."):
            weight.copy_(ours.pop(name))
    assert not ours, f"the peer lacks {list(ours)}"
