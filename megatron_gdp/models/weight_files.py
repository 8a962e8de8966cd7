"""A model's weights as a Megatron distributed checkpoint."""

import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from torch.distributed.checkpoint.api import CheckpointException

from ..layers.drafts import DRAFTERS
from .model import GDPModel


def write_weights(model: GDPModel, folder: Path) -> None:
    """Every rank calls this, and each holds the same weights."""
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
    try:
        dist_checkpointing.save({"model": sharded}, str(folder))
    except CheckpointException as error:
        raise OSError(f"cannot write the weights to {folder}: {_cause(error)}") from error


def read_weights(model: GDPModel, folder: Path) -> None:
    """Fill `model`'s parameters, with no communication and without running code from the files.

    dist_checkpointing.load would unpickle the checkpoint's objects. This reads tensors alone, which torch loads with
    weights_only; importing Megatron has restricted the unpickler of the index file.
    """
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    apply_factories(sharded)
    shards = [shard for shard in nested_values(sharded) if isinstance(shard, ShardedTensor)]
    reader = dcp.FileSystemReader(folder)
    try:
        stored = dict(reader.read_metadata().state_dict_metadata)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"its index file .metadata cannot be read ({error})") from error
    for shard in shards:
        entry = stored.get(shard.key)
        if not isinstance(entry, dcp.TensorStorageMetadata):
            raise ValueError(f"it has no tensor {shard.key}")
        if tuple(entry.size) != shard.global_shape:
            raise ValueError(f"{shard.key} has shape {list(entry.size)}; expected {list(shard.global_shape)}")
    whole = {shard.key: torch.empty(shard.global_shape, dtype=shard.dtype, device="cpu") for shard in shards}
    parts = tuple(f"{name}." for name in ("decoder", *DRAFTERS))
    if extra := [key for key in stored if key.startswith(parts) and key not in whole and "_extra_state" not in key]:
        raise ValueError(f"its configuration has no place for the tensor {extra[0]}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(whole, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise ValueError(f"its weights are damaged or incomplete ({_cause(error)})") from error
    with torch.no_grad():
        for shard in shards:
            spans = zip(shard.global_offset, shard.local_shape, strict=True)
            shard.data.copy_(whole[shard.key][tuple(slice(start, start + size) for start, size in spans)])


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0]
