"""The trainer's flags from a YAML or JSON file, each with the line that it came from."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from ..data.files import read_lines
from ..flags import flag
from .arguments import Arguments

EXPECTED = "expected YAML or JSON with a value for each flag, such as 'steps: 400'"
NULL = "tag:yaml.org,2002:null"
TYPES = {flag(field.name): field.type for field in dataclasses.fields(Arguments)}


class Setting(NamedTuple):
    flag: str
    words: list[str]  # as on a command line
    place: str


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Values stay text for tyro to convert, so YAML's guesses at numbers and truths play no part."""
    if path.is_dir() or not path.exists():
        raise ValueError(f"--config {path} is not a file; {EXPECTED}")
    with path.open("rb") as file:
        text = "".join(line for _, line in read_lines(file, path, "utf-8", advice="save it as UTF-8"))
    try:
        root = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)  # JSON allows tabs, and YAML does not
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise ValueError(f"{path}, line {mark.line + 1}: {error.problem}; {EXPECTED}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{path}, line {line}: {error.reason}; {EXPECTED}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line {root.start_mark.line + 1}: {EXPECTED}")
    return root.value if root else []


def _words(name: str, value: yaml.Node, place: str) -> list[str]:
    several = "tuple" in str(TYPES.get(name))
    items = value.value if several and isinstance(value, yaml.SequenceNode) else [value]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError(f"{place}: {name} has a nested value; expected {'a list of values' if several else 'one'}")
    if several:
        return [name, *(word for item in items for word in item.value.split())]
    # JSON escapes some characters as two halves, which YAML leaves apart.
    text = value.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    text = os.path.expanduser(text) if text.startswith("~/") else text
    if TYPES.get(name) not in (bool, bool | None):
        return [f"{name}={text}"]
    if (truth := yaml.SafeLoader.bool_values.get(text.lower())) is None:
        raise ValueError(f"{place}: {name} is {text!r}; expected true or false")
    if TYPES[name] is bool:
        return [name if truth else name.replace("--", "--no-")]
    return [f"{name}={truth}"]


def read_settings(path: Path) -> Iterator[Setting]:
    """A key is a flag's name, with hyphens or underscores. A null leaves the default."""
    seen = set()
    for key, value in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or (name := flag(key.value.lstrip("-"))) in ("--config", "--help"):
            raise ValueError(f"{place}: this key is no setting of a run; {EXPECTED}")
        if name in seen:
            raise ValueError(f"{place}: {name} is given twice")
        seen.add(name)
        if value.tag != NULL:
            yield Setting(name, _words(name, value, place), place)
