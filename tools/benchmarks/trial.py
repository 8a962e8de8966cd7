"""Run one trial, in a worker process."""

import contextlib
import functools
import importlib
import traceback

import torch

from megatron_gdp.determinism.workers import Lost

from .cases import Trial
from .inputs import random
from .timing import Measurement
from .tuning import brief_tuning


@functools.cache
def _stream() -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, and autograd wants a capture on the stream of its warm-up."""
    return torch.cuda.Stream()


def run_trial(trial: Trial, candidates: int) -> tuple[Measurement | Lost, bool]:
    """The measurement or an error, and whether this process can go on."""
    engine = trial.case.startswith("engine")
    try:
        module, name = trial.function.split(":")
        function = getattr(importlib.import_module(f".{module}", __package__), name)
        torch.manual_seed(0)
        # An engine is left to its own streams.
        stream = contextlib.nullcontext() if engine else torch.cuda.stream(_stream())
        with stream, brief_tuning(candidates if trial.tuned else 1) as choices:
            result = function(*trial.arguments)
        result |= {"tuning": choices} if choices else {}
    except Exception:
        result = {"error": traceback.format_exc(limit=-4)}
    try:
        random(1)  # fails after an illegal access or a broken capture, as every later trial would
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the workers share one GPU
    except RuntimeError as error:
        return Lost(result.get("error", str(error))), False
    return result, not (engine and "error" in result)  # a half-built engine cannot be built again
