"""How many drafts a step verifies. Counts of accepted drafts decide, and never a clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.batch import MAX_STEP

type Floats = NDArray[np.float64]

INTERVAL = 4  # steps between decisions
IDLE_INTERVAL = 16  # the same without drafts, when nothing is learned
MEMORY, SAMPLE_MEMORY = 0.99, 0.97  # what a step leaves of the evidence on the drafter, and on one sample
LARGEST_BATCH = 4  # the most samples that a step counts as for the drafter, so that a large batch is forgotten too
HOPE = 0.8  # the acceptance of a drafter of which nothing is known
HOPE_WEIGHT, DRAFTER_WEIGHT = 1, 4  # in drafts: of that hope for a drafter, and of the drafter's record for a sample
STRAGGLING = 8  # a sample's chance to be the last grows as this power of the steps that it still needs
MARGIN = 1.03  # by which another width must promise to be faster
CREDIT, MOST_CREDIT = 6, 32  # in plain steps: what a head may lose before it rests, at first and after any gains
REST = 1024  # steps; also the most tokens that a sample may still need, since it can have no more drafts after a rest

# By the drafts verified and the tokens emitted: at each depth, whether a draft was tried, and whether it was accepted.
_DRAFTED, _EMITTED, _REJECTED, _DEPTH = np.ogrid[:MAX_STEP, : MAX_STEP + 1, :2, : MAX_STEP - 1]
OUTCOMES = (np.minimum(_DRAFTED, _EMITTED - _REJECTED) > _DEPTH).astype(float)


class Cost(NamedTuple):
    """Of a step, in any one unit of time."""

    fixed: float
    per_sample: float


class HostCost(NamedTuple):
    """Of launching a step and handing out its tokens, which overlaps the next step's work on the device."""

    fixed: float = 0
    per_sample: float = 0
    per_token: float = 0


def widths(max_width: int) -> list[int]:
    """Rows of a decoding sample. Each has graphs of its own, so they are few."""
    return [*(1 << power for power in range((max_width - 1).bit_length())), max_width]


class Pace:
    """Picks the width that promises to finish the running samples soonest.

    It knows how often the drafter is right at each depth, and how much better or worse it does on each sample. Both
    fade, toward hope. So drafts that did not pay are tried again after a while, the later the more they cost.

    A head costs some time even without drafts, to keep its cache. One that keeps losing time rests instead, and
    `plain` is what a step costs then. Other drafters have none.
    """

    def __init__(self, costs: Mapping[int, Cost], host: HostCost, slots: int, plain: Cost | None = None) -> None:
        self._widths, self._host, self.width = sorted(costs), host, max(costs)
        self._device = np.array([costs[width] for width in self._widths], dtype=float).T
        self._drafter = np.zeros(OUTCOMES.shape[2:])
        self._samples, self._recent = np.zeros((2, slots, *OUTCOMES.shape[2:]))
        self._plain, self._credit, self._lapsed = plain, float(CREDIT), np.zeros(slots, dtype=bool)
        self._steps = self._load = self._rest = 0

    @property
    def resting(self) -> bool:
        """Whether steps without prefill leave the head out. The width is then 1."""
        return self._rest > 0

    def admit(self, slot: int, left: int) -> None:
        """It has a new sample, which may need so many tokens."""
        self._samples[slot] = self._recent[slot] = 0
        self._rest *= left <= REST
        self._lapsed[slot] = self.resting

    def observe(self, slots: Sequence[int], drafted: NDArray[np.int32] | int, emitted: NDArray[np.int32]) -> None:
        """Note the tokens that a step gave the samples in `slots`, for so many drafts each."""
        self._recent[slots] += OUTCOMES[drafted, emitted]

    def due(self, samples: int) -> bool:
        """Count a step for so many samples, and say whether to `decide` first."""
        self._steps += samples > 0
        interval = INTERVAL if self.width > 1 else IDLE_INTERVAL
        return samples > 0 and (self._steps >= interval or not self._load / 2 < samples < 2 * self._load)

    def decide(self, slots: Sequence[int], left: Sequence[int], waiting: bool) -> None:
        """`left` is how many tokens each sample may still need, and `waiting` whether others wait to replace them."""
        self._learn()
        if self._lapsed[slots].any():
            self._rest -= min(self._steps, self._rest)
            self.width = 1
        else:
            self._choose(slots, left, waiting)
        self._lapsed[slots] |= self.resting
        self._steps, self._load = 0, len(slots)

    def _learn(self) -> None:
        self._drafter *= MEMORY**self._steps
        self._drafter += self._recent.sum(0) * LARGEST_BATCH / max(self._load, LARGEST_BATCH)
        self._samples *= SAMPLE_MEMORY**self._steps
        self._samples += self._recent
        self._recent.fill(0)

    def _choose(self, slots: Sequence[int], left: Sequence[int], waiting: bool) -> None:
        now, tokens = self._widths.index(self.width), self._tokens(slots)
        gains, costs = tokens / tokens[:, now, None], self._cost(self._device, len(slots), tokens.sum(0))
        gain = gains.mean(0)
        if not waiting:
            # What a step would cost even for one sample is paid until the slowest has finished.
            steps = np.maximum(left, 1) / tokens[:, now]
            last, lasting = (
                (steps / steps.max()) ** STRAGGLING,
                self._cost(self._device, 1, tokens[0])[now] / costs[now],
            )
            gain += lasting * (last @ gains / last.sum() - gain)
        if self._plain:
            saved = 1 / gain[0] - costs[now] / self._cost(self._plain, len(slots), len(slots))
            self._credit = min(max(self._credit + self._steps * saved, 0), MOST_CREDIT)
        gain[now] *= MARGIN
        self.width = self._widths[(gain / costs).argmax()]
        if self.width == 1 and self._credit == 0 and max(left) <= REST:
            self._rest, self._credit = REST, CREDIT

    def _tokens(self, slots: Sequence[int]) -> Floats:
        """What a step of each width should give each sample, [samples, widths]."""
        usual = [HOPE]  # the chance of a draft if those before it are right; each depth is the guess for the next
        for tried, accepted in self._drafter.T.tolist():
            usual.append((accepted + HOPE_WEIGHT * usual[-1]) / (tried + HOPE_WEIGHT))
        chances, own, prior = np.array(usual[1:]), self._samples[slots], DRAFTER_WEIGHT * usual[1]
        ease = (own[:, 1].sum(1) + prior) / (own[:, 0] @ chances + prior)
        reached = np.minimum(ease[:, None] * chances, 1).cumprod(1)
        return 1 + reached @ (np.arange(1, MAX_STEP)[:, None] < self._widths)

    def _cost(self, device: Cost | Floats, samples: int, tokens: int | Floats) -> Floats:
        (fixed, per_sample), host = device, self._host
        return np.maximum(
            fixed + samples * per_sample, host.fixed + samples * host.per_sample + tokens * host.per_token
        )
