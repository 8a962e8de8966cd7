"""Process groups for a program that runs no Megatron parallelism of its own."""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection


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


def lone_groups() -> ProcessGroupCollection:
    """Groups of this process alone, made without the help of other ranks."""
    alone = dist.group.WORLD
    if dist.get_world_size() > 1:
        alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    return ProcessGroupCollection(tp=alone, cp=alone, pp=alone, tp_cp=alone, dp_cp=alone, embd=None)
