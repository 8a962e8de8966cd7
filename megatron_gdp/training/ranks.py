"""This process's place in the job, and starting and stopping torch.distributed and Megatron's groups."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from .cpu import cpu_as_cuda


def world_size() -> int:
    """What torchrun says, or 1 under plain Python."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def choose_gpu() -> None:
    """Make this rank's GPU the current one, if there are any."""
    if not torch.cuda.is_available():
        return
    if _local_ranks() > torch.cuda.device_count():
        raise ValueError(
            f"--nproc-per-node is {_local_ranks()}; expected at most {torch.cuda.device_count()}, the GPUs"
        )
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))


@contextlib.contextmanager
def join_job(**sizes: int) -> Iterator[ProcessGroupCollection]:
    """NCCL on GPUs, or else gloo. The body starts once every rank has come this far.

    `sizes` are those of Megatron's initialize_model_parallel.
    """
    # One algorithm fixes the order of a reduction. A job on one machine needs no port that others can reach.
    defaults = {"NCCL_ALGO": "Ring"}
    if _local_ranks() == world_size():
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, defaults | dict(os.environ)))
        if not torch.cuda.is_available():
            stack.enter_context(cpu_as_cuda())
        else:
            # The current device is meant. Binding the group to it would connect all of Megatron's idle groups.
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        if world_size() == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend)
        # A rank that fails among others must exit without waiting for them, so that torchrun stops the job.
        cleanup = stack if world_size() == 1 else contextlib.ExitStack()
        cleanup.callback(dist.destroy_process_group)
        cleanup.callback(parallel_state.destroy_model_parallel)
        groups = parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        dist.barrier()
        yield groups
        cleanup.close()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """For work without collectives in which only some ranks may meet a bad file. All raise the first one's error."""
    own = None
    try:
        yield
    except (ValueError, OSError) as error:
        own = error
    errors: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(errors, own)
    if first := own or next(filter(None, errors), None):
        raise first
