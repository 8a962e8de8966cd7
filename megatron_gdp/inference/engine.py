"""The loop that joins scheduler, context and runner. It launches each step before reading the one before."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..models import GDPModel
from ..ops.sequences import Result
from . import scoring
from .context import DynamicInferenceContext
from .costs import HOST, step_costs
from .pace import Pace
from .results import decode_step
from .runner import GraphRunner
from .samples import Request, Sample
from .schedule import Schedule
from .scheduler import Scheduler
from .settings import Extras
from .speculation import Speculation
from .stats import Stats
from .transfer import Download
from .weights import WeightWatch


class Flight(NamedTuple):
    """A launched step, and the copies that will bring what it gave."""

    step: Schedule
    fingerprint: Download | None
    results: Download
    width: int  # of the results
    prompt_logprobs: list[Download]


class Engine:
    def __init__(
        self,
        model: GDPModel,
        context: DynamicInferenceContext,
        speculation: Speculation,
        budget: int,
        graphs: bool,
        caching: bool,
    ) -> None:
        self._model, self._context, self._budget, self._graphs = model, context, budget, graphs
        self._speculation, self._learned = speculation, speculation.learned
        self._pace = None
        if speculation.adaptive:
            plain = step_costs(model, context, Speculation())[1] if self._learned else None
            self._pace = Pace(step_costs(model, context, speculation), HOST, context.max_requests, plain)
        self._caching = caching and (context.pools.snapshots > 0 or not context.recurrent)
        self._runner: GraphRunner | None = self._new_runner()
        self._stats = Stats()
        self.weights = WeightWatch(model)
        self._reset()

    def _reset(self) -> None:
        context = self._context
        reach = self._speculation.reach(context.max_step - 1)
        self._flights: list[Flight] = []  # one between steps, and two within one
        self._scheduler = Scheduler(context.pools, self._budget, context.max_step, self._caching, self._stats, reach)

    @property
    def _width(self) -> int:
        return self._pace.width if self._pace else self._context.max_step

    @property
    def stats(self) -> Stats:
        self._scheduler.measure()
        self._stats.draft_budget = self._width - 1
        return copy.copy(self._stats)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if self._learned and request.params.temperature:
                request.extras |= Extras.NOISE
            self._scheduler.waiting.extend(request.samples)

    def step(self) -> bool:
        """Launch a step and deliver the one before it. False if there was neither. An exception aborts all requests."""
        if self._runner is None and not any(self._live()):
            return False
        runner = self.reclaim()
        with self._aborting_on_failure():
            self._scheduler.retire()
            if not self._scheduler.seated and self._flights and all(s.closed for s in self._flights[0].step.samples):
                self._deliver()
            under_way = bool(self._flights)
            # With no step to overlap, waiting for the fingerprint costs nothing, and no step is wasted on a stale hit.
            if not under_way and self._caching and any(sample.request.cacheable for sample in self._live()):
                self._check_weights(self.weights.read())
            self._launch(runner, self._schedule())
            if under_way:
                self._deliver()
        return under_way or bool(self._flights)

    def release(self) -> None:
        """Give back all device memory. Unfinished requests will resume from their tokens."""
        if self._runner is None:
            return
        with self._aborting_on_failure():
            if self._flights:
                self._deliver()
            self._scheduler.retire()
            self._scheduler.stop_all()
        self._runner = None
        self._context.release()
        if self._context.device.type == "cuda":
            torch.cuda.empty_cache()

    def reclaim(self) -> GraphRunner:
        if self._runner is None:
            try:
                self._context.allocate()
                self._runner = self._new_runner()
            except BaseException:
                self._context.release()
                raise
        return self._runner

    @torch.inference_mode(False)
    def _new_runner(self) -> GraphRunner:
        return GraphRunner(self._model, self._context, self._speculation, self._budget, self._graphs)

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The device needs no repair: a slot's next admission overrides whatever was left in it.
            requests = dict.fromkeys(sample.request for sample in self._live())
            self._reset()
            for request in requests:
                request.abort()
            raise

    def _live(self) -> Iterator[Sample]:
        groups = [*(flight.step.samples for flight in self._flights), self._scheduler.seated, self._scheduler.waiting]
        return (sample for group in groups for sample in group if not sample.closed)

    def _schedule(self) -> Schedule:
        pace, scheduler = self._pace, self._scheduler
        if pace is None:
            return scheduler.schedule()
        if pace.due(len(scheduler.seated)):
            left = [sample.request.limit - sample.length for sample in scheduler.seated]
            pace.decide([sample.slot for sample in scheduler.seated], left, bool(scheduler.waiting))
        step = scheduler.schedule(pace.width)
        for admission in step.admissions:
            pace.admit(admission.slot, admission.limit - len(admission.tokens))
        if pace.resting and not step.has_prefill:  # a prompt's pages may serve later samples, which draft
            step.extras |= Extras.RESTING
        # It takes rows from the slowest samples, which pays only while others wait to replace the fast ones.
        if scheduler.waiting and self._learned and self._learned.rates:
            step.extras |= Extras.SHARING
        return step

    def _launch(self, runner: GraphRunner, step: Schedule) -> None:
        context = self._context
        context.admit(step.admissions)
        context.assign_pages(step.new_pages)
        context.copy_pages(step.page_copies)
        context.copy_states(step.state_copies)
        if not step.entries:
            return
        if step.has_prefill and self.weights.moved():
            runner.drop_graphs()
        fingerprint = self.weights.read() if step.uses_cache else None
        table, width, hidden = runner.launch(step.entries, step.has_prefill, step.extras, step.width)
        results, prompt_logprobs = Download(table), []
        for request, position, rows in step.prompt_rows:
            targets = request.prompt[position + 1 : position + 1 + rows.stop - rows.start]
            prompt_logprobs.append(Download(scoring.row_logprobs(self._model, hidden[rows], targets, request.params)))
        context.copy_states([(slot, row) for row, slot in step.snapshots.items()])
        self._flights.append(Flight(step, fingerprint, results, width, prompt_logprobs))
        self._stats.steps += 1

    def _deliver(self) -> None:
        (step, fingerprint, results, width, prompt_logprobs), stats = self._flights[0], self._stats
        self._check_weights(fingerprint)
        for (request, position, _), table in zip(step.prompt_rows, prompt_logprobs, strict=True):
            assert request.logprobs is not None
            request.logprobs.receive(position, table.wait())
        values = results.wait()
        picked = decode_step(values, len(step.samples), width)
        if self._pace and step.width > 1:
            rows = values.numpy()[: step.decoding]
            # A head lacks drafts only if it was not asked for them. Another drafter has then failed.
            drafted = rows[:, Result.DRAFTED] if self._learned else step.width - 1
            self._pace.observe([slot for slot, _ in step.entries[: step.decoding]], drafted, rows[:, Result.EMITTED])
        for sample, picks in zip(step.samples, picked, strict=True):
            if picks.token_ids and not sample.closed:
                stats.request_steps += 1
                stats.drafted_tokens += picks.drafted
                stats.accepted_tokens += sample.receive(picks) - 1
        del self._flights[0]

    def _check_weights(self, fingerprint: Download | None) -> None:
        """Every step that uses the cache is launched on trust, and its fingerprint is read before its results."""
        if not self.weights.changed(fingerprint):
            return
        self._stats.weight_updates += 1
        self._scheduler.flush_cache()
        begun = dict.fromkeys(sample.request for sample in self._live() if sample.started or sample.awaited)
        for request in reversed(begun):
            if request.cacheable and not any(output.token_ids for output in request.outputs):
                # It may have had a stale hit. Without the cache this happens only once, however often weights change.
                request.close()
                request.cacheable = False
                request.begin()
                self._scheduler.waiting.extendleft(reversed(request.samples))
