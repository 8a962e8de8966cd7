"""How many drafts a step verifies. Counts of accepted drafts decide, and never a clock."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.batch import MAX_STEP

TOKENS = np.arange(MAX_STEP + 1)
WINDOW_STEPS, WINDOW_ROUNDS = 16, 512  # a decision is due after either; a round is one sample in one step
WINDOW_WEIGHT = 64  # the most rounds that a window counts as, so that a large batch is forgotten too
MEMORY = 0.98  # of the evidence, in each step
HOPE = 0.25  # the rounds of evidence that the best case counts as
STRAGGLERS = 0.25  # the share of a batch that stands for its slowest samples
MARGIN = 1.04  # by which another width must promise to be faster


class Cost(NamedTuple):
    """Of a step, in any one unit of time."""

    fixed: float
    per_sample: float


def widths(max_width: int) -> list[int]:
    """Rows of a decoding sample. Each has graphs of its own, so they are few."""
    return [*(1 << power for power in range((max_width - 1).bit_length())), max_width]


class Pace:
    """Picks the width that promises the most tokens for its cost.

    What is known of a width fades while others run, toward the best that it could give. So the next one that could
    pay is tried again after a while, the later the more it costs, and kept if acceptance has risen.
    """

    def __init__(self, costs: Mapping[int, Cost]) -> None:
        self._costs, self.width = dict(sorted(costs.items())), max(costs)
        self._evidence = {width: np.zeros(len(TOKENS)) for width in costs}  # rounds, by the tokens that they gave
        self._previous = self.width
        self._begin()

    def _begin(self) -> None:
        self._steps = self._rounds = 0
        self._window: list[NDArray[np.int32]] = []

    def observe(self, width: int, emitted: NDArray[np.int32], left: Sequence[int] | None = None) -> None:
        """Note the tokens that a step of `width` gave each decoding sample.

        `left` is how many each may still need, if no sample waits to replace them. The batch then takes as long as its
        slowest samples do, so only those count.
        """
        previous, self._previous = self._previous, width
        # The first step of a width may verify drafts that were made for another.
        if not (previous == width == self.width and len(emitted)):
            return
        samples = len(emitted)
        if left is not None and samples > 1:
            emitted = emitted[np.argsort(left, kind="stable")[samples - math.ceil(samples * STRAGGLERS) :]]
        self._window.append(emitted)
        self._steps += 1
        self._rounds += len(emitted)
        if self._steps >= WINDOW_STEPS or self._rounds >= WINDOW_ROUNDS:
            self._decide(samples)
            self._begin()

    def _decide(self, samples: int) -> None:
        current = self.width
        counts = np.bincount(np.concatenate(self._window), minlength=len(TOKENS))
        counts[0] = 0  # samples that had ended
        for evidence in self._evidence.values():
            evidence *= MEMORY**self._steps
        known = self._evidence[current]
        known += counts * min(WINDOW_WEIGHT / self._rounds, 1)
        if not known.any():
            return

        def hope(width: int) -> float:
            """Its mean tokens, if samples that accept all their drafts now would accept all of its too."""
            return float(known @ np.where(current <= TOKENS, width, np.minimum(TOKENS, width)) / known.sum())

        def cost(width: int) -> float:
            fixed, per_sample = self._costs[width]
            return (fixed + samples * per_sample) / (MARGIN if width == current else 1)

        def speed(width: int) -> float:
            own = self._evidence[width]
            return float((own @ TOKENS + HOPE * hope(width)) / (own.sum() + HOPE) / cost(width))

        wider = [width for width in self._costs if width > current and hope(width) / cost(width) > speed(current)]
        self.width = max([width for width in self._costs if width <= current] + wider[:1], key=speed)
