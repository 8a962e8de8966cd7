"""Subjects, which are work that is ready to be timed round by round, and GPU times of CUDA graph replays."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

type Measurement = dict[str, Any]

ROUNDS = 5
MIN_REPLAYS = 2  # in a round
TIMED_US = 8_000  # short graphs are replayed for about this long in a round
SAMPLE = 512  # values at the end of an output, by which contenders are compared


class Subject(NamedTuple):
    round: Callable[[int], float]  # the microseconds that the work took in the round of this number
    facts: Measurement  # what is known before any round: memory, and a `sample` or `tokens` of the output


def event_times(call: Callable[[], object], repeats: int) -> list[float]:
    """Microseconds for each call. Nothing waits in between, and a first call hides the host's head start."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def summarize(rounds: Sequence[float], graph: bool = True) -> Measurement:
    """Unless a graph holds all of it, work waits for the host, whose noise only adds: its best round counts."""
    median = statistics.median(rounds)
    return {"us": median if graph else min(rounds), "median_us": median, "rounds_us": [round(x, 2) for x in rounds]}


def sample(output: Tensor) -> list[float]:
    if not output.isfinite().all():
        raise RuntimeError("the output is not finite")
    return output.flatten()[-SAMPLE:].tolist()


def replayed(run: Callable[[], Tensor], calls: int = 1, capture: bool = True) -> Subject:
    """One of the `calls` that `run` makes. Its memory is the most that `run` holds beyond its inputs."""
    facts = {"sample": sample(run()), "graph": capture}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    facts["peak_mib"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    graph, inference = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
    if capture:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            run()

    def timed(index: int) -> float:
        replay = graph.replay if capture else run  # `run` also keeps the graph's inputs alive
        with torch.inference_mode(inference):
            times = event_times(replay, MIN_REPLAYS)
            if (more := int(TIMED_US / min(times)) - len(times)) > 0:
                times += event_times(replay, more)
        return statistics.median(times) / calls

    return Subject(timed, facts)


def replayed_training(forward: Callable[[], Tensor], leaves: Sequence[Tensor], capture: bool = True) -> Subject:
    """The forward pass and the gradients of all `leaves`."""
    for leaf in leaves:
        leaf.requires_grad_()
    gradient = torch.randn_like(forward())

    def run() -> Tensor:
        output = forward()
        torch.autograd.grad(output, leaves, gradient)
        return output.detach()

    return replayed(run, capture=capture)


def measure(run: Callable[[], Tensor], calls: int = 1, capture: bool = True) -> Measurement:
    """All the rounds of `replayed` at once, for work that has no rival."""
    subject = replayed(run, calls, capture)
    return summarize([subject.round(index) for index in range(ROUNDS)], capture) | subject.facts
