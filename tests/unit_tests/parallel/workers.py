"""Processes that stay alive between jobs and meet over gloo. Where there is a GPU they all share the first."""

import contextlib
import datetime
import functools
import gc
import multiprocessing
import os
import runpy
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import p2p_communication
from torch.utils._pytree import tree_leaves, tree_map_only

PATIENCE = 400  # seconds, for a job that hangs
COLLECTIVES = (
    "_allgather_base _reduce_scatter_base alltoall_base "
    "allreduce_coalesced allgather_into_tensor_coalesced reduce_scatter_tensor_coalesced"
)
load = functools.cache(runpy.run_path)


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def staged(collective):
    def call(group, *arguments, **options):
        copies = on_host(arguments)
        work = collective(group, *copies, **options)
        work.wait()
        for output, copy in zip(tree_leaves(arguments[0]), tree_leaves(copies[0]), strict=True):
            output.data.copy_(copy)
        return work

    return call


def staged_messages(exchange):
    def call(**arguments):
        copies = on_host(arguments)
        for work in exchange(**copies):
            work.wait()
        for name in ("tensor_recv_prev", "tensor_recv_next"):
            if arguments[name] is not None:
                arguments[name].data.copy_(copies[name])
        return []

    return call


def start():
    torch.set_num_threads(1)
    gc.freeze()
    if torch.cuda.is_available():  # gloo takes only host memory for these
        for name in COLLECTIVES.split():
            setattr(dist.ProcessGroup, name, staged(getattr(dist.ProcessGroup, name)))
        p2p_communication._batched_p2p_ops = staged_messages(p2p_communication._batched_p2p_ops)


def run(rank, ranks, meeting, file, name, arguments):
    initialize = dist.init_process_group

    def over_gloo(backend, **options):
        job = {"init_method": f"file://{meeting}", "rank": rank, "world_size": ranks}
        initialize("gloo", **options or job, timeout=datetime.timedelta(seconds=PATIENCE))

    place = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, place), mock.patch.object(dist, "init_process_group", over_gloo):
        result = load(file)[name](*arguments)
    gc.collect()  # each group that a dead model holds has a thread that polls
    return result


class Workers:
    def __init__(self):
        # Forked ranks share one import of Megatron, which may have opened the GPU.
        self._context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        multiprocessing.set_forkserver_preload(["megatron_gdp.training.run", "megatron_gdp.inference"])
        self._pools = []

    def __call__(self, ranks, function, *arguments):
        """What a test module's `function` returns on each rank."""
        self._pools += [self._context.Pool(1, start) for _ in range(len(self._pools), ranks)]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            job = ranks, f"{folder}/meeting", function.__code__.co_filename, function.__name__, arguments
            results = [self._pools[rank].apply_async(run, (rank, *job)) for rank in range(ranks)]
            deadline = time.monotonic() + PATIENCE
            while waiting := [result for result in results if not (result.ready() and [result.get()])]:
                assert time.monotonic() < deadline, "a rank hangs"
                waiting[0].wait(0.2)
            on_failure.pop_all()
            return [result.get() for result in results]

    def close(self):
        while self._pools:
            self._pools.pop().terminate()
