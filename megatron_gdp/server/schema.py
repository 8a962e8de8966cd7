"""The bodies of the two generating endpoints. SamplingParams checks the ranges of the values that it shares."""

import dataclasses
import reprlib
import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from ..inference import SamplingParams, checks
from ..inference.sampling_params import MAX_TOP_LOGPROBS
from .errors import ApiError

MAX_N = 128
# The engine searches for stops after every token, in the thread that all requests share.
MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_TOKENS = 16, 256, 256
SEED_BITS = 53  # what JavaScript's numbers hold
# Parameters that we lack, at the values that ask for nothing. Clients send these unbidden.
NEUTRAL = {
    "annotations": [],
    "best_of": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
}
_SHARED = {field.name for field in dataclasses.fields(SamplingParams)}

type TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
type Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Object(pydantic.BaseModel, strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """Null stands for a field that is left out."""
        if not isinstance(given, dict):
            raise ValueError("an object")
        fields = cls.model_fields
        for name, value in given.items():
            if value is not None and name not in fields and NEUTRAL.get(name) != value:
                message = f"{reprlib.repr(name)} is not supported; expected only {', '.join(fields)}"
                raise ApiError(400, message, name[:64], "unsupported_parameter")
        return {name: given[name] for name in fields if given.get(name) is not None}


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    chat: ClassVar[bool]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)] = []
    ignore_eos: bool = False
    tempered_logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: Annotated[str, Field(max_length=256)] | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = pydantic_core.from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        try:
            body = cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _first_fault(error) from None
        body.check()
        return body

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options is set; expected stream to be true with it")

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        raise NotImplementedError

    @property
    def top_count(self) -> int | None:
        """How many of the most likely tokens to report, or None for no logprobs at all."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    def sampling(self, room: int) -> SamplingParams:
        """For one prompt, after which `room` tokens fit."""
        own: dict[str, Any] = {
            "max_tokens": max(room if self.token_limit is None else self.token_limit, 1),
            "seed": secrets.randbits(SEED_BITS) if self.seed is None else self.seed,
            "top_logprobs": self.top_count or 0,
            "prompt_logprobs": self.echoes and self.top_count is not None,
        }
        return SamplingParams(**{name: value for name, value in vars(self).items() if name in _SHARED} | own)


class CompletionBody(Body):
    chat = False

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: bool = False

    def check(self) -> None:
        super().check()
        if not isinstance(self.prompt, str | list):
            raise checks.refusal("prompt", self.prompt, "a string, a list of token ids, or a list of either")
        if not (self.max_tokens or self.echo):
            raise checks.refusal("max_tokens", 0, "at least 1, or echo to be true")

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    @property
    def token_limit(self) -> int:
        return self.max_tokens

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            match part:
                case {"type": "text", "text": str(), **rest} if not rest:
                    continue
            raise ValueError("a string, or parts such as {'type': 'text', 'text': 'Hi'}")
        return "".join(part["text"] for part in content)


class ChatBody(Body):
    chat = True

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=64)] = {}

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise checks.refusal("top_logprobs", self.top_logprobs, "logprobs to be true with it")
        if self.max_tokens not in (None, self.token_limit):
            raise checks.refusal("max_tokens", self.max_tokens, "only one of it and max_completion_tokens")
        if not all(isinstance(value, bool | int | float | str) for value in self.chat_template_kwargs.values()):
            raise checks.refusal("chat_template_kwargs", self.chat_template_kwargs, "booleans, numbers and strings")
        if taken := self.chat_template_kwargs.keys() & {"messages", "self"}:
            raise ValueError(f"chat_template_kwargs has {min(taken)!r}, which is reserved; expected other names")

    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _first_fault(error: pydantic.ValidationError) -> ApiError:
    fault = error.errors(include_url=False)[0]
    path = fault["loc"]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:] or "the body"
    if fault["type"] == "missing":
        message = f"{name} is missing"
    elif fault["type"] == "value_error":
        message = str(checks.refusal(name, fault["input"], str(fault["ctx"]["error"])))
    else:
        message = f"{name} is {reprlib.repr(fault['input'])}; {fault['msg'][0].lower()}{fault['msg'][1:]}"
    return ApiError(400, message, str(path[0]) if path else None)
