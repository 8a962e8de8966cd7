"""Which part of a model a rank holds, and copying that part out of the whole."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch import Tensor

from ..layers.limits import Allowed
from ..layers.parallel import share
from .config import DTYPES, ModelConfig

WHOLE_ROWS: Allowed = {
    "sequence_parallel": (False,),
    "context_parallel_size": (1,),
    "pipeline_model_parallel_size": (1,),
}


def split_settings(config: ModelConfig, sizes: Mapping[str, int], sequence_parallel: bool) -> dict[str, Any]:
    """The TransformerConfig fields for `sizes`. It checks the whole model, so that every stage refuses alike."""
    tensor, stages = sizes["tensor_model_parallel_size"], sizes["pipeline_model_parallel_size"]
    if sequence_parallel and tensor == 1:
        raise ValueError("sequence_parallel is True; expected a tensor_model_parallel_size above 1 with it")
    if not (split := [f"{name}={size}" for name, size in sizes.items() if size > 1]):
        return {}
    if config.drafters:
        raise ValueError(
            f"the model has the {config.drafters[0]} draft head, which does not support {split[0]}; "
            "use data parallelism alone, or a model without heads"
        )
    pattern = config.hybrid_layer_pattern
    if stages > len(pattern):
        raise ValueError(f"pipeline_model_parallel_size is {stages}; expected at most the {len(pattern)} layers")
    for symbol, name in (("M", "mamba_num_groups"), ("*", "num_query_groups")):
        if symbol in pattern:
            context = sizes["context_parallel_size"]
            share(name, getattr(config, name), tensor_model_parallel_size=tensor, context_parallel_size=context)
    for name in ("hidden_size", "padded_vocab_size", *(["ffn_hidden_size"] if "-" in pattern else [])):
        share(name, getattr(config, name), tensor_model_parallel_size=tensor)
    settings = {"sequence_parallel": sequence_parallel, "pipeline_dtype": DTYPES[config.dtype], **sizes}
    if "*" not in pattern:
        settings |= dict.fromkeys(("num_attention_heads", "num_query_groups"), tensor)  # Megatron divides them anyway
    # Ranks exchange heads, so a zigzag would balance nothing, and it would need every document padded.
    return settings | {"linear_cp_layout": "contiguous", "attention_cp_layout": "contiguous"}


def stage_pattern(pattern: str, stages: int) -> str:
    """With Megatron's marks between stages, whose numbers of layers differ by at most one."""
    cuts = [-(-len(pattern) * stage // stages) for stage in range(stages + 1)]
    return "|".join(pattern[start:stop] for start, stop in itertools.pairwise(cuts))


def shards(model: HybridModel) -> Iterator[tuple[str, ShardedTensor]]:
    """By parameter name, views of this rank's weights with their places in a checkpoint."""
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    apply_factories(sharded)
    for name, entry in sharded.items():
        yield from ((name, shard) for shard in nested_values([entry]) if isinstance(shard, ShardedTensor))


@torch.no_grad()
def copy_shards(whole: HybridModel, part: HybridModel) -> None:
    pieces: dict[str, list[Tensor]] = {}
    for _, shard in shards(whole):
        pieces.setdefault(shard.key, []).append(shard.data)
    for _, shard in shards(part):
        shard.data.copy_(torch.cat(pieces[shard.key]).narrow(0, shard.global_offset[0], len(shard.data)))
