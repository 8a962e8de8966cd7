"""Many clients, some that leave, a full queue, failures and the end."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.server import EngineFailure

REQUESTS = int(os.environ.get("SERVER_TEST_REQUESTS", 96))
ENDLESS = {"max_tokens": 120, "extra_body": {"ignore_eos": True}}
FREE = float("inf")


def test_concurrent_clients_get_what_they_get_alone(serving, reference):
    draw = random.Random(0)
    prefix = draw.choices(range(2, 265), k=66)
    prompts = [prefix * (seed % 8 == 0) + draw.choices(range(2, 265), k=draw.randint(1, 5)) for seed in range(24)]
    options = [{"seed": seed, "max_tokens": draw.randint(1, 6), "n": 1 + (seed % 5 == 0)} for seed in range(24)]
    alone = [reference.generate([ids], SamplingParams(**one)) for ids, one in zip(prompts, options, strict=True)]

    def client(number):
        prompt, own, wanted = (column[number % len(prompts)] for column in (prompts, options, alone))
        if number % 7 == 0:  # leaves while it waits
            served.open("/v1/completions", {"prompt": prompt, "max_tokens": 50, "stream": number % 2 == 0}).close()
        elif number % 7 == 1:  # leaves in the middle
            with served.complete(prompt, stream=True, n=own["n"], **ENDLESS) as stream:
                next(stream)
        else:
            answer = served.complete(prompt, **own, logprobs=0, stream=number % 2 == 0)
            parts = [choice for chunk in ([answer] if number % 2 else answer) for choice in chunk.choices]
            for one in wanted:
                mine = [part for part in parts if part.index == one.sample_index]
                assert "".join(part.text for part in mine) == one.text
                assert [value for part in mine for value in part.logprobs.token_logprobs] == one.logprobs

    with serving({"max_requests": 32, "kv_cache_tokens": 2048, "drafter": "ngram"}) as served:
        served.llm.steps_allowed = 0
        with ThreadPoolExecutor(64) as pool:
            clients = pool.map(client, range(REQUESTS))
            try:
                served.until(lambda: served.metrics()["admitted_samples"] >= 64)
            finally:
                served.llm.steps_allowed = FREE
            list(clients)
        served.until_idle()
        metrics = served.metrics()
        print({name: value for name, value in metrics.items() if "bucket" not in name and "created" not in name})
        assert metrics["generations_total completed"] >= sum(number % 7 > 1 for number in range(REQUESTS))
        assert "generations_total failed" not in metrics


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_a_client_leaves(serving, stream):
    with serving({"max_requests": 2}, max_queue=1) as served:
        served.llm.steps_allowed = 0
        waiting = served.open("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 100, "stream": stream})
        served.until(served.llm.has_unfinished)
        with pytest.raises(openai.RateLimitError) as caught:
            served.complete(n=2)
        assert caught.value.code == "queue_full" and caught.value.response.headers["Retry-After"] == "1"
        waiting.close()
        served.until(lambda: served.metrics()["admitted_samples"] == 0)
        served.llm.steps_allowed = FREE
        assert len(served.complete(n=3, max_tokens=1).choices) == 3
        served.until_idle()
        assert served.metrics()["generated_tokens_total"] < 20
        assert served.metrics()["generations_total disconnected"] == 1


def started_stream(served, **options):
    """A stream that has its first token, of an engine that then stands still."""
    served.llm.steps_allowed = 2
    stream = served.complete(stream=True, **options)
    next(stream)
    return stream


def test_a_failed_step_is_reported_and_the_server_goes_on(serving, caplog):
    with serving() as served:
        before = served.complete(max_tokens=3, seed=0).choices
        stream = started_stream(served, **ENDLESS)
        waiting = served.open("/v1/completions", {"prompt": "a"})
        served.until(lambda: served.metrics()["admitted_samples"] == 2 and len(served.llm._added) == 2)
        served.llm.failures, served.llm.steps_allowed = 1, FREE
        with pytest.raises(openai.APIError, match="the engine failed with RuntimeError"):
            list(stream)
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (500, "server_error")
        assert served.complete(max_tokens=3, seed=0).choices == before
        served.until_idle()
        assert served.metrics()["generations_total failed"] == 2
    assert "RuntimeError: planted" in caplog.text


def test_an_engine_that_stays_broken_ends_the_server(serving):
    with serving() as served:
        served.llm.failures = 2
        with pytest.raises(openai.InternalServerError):
            served.complete()
        with pytest.raises(EngineFailure, match="planted"):
            served.done.result()


def test_a_drain_lets_requests_finish(serving):
    with serving() as served:
        stream = started_stream(served, max_tokens=6, extra_body={"ignore_eos": True})
        served.server.drain()
        served.until(served.refuses_connections)
        assert not served.done.done()
        served.llm.steps_allowed = FREE
        assert list(stream)[-1].choices[0].finish_reason == "length"
        served.done.result()


def test_a_drain_that_runs_out_of_time_says_so(serving):
    with serving(drain_seconds=0) as served:
        stream = started_stream(served, **ENDLESS)
        served.server.drain()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        served.llm.steps_allowed = FREE
        served.done.result()
        assert served.llm.stats.slots_in_use == 0 and served.llm.stats.generated_tokens < 100
