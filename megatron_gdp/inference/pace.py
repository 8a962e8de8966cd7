"""How many drafts a step verifies. Counts of accepted drafts decide, and never a clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.batch import MAX_STEP

type Floats = NDArray[np.float64]

# Steps between decisions: during a large batch's trial, after a change, and once they keep agreeing or learn nothing.
SHORTEST_INTERVAL, INTERVAL, LONGEST_INTERVAL = 2, 4, 16
MEMORY, SAMPLE_MEMORY = 0.99, 0.97  # what a step leaves of the evidence on the drafter, and on one sample
LARGEST_BATCH = 4  # the most samples that a step counts as for the drafter, so that a large batch is forgotten too
HOPE = 0.8  # the acceptance of a drafter of which nothing is known
HOPE_WEIGHT, DRAFTER_WEIGHT = 1, 4  # in drafts: of that hope for a drafter, and of the drafter's record for a sample
STRAGGLING = 8  # a sample's chance to be the last grows as this power of the steps that it still needs
BAD_LUCK = 0.12  # the last of n samples gets fewer drafts accepted than its record promises, by this power of n
MARGIN = 1.03  # by which another width must promise to be faster
TRIAL = 16  # first drafts of a head that are verified, at the start and after a rest, before drafting may stop
PROBING = 0.005  # of a step without drafts, saved up until it pays for one with a draft
CHEAPEST_PROBE = 0.25  # of a step, since changing the width keeps the host busy too
MOST_CREDIT = 32  # in plain steps: how much of what a head has saved it may lose again before it rests
PROMISE = 1.25  # a head does not rest if it would speed up the average sample by this much
REST = 512  # steps
LONGEST_LAPSE = 1024  # the most tokens that a sample may still need in a rest, after which it gets no drafts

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
    drafting: float = 1  # the factor for a step with drafts


def widths(max_width: int) -> list[int]:
    """Rows of a decoding sample. Each has graphs of its own, so they are few."""
    return [*(1 << power for power in range((max_width - 1).bit_length())), max_width]


class Pace:
    """Picks the width that promises to finish the running samples soonest.

    It knows how often the drafter is right at each depth, and how much better or worse it does on each sample. Both
    fade, toward hope. Drafts that did not pay are tried again after a while, the later the more they cost.

    A head takes time even at width 1, to keep its cache. So one that has saved nothing is set `resting`: steps without
    prefill leave it out, and cost `plain`. Their samples have lapsed, and the width is 1 until the last of them ends.
    """

    def __init__(self, costs: Mapping[int, Cost], host: HostCost, slots: int, plain: Cost | None = None) -> None:
        self._widths, self._host, self.width = sorted(costs), host, max(costs)
        self._fixed, self._per_sample = np.array([costs[width] for width in self._widths], dtype=float).T
        self._host_factors = np.where(np.array(self._widths) > 1, host.drafting, 1)
        self._verified = (np.arange(1, MAX_STEP)[:, None] < self._widths).astype(float)  # [depths, widths]
        self._drafter = np.zeros(OUTCOMES.shape[2:])
        self._samples, self._recent = np.zeros((2, slots, *OUTCOMES.shape[2:]))
        self._steps, self._load, self._interval, self._idle, self._trial = 0, 0, INTERVAL, 0, TRIAL if plain else 1
        self._plain, self._credit, self._lapsed = plain, 0.0, np.zeros(slots, dtype=bool)
        self.resting, self._rest = False, 0

    def admit(self, slot: int, left: int) -> None:
        """It has a new sample, which may need so many tokens."""
        self._samples[slot] = self._recent[slot] = 0
        self.resting &= self._rest > 0 and left <= LONGEST_LAPSE
        self._lapsed[slot] = self.resting

    def observe(self, slots: Sequence[int], drafted: NDArray[np.int32] | int, emitted: NDArray[np.int32]) -> None:
        """Note the tokens that a step gave the samples in `slots`, for so many drafts each."""
        self._recent[np.asarray(slots, dtype=int)] += OUTCOMES[drafted, emitted]

    def due(self, samples: int) -> bool:
        """Count a step for so many samples, and say whether to `decide` first."""
        if self.resting:
            self._rest -= samples > 0
            return False
        self._steps += samples > 0
        return samples > 0 and (self._steps >= self._interval or not self._load / 2 < samples < 2 * self._load)

    def decide(self, slots: Sequence[int], left: Sequence[int], waiting: bool) -> None:
        """`left` is how many tokens each sample may still need, and `waiting` whether others wait to replace them."""
        seated, before = np.asarray(slots), self.width
        if not self._lapsed[seated].any():
            self._learn()
            self._choose(seated, left, waiting)
        self._lapsed[seated] |= self.resting
        if self.width == 1:
            self._interval = LONGEST_INTERVAL
        elif self._brief_trial(len(slots)):
            self._interval = SHORTEST_INTERVAL
        else:
            self._interval = min(max(2 * self._steps * (self.width == before), INTERVAL), LONGEST_INTERVAL)
        self._steps, self._load = 0, len(slots)

    def _brief_trial(self, samples: int) -> bool:
        """So many samples show in a step or two, with a draft each, whether there is anything to gain."""
        return self._trial > 0 and samples >= TRIAL

    def _learn(self) -> None:
        recent = self._recent.sum(0)
        self._trial -= int(recent[0, 0])
        self._drafter *= MEMORY**self._steps
        self._drafter += recent * (LARGEST_BATCH / max(self._load, LARGEST_BATCH))
        self._samples *= SAMPLE_MEMORY**self._steps
        self._samples += self._recent
        self._recent.fill(0)

    def _choose(self, slots: NDArray[np.int64], left: Sequence[int], waiting: bool) -> None:
        now, tokens, count = self._widths.index(self.width), self._tokens(slots), len(slots)
        gains, costs = (tokens / tokens[:, now, None]).mean(0), self._costs(count, tokens.sum(0))
        speeds = gains / costs
        promising = speeds.max() >= PROMISE * speeds[0]
        if count > 1 and not waiting:
            # What a step would cost even for one sample is paid until the slowest has finished.
            steps = np.maximum(left, 1) / tokens[:, now]
            last, lasting = (steps / steps.max()) ** STRAGGLING, self._costs(1, tokens[0])[now] / costs[now]
            slowest = 1 + (last @ tokens / last.sum() - 1) * count**-BAD_LUCK
            gains += lasting * (slowest / slowest[now] - gains)
        self.width = self._fastest(gains / costs, costs, now, count)
        if self._plain:
            plain = max(self._plain.fixed + count * self._plain.per_sample, self._host_cost(count, count))
            saved = self._steps * (1 / gains[0] - costs[now] / plain)
            self._credit = min(max(self._credit + saved, 0), MOST_CREDIT)
            if self._credit == 0 and self.width == 1 and not promising and max(left) <= LONGEST_LAPSE:
                self.resting, self._rest, self._trial = True, REST, TRIAL
                self._drafter.fill(0)

    def _fastest(self, speeds: Floats, costs: Floats, now: int, samples: int) -> int:
        """The best width, among those with drafts if a trial is due."""
        self._idle = self._idle + self._steps if self.width == 1 else 0
        if self._idle * PROBING > max(costs[:2][-1] / costs[0] - 1, CHEAPEST_PROBE):
            self._trial = max(self._trial, 1)
        speeds[now] *= MARGIN
        if self._trial > 0:
            speeds[0] = 0
        return self._widths[speeds[: 2 if self._brief_trial(samples) else None].argmax()]

    def _tokens(self, slots: NDArray[np.int64]) -> Floats:
        """What a step of each width should give each sample, [samples, widths]."""
        usual = [HOPE]  # the chance of a draft if those before it are right; each depth is the guess for the next
        for tried, accepted in self._drafter.T.tolist():
            usual.append((accepted + HOPE_WEIGHT * usual[-1]) / (tried + HOPE_WEIGHT))
        chances, own, prior = np.array(usual[1:]), self._samples[slots], DRAFTER_WEIGHT * usual[1]
        ease = (own[:, 1].sum(1) + prior) / (own[:, 0] @ chances + prior)
        reached = np.minimum(ease[:, None] * chances, 1).cumprod(1)
        return 1 + reached @ self._verified

    def _costs(self, samples: int, tokens: Floats) -> Floats:
        device = self._fixed + samples * self._per_sample
        return np.maximum(device, self._host_cost(samples, tokens) * self._host_factors)

    def _host_cost[Count: (float, Floats)](self, samples: int, tokens: Count) -> Count:
        return self._host.fixed + samples * self._host.per_sample + tokens * self._host.per_token
