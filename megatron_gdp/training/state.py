"""A rank's optimizer and random state, as a safetensors file in a checkpoint. Reading one unpickles nothing.

Megatron's own optimizer checkpoints pickle objects, and its distributed optimizer loads one step count for all
parameters to share, which each of them then increments.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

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
    return dist.get_rank() if trainer.optimizer.config.use_distributed_optimizer else 0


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


def generators() -> dict[str, torch.Generator]:
    gpu = {"rng.cuda": torch.cuda.default_generators[torch.cuda.current_device()]} if torch.cuda.is_available() else {}
    return {"rng.cpu": torch.default_generator} | gpu


def write_state(trainer: Trainer, folder: Path) -> None:
    tensors = {name: generator.get_state() for name, generator in generators().items()}
    if _optimizer_rank(trainer) == dist.get_rank():
        tensors |= _optimizer_tensors(trainer)
    path = _file(folder, dist.get_rank())
    try:
        safetensors.torch.save_file({name: value.detach().cpu() for name, value in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves a file to its owner alone
    # The rank that publishes the folder cannot flush another machine's cache.
    with path.open("rb") as file:
        os.fsync(file.fileno())


@torch.no_grad()
def read_state(trainer: Trainer, folder: Path, step: int) -> None:
    """Bring a new trainer, whose model has the checkpoint's weights, to where `step` steps left the old one."""
    adam = trainer.optimizer.optimizer
    for _, main in _main_weights(trainer):
        adam.state[main] = {moment: torch.empty_like(main) for moment in MOMENTS}
        if isinstance(adam, torch.optim.AdamW):
            adam.state[main]["step"] = torch.tensor(float(step))
    if not isinstance(adam, torch.optim.AdamW):  # the fused optimizers count by group
        for group in adam.param_groups:
            group["step"] = step
    path = _file(folder, _optimizer_rank(trainer))
    try:
        with safetensors.safe_open(path, "pt") as file:
            for name, tensor in _optimizer_tensors(trainer).items():
                stored = file.get_tensor(name)
                if stored.shape != tensor.shape:
                    raise ValueError(f"{name} has shape {list(stored.shape)}; expected {list(tensor.shape)}")
                tensor.copy_(stored)
        path = _file(folder, dist.get_rank())
        with safetensors.safe_open(path, "pt") as file:
            for name in generators().keys() & file.keys():
                generators()[name].set_state(file.get_tensor(name).clone())
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged or missing ({error}); --load an earlier checkpoint") from error
    trainer.scheduler.step(step)
