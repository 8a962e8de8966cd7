"""A model's weights as a Megatron distributed checkpoint."""

import warnings
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factories
from torch.distributed.checkpoint.api import CheckpointException

from ..layers.drafts import DRAFTERS
from .model import GDPModel, check_model

type Layout = Literal["te", "local"]

# Where a layer's input norm is stored: by itself in Megatron's local layers, and inside a linear layer in TE's.
TE_KEYS = {
    "norm.": "mixer.in_proj.layer_norm_",
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def check_whole(model: object) -> GDPModel:
    """For the exports, which name each tensor by its place in a whole model."""
    checked = check_model(model)
    if checked.is_split:
        raise ValueError("model is split over ranks; expected a whole one. Use save_checkpoint, then convert that")
    return checked


def _local_key(key: str) -> str:
    for local, fused in TE_KEYS.items():
        key = key.replace(fused, local)
    return key


def write_weights(model: GDPModel, folder: Path, for_megatron: Layout | None = None) -> None:
    """Every rank calls this. `for_megatron` names the layers that are to read the files, if they are not ours."""
    replicas = model.pg_collection.dp_cp if model.is_split else dist.group.WORLD
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": replicas})
    if for_megatron == "local":
        for shard in nested_values(sharded):
            shard.key = _local_key(shard.key)
    if for_megatron:
        sharded |= _extra_states(model)
    try:
        dist_checkpointing.save({"model": sharded}, str(folder))
    except CheckpointException as error:
        raise OSError(f"cannot write the weights to {folder}: {_cause(error)}") from error


def _extra_states(model: GDPModel) -> dict[str, ShardedObject]:
    """Megatron's layers each ask a checkpoint for an `_extra_state`, which only FP8 fills."""
    owners = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    owners += [name.replace("linear_qkv", "core_attention") for name in owners]
    keys = (f"{name}._extra_state" for name in owners)
    return {key: ShardedObject(key, None, (1,), (0,), replica_id=dist.get_rank()) for key in keys}


def read_index(folder: Path) -> dcp.Metadata:
    """Importing Megatron has restricted the unpickler of this file."""
    try:
        return dcp.FileSystemReader(folder).read_metadata()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"its index file .metadata cannot be read ({error})") from error


def read_weights(model: GDPModel, folder: Path) -> None:
    """Fill `model`'s parameters, with no communication and without running code from the files.

    dist_checkpointing.load would unpickle the checkpoint's objects. This reads tensors alone, which torch loads with
    weights_only.
    """
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    apply_factories(sharded)
    shards = [shard for shard in nested_values(sharded) if isinstance(shard, ShardedTensor)]
    stored, whole = read_index(folder).state_dict_metadata, {}
    for shard in shards:
        if shard.key not in stored and _local_key(shard.key) in stored:
            shard.key = _local_key(shard.key)
        entry = stored.get(shard.key)
        if not isinstance(entry, dcp.TensorStorageMetadata):
            raise ValueError(f"it has no tensor {shard.key}")
        shape = list(shard.global_shape)
        if shard.allow_shape_mismatch and entry.size and entry.size[0] >= model.model_config.vocab_size:
            shape[0] = entry.size[0]  # Megatron-LM pads a vocabulary by its flags and its tensor-parallel size
        if list(entry.size) != shape:
            raise ValueError(f"{shard.key} has shape {list(entry.size)}; expected {shape}")
        whole[shard.key] = torch.empty(shape, dtype=shard.dtype, device="cpu")
    parts = tuple(f"{name}." for name in ("decoder", "embedding", *DRAFTERS))
    if extra := [key for key in stored if key.startswith(parts) and key not in whole and "_extra_state" not in key]:
        raise ValueError(f"its configuration has no place for the tensor {extra[0]}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(whole, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    except CheckpointException as error:
        raise ValueError(f"its weights are damaged or incomplete ({_cause(error)})") from error
    with torch.no_grad():
        for shard in shards:
            spans = zip(shard.global_offset, shard.local_shape, strict=True)
            part = whole[shard.key][tuple(slice(start, start + size) for start, size in spans)]
            shard.data[: len(part)].copy_(part)
            shard.data[len(part) :].zero_()


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0] or type(cause).__name__
