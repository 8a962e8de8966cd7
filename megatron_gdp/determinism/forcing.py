"""Launch settings for entries, made by replacing the constant or the function that a launcher asks."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .entry import Setting


def constants(module: ModuleType, cases: Sequence[str] | None = None, **values: Any) -> Setting:
    """The module's constants have these values."""
    name = ", ".join(f"{name} = {value}" for name, value in values.items())
    return Setting(name, partial(patch.multiple, module, **values), cases)


def choices(
    module: ModuleType, chooser: str, values: Iterable[Any], cases: Sequence[str] | None = None
) -> list[Setting]:
    """For each distinct value, the module's function `chooser` returns that, whatever it is asked."""
    return [
        Setting(f"{chooser}() = {name}", partial(patch.object, module, chooser, return_value=value), cases)
        for name, value in {repr(value): value for value in values}.items()
    ]
