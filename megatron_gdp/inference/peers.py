"""Keeps tensor-parallel ranks on one schedule. Each runs a whole engine, and is given the same calls.

Tokens are the same on all of them. Only free memory, drawn seeds and each one's share of the weights could differ.
"""

import dataclasses
import random
import secrets

import torch
import torch.distributed as dist

from ..models import GDPModel, Tokenizer
from ..models.groups import tensor_parallel_groups
from ..models.model import split_model
from . import checks
from .arguments import open_model
from .sampling_params import SamplingParams
from .transfer import Download
from .weights import WeightWatch


def open_share(source: object, size: int | None, needs_heads: bool) -> tuple[GDPModel, Tokenizer | None]:
    """The model itself if it is on `size` ranks already, or else this rank's part of it, as a copy."""
    size = None if size is None else checks.integer("tensor_model_parallel_size", size, 1)
    # First, since it chooses the GPU that a checkpoint is loaded onto.
    groups = tensor_parallel_groups(size) if size and size > 1 else None
    model, tokenizer = open_model(source)
    model.require_whole_rows("LLM")
    if size in (None, model.split.tp_size):
        return model, tokenizer
    if groups is None or model.is_split:
        raise checks.refusal("tensor_model_parallel_size", size, f"{model.split.tp_size}, as the model is split")
    return split_model(model, groups, keep_heads=needs_heads), tokenizer


def least(model: GDPModel, value: int) -> int:
    """The smallest of the ranks' values."""
    if not model.is_split:
        return value
    values = torch.tensor([value], device=model.output_weight.device)
    dist.all_reduce(values, dist.ReduceOp.MIN, model.split.tp)
    return int(values)


class SharedWatch(WeightWatch):
    """Notices a change in any rank's weights."""

    def read(self) -> Download | None:
        if self._read:
            return None
        self._read, fingerprint = True, self._fingerprint(self._listed())
        dist.all_reduce(fingerprint, group=self._model.split.tp)
        return Download(fingerprint)


class SharedSeeds:
    """Draws the seeds that requests leave open, alike on every rank and without waiting for one."""

    def __init__(self, model: GDPModel) -> None:
        self._random = random.Random(least(model, secrets.randbits(63)))

    def fill(self, params: SamplingParams) -> SamplingParams:
        return dataclasses.replace(params, seed=self._random.getrandbits(63)) if params.seed is None else params
