"""Median GPU times of CUDA graph replays."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

type Measurement = dict[str, Any]

MIN_REPLAYS = 11
TIMED_US = 30_000  # short graphs are replayed for about this long
SAMPLE = 512  # values at the end of an output, by which contenders are compared


def event_times(call: Callable[[], object], repeats: int) -> list[float]:
    """Microseconds for each call. Nothing waits in between, and a first call hides the host's head start."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def summarize(times: Sequence[float]) -> Measurement:
    return {"us": statistics.median(times), "min_us": min(times), "max_us": max(times)}


def _sample(output: Tensor) -> list[float]:
    if not output.isfinite().all():
        raise RuntimeError("the output is not finite")
    return output.flatten()[-SAMPLE:].tolist()


def measure(run: Callable[[], Tensor], calls: int = 1, capture: bool = True) -> Measurement:
    """Time of one of the `calls` that `run` makes, and the most memory that `run` holds beyond its inputs."""
    sample = _sample(run())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    peak = torch.cuda.max_memory_allocated() - before
    graph = torch.cuda.CUDAGraph()
    if capture:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            run()
    replay = graph.replay if capture else run
    times = event_times(replay, max(MIN_REPLAYS, int(TIMED_US / min(event_times(replay, 2)))))
    return summarize([time / calls for time in times]) | {"peak_mib": peak / 2**20, "graph": capture, "sample": sample}


def measure_training(forward: Callable[[], Tensor], leaves: Sequence[Tensor], capture: bool = True) -> Measurement:
    """The forward pass and the gradients of all `leaves`."""
    for leaf in leaves:
        leaf.requires_grad_()
    gradient = torch.randn_like(forward())

    def run() -> Tensor:
        output = forward()
        torch.autograd.grad(output, leaves, gradient)
        return output.detach()

    return measure(run, capture=capture)
