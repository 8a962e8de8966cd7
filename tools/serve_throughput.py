"""Tokens a second through `megatron-gdp serve`'s HTTP, against `LLM.generate` on the same engine."""

import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import tyro

from megatron_gdp.server import Server, ServerOptions

TARGET = 0.9
type Result = tuple[float, list[list[int]]]  # seconds, and each request's tokens


async def _post(url: str, body: dict[str, Any]) -> bytes:
    address, content = urlsplit(url), json.dumps(body)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    answer = await reader.read()
    writer.close()
    return answer


def _tokens(answer: bytes) -> list[int]:
    """The server never cuts an event between HTTP's chunks, so their lengths are on lines of their own."""
    if not answer.startswith(b"HTTP/1.1 200") or b'{"error"' in answer:
        raise RuntimeError(answer[-300:])
    events = [json.loads(line.removeprefix(b"data: ")) for line in answer.splitlines() if b'"choices"' in line]
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def request_all(url: str, bodies: list[dict[str, Any]]) -> Result:
    """The clients, which run in a process of their own and parse after the clock has stopped."""

    async def together() -> list[bytes]:
        return await asyncio.gather(*(_post(url, body) for body in bodies))

    start = time.perf_counter()
    answers = asyncio.run(together())
    return time.perf_counter() - start, [_tokens(answer) for answer in answers]


def compare(server: Server, llm: Any, batches: list[list[dict[str, Any]]], rounds: int) -> bool:
    from megatron_gdp import SamplingParams

    def generate(batch: list[dict[str, Any]]) -> Result:
        params = [SamplingParams(**{name: one[name] for name in one if name != "prompt"}) for one in batch]
        start = time.perf_counter()
        done = llm.generate([one["prompt"] for one in batch], params)
        return time.perf_counter() - start, [one.token_ids for one in done]

    def measure(run: Any, batch: list[dict[str, Any]]) -> Result:
        """Requests that arrive one by one meet other shapes of step, and a shape's first step captures a graph."""
        for _ in range(2):
            run([one | {"max_tokens": min(one["max_tokens"], 24)} for one in batch])
        results = [run(batch) for _ in range(rounds)]
        return statistics.median(seconds for seconds, _ in results), results[-1][1]

    def report() -> bool:
        passed = True
        try:
            ready.get()
            for batch, (direct, wanted) in zip(batches, baselines, strict=True):
                for stream in (True, False):
                    seconds, got = measure(partial(through_http, stream=stream), batch)
                    count, way = sum(map(len, wanted)), "streamed" if stream else "whole"
                    rates = f"{count / direct:16,.0f}{count / seconds:14,.0f}{direct / seconds:8.3f}"
                    print(f"{len(batch):8}{way:>10}{rates}{'same' if got == wanted else 'DIFFER':>8}", flush=True)
                    passed &= got == wanted and direct / seconds >= TARGET
        finally:
            server.drain()
        return passed

    def through_http(batch: list[dict[str, Any]], stream: bool) -> Result:
        bodies = [one | {"stream": stream, "return_token_ids": True} for one in batch]
        return clients.submit(request_all, server.url, bodies).result()

    baselines, ready = [measure(generate, batch) for batch in batches], SimpleQueue[None]()
    print(f"{'requests':>8}{'answers':>10}{'generate, tok/s':>16}{'HTTP, tok/s':>14}{'ratio':>8}{'tokens':>8}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients, ThreadPoolExecutor(1) as thread:
        passed = thread.submit(report)
        try:
            server.run(llm, "model", lambda: ready.put(None))
        finally:
            ready.put(None)
            server.close()
        return passed.result()


def workload(requests: int, prompt_tokens: int, tokens: int, vocab_size: int) -> list[dict[str, Any]]:
    prompts = [random.Random(seed).choices(range(vocab_size), k=prompt_tokens) for seed in range(requests)]
    return [{"prompt": ids, "max_tokens": tokens, "seed": seed, "ignore_eos": True} for seed, ids in enumerate(prompts)]


def main(
    preset: str = "800m", requests: tuple[int, ...] = (64,), prompt_tokens: int = 32, tokens: int = 512, rounds: int = 3
) -> int:
    """Time requests that all start at once, on random weights. Exits with 1 if tokens differ or a ratio is below 0.9.

    Args:
        preset: The model: tiny or 800m.
        requests: How many, each on its own connection. Several numbers give several rows.
        prompt_tokens: Tokens in each prompt.
        tokens: Tokens to generate after each.
        rounds: Timed runs of each way, of which the median counts.
    """
    with Server(ServerOptions(port=0, log_requests=False)) as server:
        from megatron_gdp import LLM

        limits = {"max_requests": max(requests), "max_context": prompt_tokens + tokens}
        llm = LLM.from_preset(preset, prefix_caching=False, **limits)
        print(f"{preset} on {llm.context.device}: {tokens} tokens after each prompt of {prompt_tokens}")
        batches = [workload(count, prompt_tokens, tokens, llm.context.vocab_size) for count in requests]
        return int(not compare(server, llm, batches, rounds))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
