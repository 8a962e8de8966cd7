"""The loop that joins scheduler, context and runner. It launches each step before reading the one before."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..models import GDPModel
from ..ops.sequences import Result
from .context import DynamicInferenceContext
from .drafters import Drafter
from .request import Request
from .runner import GraphRunner
from .scheduler import Scheduler
from .transfer import Download


@dataclass
class Stats:
    """Counts since the engine was made."""

    steps: int = 0
    request_steps: int = 0  # one for each request in each step that gave it a token
    drafted_tokens: int = 0  # drafts that were verified
    accepted_tokens: int = 0  # drafts that each saved their request a step

    @property
    def generated_tokens(self) -> int:
        return self.request_steps + self.accepted_tokens

    @property
    def accepted_per_step(self) -> float:
        return self.accepted_tokens / max(self.request_steps, 1)


class Engine:
    def __init__(
        self, model: GDPModel, context: DynamicInferenceContext, drafter: Drafter | None, budget: int, graphs: bool
    ) -> None:
        self.context = context
        self.runner = GraphRunner(model, context, drafter, budget, graphs)
        self.stats = Stats()
        self._budget = budget
        self._reset()

    def _reset(self) -> None:
        self._under_way: tuple[list[Request], Download] | None = None
        self._scheduler = Scheduler(self.context.max_requests, self._budget, self.context.max_step)

    def add(self, requests: Iterable[Request]) -> None:
        self.runner.follow_weights()
        self._scheduler.waiting.extend(requests)

    def step(self) -> bool:
        """Launch a step and deliver the one before it. False if there was neither. An exception drops all requests."""
        try:
            previous, self._under_way = self._under_way, self._launch()
            if previous is not None:
                self._deliver(*previous)
        except BaseException:
            # The device needs no repair: a slot's next admission overrides whatever was left in it.
            self._reset()
            raise
        return previous is not None or self._under_way is not None

    def _launch(self) -> tuple[list[Request], Download] | None:
        step = self._scheduler.schedule()
        if not step.entries:
            return None
        for slot, request in step.admitted:
            self.context.admit(slot, request.prompt, request.max_tokens, request.seed, request.params)
        self.stats.steps += 1
        return step.requests, self.runner.launch(step.entries, step.has_prefill)

    def _deliver(self, requests: list[Request], download: Download) -> None:
        results, stats = download.wait().numpy()[: len(requests)], self.stats
        tokens, logprobs = Result.TOKENS, Result.TOKENS + self.context.max_step
        for request, emitted, drafted, token_ids, values in zip(
            requests,
            results[:, Result.EMITTED].tolist(),
            results[:, Result.DRAFTED].tolist(),
            results[:, tokens:logprobs].tolist(),
            results.view(np.float32)[:, logprobs:].tolist(),
            strict=True,
        ):
            if emitted and not request.closed:
                request.awaited -= 1
                stats.request_steps += 1
                stats.drafted_tokens += drafted
                stats.accepted_tokens += request.receive(token_ids[:emitted], values) - 1
