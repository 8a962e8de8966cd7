"""Every kernel of the package with its reference: the ENTRIES of all modules under cases/."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from . import cases
from .entry import Entry


@functools.cache
def entries() -> Mapping[str, Entry]:
    found: dict[str, Entry] = {}
    for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."):
        for entry in importlib.import_module(module.name).ENTRIES:
            names = [case.name for case in entry.cases]
            if entry.name in found:
                raise ValueError(f"{module.name} repeats the entry name {entry.name!r}; each needs its own")
            if not names or len(set(names)) < len(names):
                raise ValueError(f"entry {entry.name!r} has the cases {names}; it needs at least one, no two alike")
            found[entry.name] = entry
    return found
