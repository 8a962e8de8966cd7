"""Which requests share the next step. It runs a step ahead of the results, so it never knows what was accepted."""

from collections import deque
from dataclasses import dataclass, field

from .request import Request


@dataclass
class Step:
    """`entries` holds (slot, rows) for each of `requests`. `admitted` lists the (slot, request) that start here."""

    requests: list[Request] = field(default_factory=list)
    entries: list[tuple[int, int]] = field(default_factory=list)
    admitted: list[tuple[int, Request]] = field(default_factory=list)
    has_prefill: bool = False


class Scheduler:
    """Every decoding request gets `width` rows. Prompts take the rest of the budget in order of arrival."""

    def __init__(self, slots: int, budget: int, width: int) -> None:
        assert slots * width <= budget
        self._budget, self._width = budget, width
        self._free = list(reversed(range(slots)))
        self._running: dict[int, Request] = {}
        self.waiting: deque[Request] = deque()

    def schedule(self) -> Step:
        step = Step()
        prefilling = []
        for slot, request in list(self._running.items()):
            # A slot is free once its last step is launched: the device runs the next admission after that step.
            if request.closed or request.emitted + request.awaited >= request.max_tokens:
                del self._running[slot]
                self._free.append(slot)
            elif request.unscheduled:
                prefilling.append((slot, request))
            else:
                request.awaited += 1
                step.requests.append(request)
                step.entries.append((slot, self._width))

        budget = self._budget - len(step.entries) * self._width
        assert len(prefilling) <= 1, "only the last prompt of a step is cut"
        for slot, request in prefilling:
            budget -= _prefill(step, slot, request, budget)
        while budget and self._free and self.waiting:
            request = self.waiting.popleft()
            if not request.closed:
                slot = self._free.pop()
                self._running[slot] = request
                step.admitted.append((slot, request))
                budget -= _prefill(step, slot, request, budget)
        return step


def _prefill(step: Step, slot: int, request: Request, budget: int) -> int:
    rows = min(request.unscheduled, budget)
    request.unscheduled -= rows
    request.awaited += not request.unscheduled
    step.requests.append(request)
    step.entries.append((slot, rows))
    step.has_prefill = True
    return rows
