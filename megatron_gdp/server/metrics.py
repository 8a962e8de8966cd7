"""Prometheus metrics: the engine's counters, and what HTTP adds to them."""

import dataclasses
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .link import Link

PREFIX = "megatron_gdp"
GAUGES = {"running", "waiting", "slots_in_use", "pages_in_use", "cached_pages", "cached_snapshots", "draft_budget"}
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._registry = registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        self.responses, self.generations = (
            prometheus_client.Counter(f"{PREFIX}_{name}", meaning, [label], registry=registry)
            for name, meaning, label in [
                ("http_responses", "Responses of any path.", "status"),
                ("generations", "Admitted requests, by how they ended.", "outcome"),
            ]
        )
        self.first_token, self.duration = (
            prometheus_client.Histogram(f"{PREFIX}_{name}", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in [
                ("time_to_first_token_seconds", "From admission to the first token."),
                ("generation_seconds", "From admission to the end of a complete answer."),
            ]
        )

    def collect(self) -> Iterator[Metric]:
        link = self._link
        yield GaugeMetricFamily(f"{PREFIX}_admitted_samples", "Samples that run or wait.", link.samples)
        yield GaugeMetricFamily(f"{PREFIX}_sample_capacity", "The most that are admitted.", link.capacity)
        for name, value in (dataclasses.asdict(link.stats) | {"generated_tokens": link.stats.generated_tokens}).items():
            if isinstance(value, int):
                family = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
                yield family(f"{PREFIX}_{name}", f"LLM.stats.{name}", value)

    def response(self) -> Response:
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def watch(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.responses.labels(message["status"]).inc()
                await send(message)

            await app(scope, receive, watch)

        return counted
