"""Tokens a second through `megatron-gdp serve`'s HTTP, against `LLM.generate` on the same engine."""

import contextlib
import json
import multiprocessing
import random
import selectors
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import tyro

from megatron_gdp.server import Server, ServerOptions

TARGET = 0.9
type Batch = list[dict[str, Any]]
type Result = tuple[float, list[list[int]]]  # seconds, and each request's tokens
type Ways = dict[str, Callable[[Batch], Result]]


def _tokens(answer: bytes) -> list[int]:
    """The server never cuts an event between HTTP's chunks, so their lengths are on lines of their own."""
    if not answer.startswith(b"HTTP/1.1 200") or b'{"error"' in answer:
        raise RuntimeError(answer[-300:])
    events = [json.loads(line.removeprefix(b"data: ")) for line in answer.splitlines() if b'"choices"' in line]
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def request_all(url: str, bodies: Batch) -> Result:
    """The clients. They encode before the clock starts and parse after it stops, so that only the server is timed."""
    address = urlsplit(url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    head += "Content-Type: application/json\r\nContent-Length: "
    requests = [f"{head}{len(content)}\r\n\r\n{content}".encode() for content in map(json.dumps, bodies)]
    answers = [bytearray() for _ in bodies]
    with contextlib.ExitStack() as stack:
        selector, start = stack.enter_context(selectors.DefaultSelector()), time.perf_counter()
        for request, answer in zip(requests, answers, strict=True):
            connection = stack.enter_context(socket.socket())
            connection.connect((address.hostname, address.port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, answer))
        while selector.get_map():
            for key, _ in selector.select():
                connection, answer = key.data
                answer += (part := connection.recv(1 << 16))
                if not part:
                    selector.unregister(connection)
        seconds = time.perf_counter() - start
    return seconds, [_tokens(answer) for answer in answers]


@contextlib.contextmanager
def serving(server: Server, llm: Any) -> Iterator[Ways]:
    """The ways to run a batch. An idle server leaves its engine alone, so they can take turns."""
    from megatron_gdp import SamplingParams

    def generate(batch: Batch) -> Result:
        params = [SamplingParams(**{name: one[name] for name in one if name != "prompt"}) for one in batch]
        start = time.perf_counter()
        done = llm.generate([one["prompt"] for one in batch], params)
        return time.perf_counter() - start, [one.token_ids for one in done]

    def through_http(stream: bool, batch: Batch) -> Result:
        bodies = [one | {"stream": stream, "return_token_ids": True} for one in batch]
        return clients.submit(request_all, server.url, bodies).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients, ThreadPoolExecutor(1) as thread:
        ready = threading.Event()
        running = thread.submit(server.run, llm, "model", ready.set)
        try:
            while not (ready.wait(0.1) or running.done()):
                pass
            yield {"generate": generate, "streamed": partial(through_http, True), "whole": partial(through_http, False)}
        finally:
            server.drain()
            running.result()


def _sizes(largest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ..., which are as close as the sizes that the engine pads its steps to."""
    return sorted({min(size << shift >> 1, largest) for size in (2, 3) for shift in range(largest.bit_length() + 1)})


def warm_up(ways: Ways, batch: Batch) -> None:
    """Requests that arrive one by one can meet any shape of step, and a shape's first step captures a graph."""
    for count in _sizes(len(batch)):
        for length in _sizes(len(batch[0]["prompt"])):
            ways["generate"]([one | {"prompt": one["prompt"][:length], "max_tokens": 2} for one in batch[:count]])
    for run in ways.values():
        run([one | {"max_tokens": 2} for one in batch])


def compare(ways: Ways, batch: Batch, rounds: int) -> bool:
    """Prints a row for each way through HTTP."""
    results = [{name: run(batch) for name, run in ways.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(result[name][0] for result in results) for name in ways}
    direct, wanted, passed = seconds.pop("generate"), results[0]["generate"][1], True
    for name, taken in seconds.items():
        count, same = sum(map(len, wanted)), all(result[name][1] == wanted for result in results)
        rates = f"{count / direct:16,.0f}{count / taken:14,.0f}{direct / taken:8.3f}"
        print(f"{len(batch):8}{name:>10}{rates}{'same' if same else 'DIFFER':>8}", flush=True)
        passed &= same and direct / taken >= TARGET
    return passed


def workload(requests: int, prompt_tokens: int, tokens: int, vocab_size: int) -> Batch:
    prompts = [random.Random(seed).choices(range(vocab_size), k=prompt_tokens) for seed in range(requests)]
    return [{"prompt": ids, "max_tokens": tokens, "seed": seed, "ignore_eos": True} for seed, ids in enumerate(prompts)]


def main(
    preset: str = "800m", requests: tuple[int, ...] = (64,), prompt_tokens: int = 32, tokens: int = 512, rounds: int = 3
) -> int:
    """Time requests that all start at once, on random weights. Exits with 1 if tokens differ or a ratio is below 0.9.

    Args:
        preset: The model: tiny or 800m.
        requests: How many, each on a new connection. Several numbers give several rows.
        prompt_tokens: Tokens in each prompt.
        tokens: Tokens to generate after each.
        rounds: Timed runs of each way, in turn, of which the median counts.
    """
    with Server(ServerOptions(port=0, log_requests=False)) as server:
        from megatron_gdp import LLM

        limits = {"max_requests": max(requests), "max_context": prompt_tokens + tokens}
        llm = LLM.from_preset(preset, **limits)
        print(f"{preset} on {llm.context.device}: {tokens} tokens after each prompt of {prompt_tokens}")
        batches = [workload(count, prompt_tokens, tokens, llm.context.vocab_size) for count in requests]
        with serving(server, llm) as ways:
            warm_up(ways, max(batches, key=len))
            print(f"{'requests':>8}{'answers':>10}{'generate, tok/s':>16}{'HTTP, tok/s':>14}{'ratio':>8}{'tokens':>8}")
            passed = [compare(ways, batch, rounds) for batch in batches]
        return int(not all(passed))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
