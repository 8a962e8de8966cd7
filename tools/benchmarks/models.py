"""The whole models that are timed. Ours draws the weights, and a peer copies them."""

import dataclasses

import torch

from megatron_gdp.models import ModelConfig, build_model, preset
from megatron_gdp.models.weight_files import TE_KEYS


def model_config(pattern: str) -> ModelConfig:
    return dataclasses.replace(preset("800m"), hybrid_layer_pattern=pattern)


@torch.no_grad()
def copy_our_weights(pattern: str, theirs: torch.nn.Module) -> None:
    """Into a HybridModel on Megatron's local layers or Transformer Engine's. A draft head keeps its own."""
    ours = dict(build_model(model_config(pattern)).named_parameters())
    for name, weight in theirs.named_parameters():
        for local, fused in TE_KEYS.items():
            name = name.replace(fused, local)
        if not name.startswith("mtp."):
            weight.copy_(ours.pop(name))
    assert not ours, f"the peer lacks {list(ours)}"
