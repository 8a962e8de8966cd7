"""How an engine is checked and timed, be it ours or the peer's."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .inputs import prompts
from .sizes import Engine, Load
from .timing import Subject

SETTLING, STEPS, ENDING = 6, 40, 6  # steps before, in and after the timed window, in which whole chunks fit
CHECKED_PROMPTS, CHECKED_TOKENS = 12, 12


class Served(NamedTuple):
    stamps: list[float]  # seconds: before the requests were added, and after each step
    tokens: list[list[int]]


type Serve = Callable[[Engine, Load, list[list[int]], int], Served]  # the prompts, and the tokens to add to each


@contextlib.contextmanager
def _on_core(turn: int) -> Iterator[None]:
    """A host-bound step depends on the core that it happens to run on, so the rounds try several."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[int(turn * 0.618 % 1 * len(allowed))]] if turn else allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@functools.cache
def _greedy_tokens(serve: Serve, engine: Engine, load: Load) -> list[list[int]]:
    """At the timed batch size, and from enough prompts that a near tie in a few decides nothing."""
    batches = (prompts(load.requests, load.prompt_tokens, seed) for seed in range(0, CHECKED_PROMPTS, load.requests))
    greedy = load._replace(top_p=None)
    return [tokens for batch in batches for tokens in serve(engine, greedy, batch, CHECKED_TOKENS).tokens]


def step(serve: Serve, engine: Engine, load: Load) -> Subject:
    """Wall time of a step. Nothing waits for the GPU in between, which would undo the overlap of host and device."""
    batch, tokens = prompts(load.requests, load.prompt_tokens), SETTLING + STEPS + ENDING

    def timed(turn: int) -> float:
        with _on_core(turn):
            stamps = serve(engine, load, batch, tokens).stamps
        return 1e6 * (stamps[SETTLING + STEPS] - stamps[SETTLING]) / STEPS

    return Subject(timed, {"tokens": _greedy_tokens(serve, engine, load), "graph": False})


def first_token(serve: Serve, engine: Engine, load: Load) -> Subject:
    batch = prompts(load.requests, load.prompt_tokens)

    def timed(turn: int) -> float:
        with _on_core(turn):
            return 1e6 * min(stamps[-1] - stamps[0] for stamps, _ in (serve(engine, load, batch, 1) for _ in range(3)))

    return Subject(timed, {"tokens": _greedy_tokens(serve, engine, load), "graph": False})
