"""A rank's optimizer and random state, as a safetensors file in a checkpoint. Reading one unpickles nothing.

Megatron's own optimizer checkpoints pickle objects, and its distributed optimizer loads one step count for all
parameters to share, which each of them then increments.
"""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

from .pieces import Piece, overlap, pieces
from .trainer import Trainer

MOMENTS = ("exp_avg", "exp_avg_sq")

# Megatron takes any file in a new checkpoint's folder, such as these, for the remains of an old one.
logging.getLogger("megatron.core.dist_checkpointing.serialization").addFilter(
    lambda record: "Overwriting old incomplete" not in record.getMessage()
)


def _file(folder: Path, rank: int) -> Path:
    return folder / f"training_state_{rank}.safetensors"


def _optimizer_rank(trainer: Trainer) -> int:
    """Whose file holds this rank's optimizer state: copies of it are stored once."""
    sharded = trainer.optimizer.config.use_distributed_optimizer
    return dist.get_rank() if sharded else dist.get_global_rank(trainer.groups.dp_cp, 0)


def _main_weights(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """What Adam updates on this rank, by parameter name: fp32 weights, or flat shards of them."""
    [optimizer] = trainer.optimizer.chained_optimizers
    if isinstance(optimizer, DistributedOptimizer):
        weights = optimizer.model_float16_groups + optimizer.model_fp32_groups
        mains = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
    else:
        weights = optimizer.float16_groups + optimizer.fp32_from_fp32_groups
        mains = optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups
    names = {weight: name for name, weight in trainer.model.module.named_parameters()}
    for weight_group, main_group in zip(weights, mains, strict=True):
        yield from ((names[weight], main) for weight, main in zip(weight_group, main_group, strict=True))


def _optimizer_tensors(trainer: Trainer) -> dict[str, Tensor]:
    tensors = {}
    for name, main in _main_weights(trainer):
        tensors[f"main.{name}"] = main
        tensors |= {f"{moment}.{name}": trainer.optimizer.optimizer.state[main][moment] for moment in MOMENTS}
    return tensors


def _pieces(trainer: Trainer) -> list[Piece]:
    [optimizer], model, held = trainer.optimizer.chained_optimizers, trainer.model.module, {}
    for name, main in _main_weights(trainer):
        sharded = isinstance(optimizer, DistributedOptimizer)
        start = optimizer._get_model_param_range_map(model.get_parameter(name))["param"].start if sharded else 0
        held[name] = range(start, start + main.numel())
    return list(pieces(model, held))


def generators() -> dict[str, torch.Generator]:
    gpu = {"rng.cuda": torch.cuda.default_generators[torch.cuda.current_device()]} if torch.cuda.is_available() else {}
    return {"rng.cpu": torch.default_generator} | gpu


def write_state(trainer: Trainer, folder: Path) -> None:
    tensors = {name: generator.get_state() for name, generator in generators().items()}
    stored = []
    if _optimizer_rank(trainer) == dist.get_rank():
        tensors |= _optimizer_tensors(trainer)
        stored = _pieces(trainer)
    path = _file(folder, dist.get_rank())
    try:
        on_host = {name: value.detach().cpu() for name, value in tensors.items()}
        safetensors.torch.save_file(on_host, path, {"pieces": json.dumps(stored)})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves a file to its owner alone
    # The rank that publishes the folder cannot flush another machine's cache.
    with path.open("rb") as file:
        os.fsync(file.fileno())


@torch.no_grad()
def read_state(trainer: Trainer, folder: Path, step: int, other_ranks: int | None = None) -> None:
    """Bring a new trainer, whose model has the checkpoint's weights, to where `step` steps left the old one.

    `other_ranks` is how many ranks that one had, if they were laid out otherwise.
    """
    adam = trainer.optimizer.optimizer
    for _, main in _main_weights(trainer):
        adam.state[main] = {moment: torch.empty_like(main) for moment in MOMENTS}
        if isinstance(adam, torch.optim.AdamW):
            adam.state[main]["step"] = main.new_full((), step)
    if not isinstance(adam, torch.optim.AdamW):  # the fused optimizers count by group
        for group in adam.param_groups:
            group["step"] = step
    if other_ranks is None:
        _read_own(trainer, folder)
    else:
        _read_resharded(trainer, folder, other_ranks)
    trainer.scheduler.step(step)


@contextlib.contextmanager
def _open(folder: Path, rank: int) -> Iterator[Any]:
    path = _file(folder, rank)
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged or missing ({error}); --load an earlier checkpoint") from error


def _read_own(trainer: Trainer, folder: Path) -> None:
    with _open(folder, _optimizer_rank(trainer)) as file:
        for name, tensor in _optimizer_tensors(trainer).items():
            stored = file.get_tensor(name)
            if stored.shape != tensor.shape:
                raise ValueError(f"{name} has shape {list(stored.shape)}; expected {list(tensor.shape)}")
            tensor.copy_(stored)
    with _open(folder, dist.get_rank()) as file:
        for name in generators().keys() & file.keys():
            generators()[name].set_state(file.get_tensor(name).clone())


def _read_resharded(trainer: Trainer, folder: Path, ranks: int) -> None:
    """Random state belongs to a rank, so it starts afresh. No step draws from it."""
    tensors = {name: tensor.view(-1).fill_(torch.nan) for name, tensor in _optimizer_tensors(trainer).items()}
    wanted: dict[str, list[Piece]] = {}
    for piece in _pieces(trainer):
        wanted.setdefault(piece.key, []).append(piece)
    for rank in range(ranks):
        with _open(folder, rank) as file:
            listed = (file.metadata() or {}).get("pieces")
            for source in itertools.starmap(Piece, json.loads(listed or "[]")):
                for target, kind in itertools.product(wanted.get(source.key, ()), ("main", *MOMENTS)):
                    if common := overlap(target, source):
                        stored = file.get_tensor(f"{kind}.{source.name}").view(-1)
                        tensors[f"{kind}.{target.name}"][common[0]].copy_(stored[common[1]])
        if listed is None:
            raise ValueError(f"{folder} has no record of its layout; resume it on {ranks} rank(s) and save it again")
    if lacking := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
        raise ValueError(f"the training state in {folder} lacks a part of {lacking[0]}; --load an earlier checkpoint")
