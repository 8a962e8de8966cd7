"""What the command lines share: a mistake in the flags is a ValueError of one line."""

import contextlib
import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from tyro import _errors as errors  # not public, which is why tyro's version is pinned
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

KINDS = {"INT": "an integer", "FLOAT": "a number", "STR": "a text", "PATH": "a path"}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _follow(command: type | Mapping[str, type], words: Sequence[str]) -> type | Mapping[str, type]:
    """The dataclass that the leading words select, or else the commands among which the next word had to choose."""
    if isinstance(command, Mapping):
        return _follow(command[words[0]], words[1:]) if words and words[0] in command else command
    options = [one for field in dataclasses.fields(command) if field.name == "command" for one in get_args(field.type)]
    return _follow({one.__name__.lower(): one for one in options}, words) if options else command


def _name(argument: Any) -> str:
    return argument.lowered.metavar if argument.is_positional() else flag(argument.field.intern_name)


def _wanted(argument: Any) -> str:
    kinds = dict.fromkeys(re.findall(r"\w[\w-]*", argument.lowered.metavar))
    count = f"{argument.lowered.nargs} of " if argument.lowered.nargs not in (1, "*", "?") else ""
    *others, last = (KINDS.get(kind, kind) for kind in kinds if kind != "None")
    return count + (f"{', '.join(others)} or {last}" if others else last)


def _last_value(argument: Any, words: Sequence[str]) -> str:
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    starts = [at + 1 for at, part in enumerate(parts) if part.replace("_", "-") in argument.lowered.name_or_flags]
    return " ".join(itertools.takewhile(lambda part: not part.startswith("--"), parts[max(starts, default=0) :]))


def _unrecognized(tokens: list[str], command: type) -> str:
    # The values of unknown flags are left out, since one may be a key.
    unknown = [token.partition("=")[0] for token in tokens if token.startswith("-")]
    if not unknown:
        return f"{tokens[0]!r} belongs to no flag; a switch takes no value, and a value with spaces needs quotes"
    near = difflib.get_close_matches(unknown[0], [flag(field.name) for field in dataclasses.fields(command)], 1, 0.75)
    return f"Unrecognized options: {', '.join(unknown)}" + "".join(f"; did you mean {name}?" for name in near)


def _complaint(event: errors.ParseErrorEvent, command: type | Mapping[str, type], words: Sequence[str]) -> str:
    if isinstance(command, Mapping):
        return f"Expected one of the commands {', '.join(command)}"
    match event:
        case errors.UnrecognizedArgs(tokens=tokens) | errors.MissingArgs(unrecognized_tokens=[_, *_] as tokens):
            return _unrecognized(tokens, command)
        case errors.MissingArgs(missing_arguments=missing):
            return f"Missing {', '.join(_name(one.arg) for one in missing)}"
        case errors.BadValue(argument=argument) if argument.is_positional():
            return f"Missing {_name(argument)}, or an unknown flag stands in its place"
        case errors.BadValue(argument=argument):
            return f"{_name(argument)} needs {_wanted(argument)} after it"
        case errors.InstantiationFailure(argument=None, message=message):
            return message
        case errors.InstantiationFailure(argument=argument) if argument and argument.is_positional():  # see _path
            return f"{_name(argument).split()[0]} is ''; expected a path"
        case errors.InstantiationFailure(argument=argument) | errors.InvalidChoice(argument=argument):
            return f"{_name(argument)} is {_last_value(argument, words)!r}; expected {_wanted(argument)}"
    return "These flags do not go together"


def _path(words: list[str]) -> Path:
    if not words[0]:  # as from an unset shell variable; Path would take it for the working folder
        raise ValueError("the path is empty")
    return Path(words[0])


@contextlib.contextmanager
def one_line_errors(command: type | Mapping[str, type], words: Sequence[str]) -> Iterator[None]:
    """Around tyro's parsing of `words` as a dataclass, or as one of several by name."""

    def complain(event: errors.ParseErrorEvent) -> None:
        raise ValueError(f"{_complaint(event, _follow(command, words), words)} (see --help)") from None

    registry = ConstructorRegistry()
    path = PrimitiveConstructorSpec(1, "PATH", _path, lambda value: isinstance(value, Path), lambda value: [str(value)])
    registry.primitive_rule(lambda field: path if field.type is Path else None)
    with registry, errors.on_parse_error(complain):
        yield
