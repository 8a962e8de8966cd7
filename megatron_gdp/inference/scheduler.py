"""Which samples share the next step. It runs a step ahead of the results, so it never knows what was accepted."""

from collections import deque

from .context import Pools
from .memory import Memory, Reach, Start
from .samples import Sample
from .schedule import PromptRows, Schedule
from .settings import Extras
from .stats import Stats


class Scheduler:
    """Every decoding sample gets up to `width` rows, and prompts take the rest of the budget.

    Slots, pages and rows all go to the oldest first, and the youngest is preempted, so the oldest always gets on.
    """

    def __init__(
        self, pools: Pools, budget: int, width: int, caching: bool, stats: Stats, reach: Reach | None = None
    ) -> None:
        assert pools.slots * width <= budget
        self._budget, self._width, self._stats = budget, width, stats
        self._memory = Memory(pools, caching, stats, reach or Reach())
        self._free = list(reversed(range(pools.slots)))
        self.seated: list[Sample] = []  # those that have a slot, the oldest first
        self.waiting: deque[Sample] = deque()

    def retire(self) -> None:
        """A slot is free once its last step is launched: the device runs the next admission after that step."""
        for sample in [one for one in self.seated if one.closed or one.length + one.awaited >= one.request.limit]:
            self._memory.stop(sample)
            self._free.append(sample.slot)
            self.seated.remove(sample)

    def schedule(self, width: int | None = None) -> Schedule:
        """Call `retire` first."""
        while self._free and self.waiting:
            sample = self.waiting.popleft()
            if not sample.closed:
                sample.slot = self._free.pop()
                self.seated.append(sample)
        step = Schedule(width=width or self._width)
        self._decode(step)
        step.decoding = len(step.samples)
        if len(step.samples) < len(self.seated):
            self._start(step)
            self._prefill(step)
        for sample in step.samples:
            if sample.request.extras is not Extras.NONE and sample.request.extras is not step.extras:
                step.extras |= sample.request.extras
        self._stats.queued_steps += len(self.waiting)
        return step

    def flush_cache(self) -> None:
        """Empty the prefix cache, and keep out of it whatever the samples that have started go on to compute."""
        for sample in self.seated:
            self._memory.revoke(sample)
        self._memory.cache.clear()

    def stop_all(self) -> None:
        """Forget everything that is on the device. No step may be under way."""
        for sample in self.seated:
            if sample.started:
                self._preempt(sample)
        self.flush_cache()

    def measure(self) -> None:
        """Bring the present of the stats up to date."""
        self.retire()
        stats, memory = self._stats, self._memory
        stats.slots_in_use, stats.running = len(self.seated), sum(sample.started for sample in self.seated)
        stats.waiting = len(self.seated) - stats.running + sum(not sample.closed for sample in self.waiting)
        stats.pages_in_use, stats.cached_pages = memory.pool.in_use, memory.pool.kept
        stats.cached_snapshots = memory.cache.snapshots

    def _decode(self, step: Schedule) -> None:
        width, ahead = self._width, self._memory.reach.tokens
        for sample in self.seated:
            if sample.decoding:
                longest = sample.length + (sample.awaited + 1) * width + ahead  # if every draft is accepted
                if longest <= sample.room or self._make_room(sample, longest, step):
                    sample.awaited += 1
                    step.samples.append(sample)
                    step.entries.append((sample.slot, step.width))

    def _make_room(self, sample: Sample, length: int, step: Schedule) -> bool:
        while sample.started and not self._memory.grow(sample, length, step):
            self._preempt(next(youngest for youngest in reversed(self.seated) if youngest.started))
            self._stats.preemptions += 1
        return sample.started

    def _preempt(self, sample: Sample) -> None:
        self._memory.stop(sample)
        sample.preempted = True

    def _start(self, step: Schedule) -> None:
        """Start samples until there is enough prefill to fill the step."""
        spare, headroom = self._budget - len(step.entries) * step.width, 0
        unstarted = []
        for sample in self.seated:
            if sample.started:
                headroom += sample.room < sample.request.limit  # a page for each that will grow, against thrashing
                spare -= 0 if sample.decoding else _cut(sample) - sample.position
            else:
                unstarted.append(sample)
        for sample in unstarted:
            if spare <= 0 or (outcome := self._memory.start(sample, headroom, step)) is Start.NO_ROOM:
                break
            if outcome is Start.DONE:
                headroom += sample.room < sample.request.limit
                spare -= _cut(sample) - sample.position
        self._stats.queued_steps += len(unstarted) - len(step.admissions)

    def _prefill(self, step: Schedule) -> None:
        prefilling = [sample for sample in self.seated if sample.started and not sample.decoding]
        stuck = not step.entries and all(_cut(sample) == sample.position for sample in prefilling)
        row = len(step.entries) * step.width
        for sample in prefilling:
            request, position = sample.request, sample.position
            if _cut(sample) == position and (stuck or not any(other.fresh for other in reversed(request.samples))):
                request.leader = None
            rows = min(_cut(sample) - position, self._budget - row)
            if not rows:
                continue
            sample.position += rows
            if sample.position == sample.length:
                sample.decoding, sample.awaited = True, 1
            if (scored := min(sample.position, len(request.prompt) - 1)) > request.scored:
                step.prompt_rows.append(PromptRows(request, position, slice(row, row + scored - position)))
                request.scored = scored
            self._memory.publish(sample, step)
            step.samples.append(sample)
            step.entries.append((sample.slot, rows))
            step.has_prefill = True
            self._stats.prefilled_tokens += rows
            row += rows


def _cut(sample: Sample) -> int:
    """Where its prefill must next end a step, since its state there is to be copied."""
    stop = sample.claim.next_stop if sample.claim else None
    return stop or sample.length - (sample.request.leader is sample)
