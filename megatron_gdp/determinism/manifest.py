"""Every kernel with its reference: the ENTRIES of all modules under cases/, or those of a user's module."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from . import cases
from .entry import FIRST_CHECK, Case, Entry, kernel_function


def load_module(source: str) -> ModuleType:
    """A module by its name or its file. As for `python`, the current folder or the file's is searched first."""
    path = Path(source).resolve()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise ValueError(f"{source} is no file; expected a Python file or a module's name")
    folder, name = (path.parent, path.stem) if is_file else (Path.cwd(), source)
    while is_file and (folder / "__init__.py").exists():
        folder, name = folder.parent, f"{folder.name}.{name}"
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(name)
    except (ImportError, SyntaxError, TypeError) as error:
        raise ValueError(f"{source} cannot be imported: {error}") from error
    if is_file and Path(module.__file__ or "").resolve() != path:
        raise ValueError(f"{source} has the name of the module {name!r}, which is already in use; rename it")
    return module


def _check(entry: Entry) -> None:
    names = [case.name for case in entry.cases]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"entry {entry.name!r} has the cases {names}; it needs at least one, no two alike")
    if entry.kind not in FIRST_CHECK:
        raise ValueError(f"entry {entry.name!r} has the kind {entry.kind!r}; expected one of {list(FIRST_CHECK)}")
    if entry.kind == "kernel" and not (entry.kernels and all(hasattr(kernel, "fn") for kernel in entry.kernels)):
        raise ValueError(
            f"entry {entry.name!r} has the kernels {entry.kernels}; expected Triton functions, or kind='library'"
        )
    for setting in entry.settings:
        if unknown := set(setting.cases or ()) - set(names):
            raise ValueError(f"setting {setting.name!r} names {sorted(unknown)}; entry {entry.name!r} has {names}")


@functools.cache
def entries(source: str | None = None) -> Mapping[str, Entry]:
    """The package's entries, or those of the module that `source` names."""
    own = (module.name for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."))
    found: dict[str, Entry] = {}
    for module in map(importlib.import_module, own) if source is None else [load_module(source)]:
        listed = getattr(module, "ENTRIES", None)
        if not (isinstance(listed, list | tuple) and listed and all(isinstance(entry, Entry) for entry in listed)):
            raise ValueError(f"{module.__name__}.ENTRIES is {listed!r}; expected a list of at least one Entry")
        for entry in listed:
            if entry.name in found:
                raise ValueError(f"{module.__name__} repeats the entry name {entry.name!r}; each needs its own")
            _check(entry)
            found[entry.name] = entry
    return found


def find(source: str | None, entry: str, case: str) -> tuple[Entry, Case]:
    found = entries(source)[entry]
    return found, next(each for each in found.cases if each.name == case)


def sources(source: str | None) -> list[Path]:
    """The code that a manifest answers for: the package, or a user's module and the files of its kernels."""
    if source is None:
        return [Path(__file__).parents[1]]
    functions = [kernel_function(kernel).fn for entry in entries(source).values() for kernel in entry.kernels]
    return [Path(inspect.getfile(each)) for each in (load_module(source), *functions)]


def evidence_path(source: str | None) -> Path:
    """Where a manifest keeps its evidence: beside it."""
    if source is None:
        return Path(__file__).with_name("evidence.json")
    return Path(str(load_module(source).__file__)).with_suffix(".evidence.json")
