"""Bad requests, and callers who may not call."""

import json
import logging
from unittest import mock

import openai
import pytest

from megatron_gdp.server import ServerOptions, conversation
from megatron_gdp.server.options import KEY_VARIABLE

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {"prompt": "ab", "max_tokens": 1}
HELLO = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 1}


def error_of(response, status):
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and len(error["message"]) < 600
    return error


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        *[
            (COMPLETIONS, {name: value}, name)
            for name, value in [
                ("logit_bias", {"1": 5}),
                ("best_of", 2),
                ("suffix", "a"),
                ("temprature", 1),
                ("temperature", -1),
                ("temperature", "1"),
                ("top_p", 0),
                ("seed", -1),
                ("seed", 2**63),
                ("n", 129),
                ("n", True),
                ("max_tokens", 0),
                ("logprobs", 21),
                ("stop", ""),
                ("stop", "a" * 257),
                ("stop", ["a"] * 17),
                ("stop_token_ids", [270]),
                ("stream_options", {"include_usage": True}),
                ("prompt", None),
                ("prompt", ""),
                ("prompt", []),
                ("prompt", 5),
                ("prompt", [270]),
                ("prompt", [1.5]),
                ("prompt", ["a", {"a": 1}]),
                ("prompt", [[1], [-1]]),
            ]
        ],
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 127}, "logprobs"),
        (COMPLETIONS, {"stream": True, "stream_options": {"include_obfuscation": True}}, "include_obfuscation"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 2}, "max_tokens"),
        (CHAT, {"chat_template_kwargs": {"hint": ["</s>"]}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"messages": "a"}}, "chat_template_kwargs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["a"]}, "messages"),
        (CHAT, {"messages": [{"role": "</s>", "content": "a"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "name": "b"}]}, "name"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
    ],
)
def test_a_bad_parameter_is_named(served, path, change, param):
    error = error_of(served.send(path, (HELLO if path == CHAT else GOOD) | change), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]
    assert served.metrics()["admitted_samples"] == 0


def test_parameters_that_ask_for_nothing_pass(served):
    assert served.send(COMPLETIONS, GOOD | {"logit_bias": {}, "best_of": 1, "suffix": None, "n": None}).status == 200
    assert served.send(CHAT, HELLO | {"response_format": {"type": "text"}, "tools": []}).status == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt":"\\ud800"}', b'{"prompt":"a","top_p":NaN}'], ids=len
)
def test_a_malformed_body(served, body):
    error_of(served.send(COMPLETIONS, body), 400)


def test_unknown_models_paths_and_methods(served):
    with pytest.raises(openai.NotFoundError, match="expected 'tiny'"):
        served.complete(model="other")
    error_of(served.send("/v1/models/other"), 404)
    error_of(served.send("/docs"), 404)
    error_of(served.send(COMPLETIONS), 405)


def test_an_oversized_prompt_is_refused_before_it_is_tokenized(served, tokenizer):
    assert served.send(COMPLETIONS, GOOD | {"prompt": [3] * 127}).status == 200
    for prompt in ([3] * 128, "c" * 127):
        assert "128 tokens" in error_of(served.send(COMPLETIONS, GOOD | {"prompt": prompt}), 400)["message"]
    with mock.patch.object(tokenizer.backend.__class__, "encode_batch", side_effect=AssertionError):
        error = error_of(served.send(COMPLETIONS, GOOD | {"prompt": "c" * 10**6}), 400)
        assert error["code"] == "context_length_exceeded"
    with mock.patch.object(conversation, "_encode", side_effect=AssertionError):
        for messages in ([{"role": "user", "content": "c" * 10**6}], [{"role": "user", "content": ""}] * 1000):
            assert error_of(served.send(CHAT, {"messages": messages}), 400)["code"] == "context_length_exceeded"


def test_an_oversized_body_is_refused_before_it_arrives(served):
    error_of(served.send(COMPLETIONS, b"", **{"Content-Length": str(10**12)}), 413)
    error_of(served.send(COMPLETIONS, iter([b" " * 2**20] * 5)), 413)  # in chunks, of no declared length


def test_a_prompt_that_the_engine_refuses_takes_back_its_siblings(serving):
    with serving({"kv_cache_tokens": 64}) as served:
        with pytest.raises(openai.BadRequestError, match="kv_cache_tokens=64"):
            served.complete([[3], [3] * 60], max_tokens=60, stream=True)
        served.until_idle()
        assert served.metrics()["prompt_tokens_total"] == 1  # that of the server's own trial
        assert served.chat("c" * 50, extra_body={"ignore_eos": True}).usage.total_tokens == 65


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://page.example", "method": "OPTIONS", "Access-Control-Request-Method": "POST"}, 403),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": None}, 415),
    ],
)
def test_a_page_cannot_drive_a_default_server(served, headers, status):
    response = served.send(COMPLETIONS, GOOD, **headers)
    error_of(response, status)
    assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "[::1]", "127.0.0.1"])
def test_loopback_names_are_answered(served, host):
    assert served.send("/v1/models", Host=host).status == 200


def test_a_key_from_the_environment(serving, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "megatron_gdp")
    monkeypatch.setenv(KEY_VARIABLE, "opensesame")
    page = "http://localhost:3000"
    with serving(allowed_origins=(page,)) as served:
        for wrong in (None, "Bearer opensesam", "Bearer opensesamé", "Basic opensesame", "opensesame"):
            for path, body in [(COMPLETIONS, GOOD), ("/v1/models", None), ("/metrics", None)]:
                response = served.send(path, body, Authorization=wrong)
                assert error_of(response, 401)["code"] == "invalid_api_key" and "sesam" not in response.text
        assert served.send("/health", Authorization=None).status == 200
        assert served.complete(max_tokens=1, user="ann").choices
        assert served.send(COMPLETIONS, GOOD, Host="proxy.example").status == 200

        asking = {"method": "OPTIONS", "Access-Control-Request-Method": "POST", "Authorization": None}
        for response in (served.send(COMPLETIONS, Origin=page, **asking), served.send(COMPLETIONS, GOOD, Origin=page)):
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page)
        error_of(served.send(COMPLETIONS, GOOD, Origin="https://page.example"), 403)
        assert served.metrics()["http_responses_total 401"] == 15
    assert "completed: 1 + 1 tokens" in caplog.text and "user 'ann'" in caplog.text and "sesam" not in caplog.text


def test_options_that_would_leave_a_server_open(monkeypatch):
    assert ServerOptions().host == "127.0.0.1" and "sesame" not in repr(ServerOptions(api_key="sesame"))
    for options in ({"api_key": "sesame"}, {"allow_anonymous": True}):
        ServerOptions(host="0.0.0.0", **options).check()
    for options, message in [
        ({"host": "0.0.0.0"}, "--host"),
        ({"host": ""}, "--host"),
        ({"api_key": "open sesame"}, "--api-key"),
        ({"api_key": "sesame", "allow_anonymous": True}, "only one"),
        ({"allowed_origins": ("*",)}, "--allowed-origins"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            ServerOptions(**options).check()
        assert "sesame" not in str(caught.value)
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(ValueError, match=f"{KEY_VARIABLE} is empty"):
        ServerOptions().check()
