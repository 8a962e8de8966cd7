"""Process groups for a program that has set up no Megatron parallelism of its own."""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_pg_size

from ..layers.limits import GROUP_SIZES


@contextlib.contextmanager
def distributed() -> Iterator[None]:
    """Megatron builds and saves only under torch.distributed. A program without it gets a world of one meanwhile."""
    if dist.is_initialized():
        yield
        return
    excepthook = sys.excepthook
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def group_sizes(groups: ProcessGroupCollection) -> dict[str, int]:
    """The tensor-, context- and pipeline-parallel sizes, under the names of Megatron's configuration."""
    return {name: get_pg_size(getattr(groups, key)) for key, name in GROUP_SIZES.items()}


def splits(groups: ProcessGroupCollection | None) -> bool:
    """Whether several ranks share one model's work."""
    return groups is not None and max(group_sizes(groups).values()) > 1


def lone_groups() -> ProcessGroupCollection:
    """Groups of this process alone, made without the help of other ranks."""
    alone = dist.group.WORLD
    if dist.get_world_size() > 1:
        alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    return ProcessGroupCollection(tp=alone, cp=alone, pp=alone, tp_cp=alone, dp_cp=alone, embd=None)


def tensor_parallel_groups(size: int) -> ProcessGroupCollection:
    """Of each `size` ranks in a row. Starts torch.distributed if the caller has not, and leaves it running."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % size:
        raise ValueError(
            f"tensor_model_parallel_size is {size}, and there are {ranks} rank(s); "
            f"start a multiple of {size}, as with torchrun --nproc-per-node {size}"
        )
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if not dist.is_initialized():
        if 0 < gpus < local_ranks:
            raise ValueError(f"--nproc-per-node is {local_ranks}; expected at most {gpus}, the GPUs")
        if gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        if local_ranks == ranks:  # one machine needs no port that others can reach
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl" if gpus else "gloo")
    if not gpus:
        # Megatron's mappings ask for it, and without a GPU it could only raise.
        vars(torch.cuda).update(current_device=lambda: torch.device("cpu"))
    tp, _ = dist.new_subgroups(size)
    alone, _ = dist.new_subgroups(1)
    return ProcessGroupCollection(tp=tp, cp=alone, pp=alone, tp_cp=tp, dp_cp=alone, embd=None)
