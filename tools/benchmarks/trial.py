"""A trial's stages in a worker process: prepare it, time its rounds, and let it go."""

import contextlib
import functools
import gc
import importlib
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

import megatron_gdp
from megatron_gdp.determinism.workers import Lost

from .entry import Trial
from .inputs import random
from .timing import Measurement, Subject
from .tuning import brief_tuning

type Stage = Literal["warm", "prepare", "finish"] | int  # a number is a round


class Order(NamedTuple):
    trial: Trial
    stage: Stage


class Held(NamedTuple):
    subject: Subject
    tuning: contextlib.ExitStack  # a peer keeps its launch settings until this closes
    choices: dict[str, str]


_held: dict[Trial, Held] = {}


@functools.cache
def _stream() -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, and autograd wants a capture on the stream of its warm-up."""
    return torch.cuda.Stream()


def hide_transformer_engine() -> None:
    """Megatron would import it, and change its defaults."""
    sys.modules["transformer_engine"] = None


@contextlib.contextmanager
def _surroundings(trial: Trial) -> Iterator[None]:
    if not trial.transformer_engine:
        hide_transformer_engine()
    if trial.package:  # only the workers' own plumbing has been imported from this commit
        megatron_gdp.__path__ = [trial.package]
    logging.disable(logging.INFO)
    with contextlib.nullcontext() if trial.whole_model else torch.cuda.stream(_stream()):
        yield


def _prepare(trial: Trial, arguments: tuple[object, ...], candidates: int) -> Measurement:
    module, name = trial.function.split(":")
    function = getattr(importlib.import_module(f".{module}", __package__), name)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        choices = stack.enter_context(brief_tuning(min(candidates, trial.candidates or candidates)))
        subject = function(*arguments)
        _held[trial] = Held(subject, stack.pop_all(), choices)
    return subject.facts


def _finish(trial: Trial) -> Measurement:
    _, tuning, choices = _held.pop(trial)
    tuning.close()
    return {"tuning": choices} if choices else {}


def _obey(order: Order, candidates: int) -> Measurement:
    trial, stage = order
    if stage == "prepare":
        return _prepare(trial, trial.arguments, candidates)
    if stage == "warm":
        facts = _prepare(trial, trial.warm_arguments or trial.arguments, candidates)
        return facts | {"us": _held[trial].subject.round(0)} | _finish(trial)
    return _finish(trial) if stage == "finish" else {"us": _held[trial].subject.round(stage)}


def obey(order: Order, candidates: int) -> tuple[Measurement | Lost, bool]:
    """What the stage found or an error, and whether this process can go on."""
    try:
        with _surroundings(order.trial):
            result = _obey(order, candidates)
    except Exception:
        result = {"error": traceback.format_exc(limit=-6)}
        if order.stage == "warm" and order.trial in _held:
            _finish(order.trial)
    if isinstance(order.stage, int) and "error" not in result:
        return result, True
    try:
        random(1)  # fails after an illegal access or a broken capture, as every later trial would
        torch.cuda.synchronize()
        if order.trial.whole_model and order.trial not in _held:
            gc.collect()
        torch.cuda.empty_cache()  # the workers share one GPU
    except RuntimeError as error:
        return Lost(result.get("error", str(error))), False
    return result, not (order.trial.whole_model and "error" in result)  # a half-built engine cannot be built again
