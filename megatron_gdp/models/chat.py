"""Hugging Face chat templates. A template is part of a checkpoint, so it runs in Jinja's sandbox."""

import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

type Messages = Sequence[Mapping[str, Any]]

NO_TEMPLATE = "the tokenizer has no chat template; give the prompt as plain text"


class _Generation(Extension):
    """Templates may mark the assistant's text with {% generation %}, which changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    # Jinja's own tojson sorts keys and escapes HTML, which is not the text that models were trained on.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(template)


def render_chat(templates: Mapping[str, str], messages: Messages, variables: Mapping[str, Any]) -> str:
    """`templates` are by name: "default", and perhaps "tool_use" for a conversation with tools."""
    name = "tool_use" if variables.get("tools") is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise ValueError(NO_TEMPLATE)
    listed = isinstance(messages, Sequence) and len(messages) > 0
    if not listed or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise ValueError(
            f"messages is {reprlib.repr(messages)}; expected a list such as [{{'role': 'user', 'content': 'Hi'}}]"
        )
    for index, message in enumerate(messages):
        if "content" not in message and "tool_calls" not in message:
            raise ValueError(f"messages[{index}] has the keys {list(message)}; expected 'content' or 'tool_calls' too")
    if variables.get("continue_final_message"):
        raise ValueError("continue_final_message is not supported; append the answer's first ids to the prompt's")
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _compile(templates[name]).render({**defaults, **variables, "messages": messages})
    except Exception as error:  # a template can raise nearly anything
        raise ValueError(f"the chat template failed: {error}") from error
