"""One generating request, from its body to the last byte of its answer."""

import asyncio
import json
import logging
import reprlib
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .choices import Answer, Json
from .errors import ApiError
from .link import Job, Link
from .messages import Setup
from .metrics import Metrics
from .prompts import PromptEncoder
from .schema import Body
from .spelling import Spelling

DISCONNECTED = 499
SMALL_BODY = 4096  # bytes that take less time to tokenize than to hand to a thread
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)
# Escapes all but ASCII, since some clients also split a stream's lines at U+2028 and U+0085.
_dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _event(data: Json) -> str:
    return f"data: {_dump(data)}\n\n"


async def _run[T](heavy: bool, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if heavy else work()


async def _checking[T](heavy: bool, work: Callable[[], T]) -> T:
    try:
        return await _run(heavy, work)
    except ValueError as error:
        raise ApiError.refusing(str(error)) from error


@dataclass(frozen=True)
class Service:
    """What requests share."""

    setup: Setup
    link: Link
    metrics: Metrics
    encoder: PromptEncoder
    spelling: Spelling

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.setup.name):
            message = f"model is {reprlib.repr(name)}; expected {self.setup.name!r}"
            raise ApiError(404, message, "model", "model_not_found")


class Generation:
    """An ASGI application for one endpoint. It writes its own response, so that it can watch for a disconnect."""

    def __init__(self, service: Service, schema: type[Body]) -> None:
        self._service, self._schema = service, schema

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            raw = await self._read(Request(scope, receive))
            heavy = len(raw) > SMALL_BODY
            body = await _checking(heavy, lambda: self._schema.parse(raw))
            self._service.check_model(body.model)
            with self._service.link.admit(len(body.prompts()) * body.n, eager=body.stream) as job:
                await _Exchange(self._service, body, job, scope, receive, send).run(heavy)
        except ClientDisconnect:
            pass

    async def _read(self, request: Request) -> bytes:
        # A page can post a form or plain text to any origin without asking, but not JSON.
        kind = request.headers.get("content-type", "")
        if kind.partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, f"Content-Type is {reprlib.repr(kind)}; expected 'application/json'")
        limit, raw = self._service.setup.options.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the body is too large; expected at most {limit} bytes (--max-body-bytes)")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        self._service.link.check_room(1)
        async for part in request.stream():
            raw += part
            if len(raw) > limit:
                raise too_large
        return bytes(raw)


@dataclass
class _Exchange:
    service: Service
    body: Body
    job: Job
    scope: Scope
    receive: Receive
    send: Send
    streaming: bool = False  # the status has been sent, so an error must be an event

    async def run(self, heavy: bool) -> None:
        service, body, job = self.service, self.body, self.job
        start = asyncio.get_running_loop().time()
        prompts = await _checking(heavy, lambda: service.encoder.encode(body))
        answer = Answer(body, prompts, service.setup, service.spelling)
        service.link.submit(job, [(prompt.token_ids, prompt.params) for prompt in prompts])
        watcher, outcome = asyncio.create_task(self._watch()), "failed"
        try:
            await (self._stream(answer) if body.stream else self._respond(answer))
            outcome = "completed"
        except ApiError as error:
            outcome = {DISCONNECTED: "disconnected", 400: "refused"}.get(error.status, "failed")
            if self.streaming:
                await self._write(_event(error.body()), last=True)
            elif error.status != DISCONNECTED:
                raise
        finally:
            watcher.cancel()
            self._record(answer, outcome, start)

    async def _watch(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.service.link.fail(self.job, ApiError(DISCONNECTED, "the client left"))

    async def _respond(self, answer: Answer) -> None:
        pieces = await self.job.take()

        def render() -> str:
            choices = answer.choices(pieces, self.job.prompts)
            return _dump(answer.head | {"choices": choices, "usage": answer.usage()})

        content = await _run(self.body.top_count is not None, render)
        await Response(content, media_type="application/json")(self.scope, self.receive, self.send)

    async def _stream(self, answer: Answer) -> None:
        """The status waits for the first token, so that a request that fails before it gets a real one."""
        job, body, last = self.job, self.body, False
        with_usage = body.stream_options is not None and body.stream_options.include_usage
        head = answer.head | {"usage": None} if with_usage else answer.head
        opening = f'data: {_dump(head)[:-1]},"choices":['

        def render() -> str:
            choices = answer.choices(pieces, job.prompts)
            if body.chat and not self.streaming:
                choices = answer.roles() + choices
            return "".join(f"{opening}{_dump(choice)}]}}\n\n" for choice in choices)

        while not last:
            pieces = await job.take()
            last = not job.unfinished
            text = await _run(body.echoes and any(piece[7] and piece[7][1] for piece in pieces), render)
            if last:
                text += _event(head | {"choices": [], "usage": answer.usage()}) if with_usage else ""
                text += "data: [DONE]\n\n"
            if text:
                await self._write(text, last)

    async def _write(self, text: str, last: bool) -> None:
        if not self.streaming:
            self.streaming = True
            await self.send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await self.send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    def _record(self, answer: Answer, outcome: str, start: float) -> None:
        metrics, seconds = self.service.metrics, asyncio.get_running_loop().time() - start
        metrics.generations.labels(outcome).inc()
        if self.job.first_token_at:
            metrics.first_token.observe(self.job.first_token_at - start)
        if outcome == "completed":
            metrics.duration.observe(seconds)
        if self.service.setup.options.log_requests:
            usage, user = answer.usage(), "" if self.body.user is None else f", user {self.body.user!r}"
            tokens = f"{usage['prompt_tokens']} + {usage['completion_tokens']} tokens"
            logger.info("%s %s: %s in %.3f s%s", answer.id, outcome, tokens, seconds, user)
