import contextlib
import dataclasses
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from megatron_gdp import LLM
from megatron_gdp.models import HuggingFaceTokenizer, build_model, preset
from megatron_gdp.server import Server, ServerOptions
from megatron_gdp.server.frontend import Frontend
from megatron_gdp.server.options import KEY_VARIABLE

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}{{ hint }}"
PATIENCE = 120


class FrontendThread:
    """In place of the HTTP process, which would import PyTorch again for every test. test_process.py runs that."""

    def __init__(self, listener, channel):
        frontend = Frontend(listener.dup(), channel.dup())
        self._done = ThreadPoolExecutor(1).submit(frontend.run)
        self._drain = frontend.drain

    def terminate(self):
        with contextlib.suppress(RuntimeError):
            self._drain()

    def wait(self, timeout=None):
        return self._done.result(PATIENCE) or 0


class Gated(LLM):
    """A test can hold its steps, or make some of them fail inside the engine."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.steps_allowed, self.failures = float("inf"), 0
        admit = self.context.admit

        def failing(*arguments):
            if self.failures:
                self.failures -= 1
                raise RuntimeError("planted")
            return admit(*arguments)

        self.context.admit = failing

    def step(self):
        if self.steps_allowed <= 0:
            time.sleep(0.002)
            return []
        self.steps_allowed -= 1
        return super().step()


class Running:
    def __init__(self, server, llm):
        self.server, self.llm, self.key = server, llm, server.options.key()
        self.port = int(server.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=self.key or "none", max_retries=0)
        ready = threading.Event()
        self.done = ThreadPoolExecutor(1).submit(server.run, llm, "tiny", ready.set)
        self.until(lambda: ready.is_set() or self.done.done() and self.done.result())

    def complete(self, prompt="ab", **options):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt} | options)

    def chat(self, content="ab", **options):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(**{"model": "tiny", "messages": messages} | options)

    def open(self, path, body=None, **headers):
        """Send a request, and leave its connection to the caller."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        headers = {name: value for name, value in (usual | headers).items() if value is not None}
        method = headers.pop("method", "GET" if body is None else "POST")
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def send(self, path, body=None, **headers):
        with contextlib.closing(self.open(path, body, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics").text)
        return {
            " ".join([sample.name.removeprefix("megatron_gdp_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def until_idle(self):
        held = ["admitted_samples", "running", "waiting", "slots_in_use", "pages_in_use"]
        self.until(lambda: not self.llm.has_unfinished() and not any(map(self.metrics().get, held)))

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def tokenizer():
    """With byte fallback, so that random tokens often split a character."""
    definition = (Path(__file__).parents[2] / "fixtures/tokenizer.json").read_text("utf-8")
    return HuggingFaceTokenizer(definition, "</s>", {"chat_template.jinja": TEMPLATE})


@pytest.fixture(scope="session")
def small_model():
    changes = {"hybrid_layer_pattern": "M*", "vocab_size": 270, "init_method_std": 0.1}
    return build_model(dataclasses.replace(preset("tiny"), **changes))


@pytest.fixture(scope="session")
def reference(small_model, tokenizer):
    return LLM(small_model, tokenizer=tokenizer, max_requests=64, max_context=128, prefix_caching=False)


@pytest.fixture(scope="module")
def frontend_in_a_thread():
    with mock.patch("megatron_gdp.server.server._start_frontend", FrontendThread):
        yield


@pytest.fixture(scope="module")
def serving(small_model, tokenizer, frontend_in_a_thread):
    @contextlib.contextmanager
    def serve(engine=None, **options):
        llm = Gated(small_model, **{"tokenizer": tokenizer, "max_requests": 4, "max_context": 128} | (engine or {}))
        with Server(ServerOptions(port=0, **options)) as server:
            running = Running(server, llm)
            try:
                yield running
            finally:
                running.client.close()
                llm.steps_allowed = float("inf")
                server.drain()
                running.done.exception(PATIENCE)

    return serve


@pytest.fixture(scope="module")
def served(serving):
    with serving({"max_requests": 16}) as running:
        yield running
