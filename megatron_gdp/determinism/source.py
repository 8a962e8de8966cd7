"""Hashes of the code that an entry runs: every function and constant that it reaches, and nothing else.

Functions count by their syntax trees without docstrings, and constants by their values. Of a class, or of a module that
is passed around, only those members count whose names the reached code mentions. Other libraries count by name.
"""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import triton.language as tl
from triton.runtime import KernelInterface
from triton.runtime.jit import JITCallable

from ..ops.arithmetic import assembler
from ..ops.arithmetic.launch import launch
from .compare import digest, short_hash
from .entry import Entry, kernel_name
from .syntax import read_code, spelled, without_docstrings

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device, tl.dtype)
_SPECIAL_METHODS = {"__init__", "__post_init__", "__call__", "__getitem__", "__iter__", "__len__", "__enter__"}
_USED_BY_LIBRARIES = {"forward", "backward", "hash_attrs"}  # the last holds the constructor of a Triton aggregate
_ABSENT = object()


class _Walk:
    """Writes down, in a fixed order, all that can be reached from some values."""

    def __init__(self, packages: set[str]) -> None:
        self.lines: list[str] = []
        self.functions: set[str] = set()
        self._packages = packages
        self._seen: dict[int, tuple[int, Any]] = {}
        self._mentioned = _SPECIAL_METHODS | _USED_BY_LIBRARIES
        self._members: list[dict[str, Any]] = []  # of classes and modules, until something mentions them

    def _owns(self, module: str | None) -> bool:
        package = (module or "builtins").partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = package in sys.stdlib_module_names or package in ("torch", "triton") or "-packages" in file
        return package in self._packages or (bool(file) and not installed)

    def finish(self) -> None:
        while due := [(table, name) for table in self._members for name in sorted(self._mentioned & set(table))]:
            for table, name in due:
                self.visit(name, table.pop(name))

    def visit(self, label: str, value: Any) -> None:
        self.lines.append(label)
        if isinstance(value, _PLAIN) and not isinstance(value, Enum):
            self.lines.append(repr(value))
            if isinstance(value, str):
                self._mentioned.add(value)  # for getattr
        elif isinstance(value, FunctionType | type | ModuleType):
            self._named(value)
        else:
            for part in self._parts(value):
                self.visit(*part)

    def _parts(self, value: Any) -> Iterable[tuple[str, Any]]:
        match value:
            case Enum() | tl.constexpr():
                return [("value", value.value)]
            case KernelInterface() | JITCallable():
                return [(name, getattr(value, name)) for name in ("fn", "configs", "values") if hasattr(value, name)]
            case functools.partial():
                return [("partial", (value.func, value.args, value.keywords))]
            case MethodType():
                return [("method", (value.__func__, value.__self__))]
            case property():
                return [("property", value.fget)]
            case functools.cached_property():
                return [("property", value.func)]
            case re.Pattern():
                return [("pattern", value.pattern)]
            case torch.Tensor():
                return [("tensor", digest(value))]
            case Mapping():
                return [(f"mapping of {len(value)}", tuple(value.items()))]
            case set() | frozenset():
                return [("set", sorted(value, key=repr))]
            case tuple() | list():
                return [("type", type(value)), *((f"{at} of {len(value)}", item) for at, item in enumerate(value))]
        if hasattr(value, "__wrapped__"):
            return [("wrapped", value.__wrapped__)]
        if id(value) in self._seen:
            return [("again", self._seen[id(value)][0])]
        # Of other libraries' values, Gluon's layouts and an autotuner's configurations count by their contents.
        if self._owns(type(value).__module__) or dataclasses.is_dataclass(value) or type(value).__name__ == "Config":
            self._seen[id(value)] = len(self._seen), value
            slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ())}
            return [("type", type(value)), *sorted((getattr(value, "__dict__", {}) | slots).items())]
        return [("foreign", getattr(value, "__name__", None))]

    def _named(self, value: Any) -> None:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if hasattr(value, "__wrapped__") and isinstance(value, FunctionType):
            self.visit("wrapped", vars(value)["__wrapped__"])
        elif not self._owns(module):
            self.lines.append(f"{str(module).partition('.')[0]} {value.__name__}")
        elif id(value) in self._seen:
            self.lines.append(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            if isinstance(value, FunctionType):
                self._function(value)
            else:
                self._namespace(value)

    def _namespace(self, value: type | ModuleType) -> None:
        if isinstance(value, type):
            self.visit("bases", value.__bases__)
            self.visit("fields", (list(inspect.get_annotations(value)), getattr(value, "_field_defaults", None)))
            self.visit("members", dict(getattr(value, "__members__", {})))
        self._members.append({name: member for name, member in vars(value).items() if not _is_generated(member)})

    def _function(self, function: FunctionType) -> None:
        code = read_code(function.__code__, function.__code__.co_filename)
        self.lines.append(code.text)
        self.functions.add(f"{function.__module__}.{function.__qualname__}".replace(".<locals>", ""))
        self.visit("defaults", (function.__defaults__, function.__kwdefaults__))
        scope = {name: value for name, value in function.__globals__.items() if name not in code.local}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= {name: cell.cell_contents for name, cell in cells}
        for node in code.imports:
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope["__package__"])
            if self._owns(name):
                module = __import__(name, fromlist=[alias.name for alias in node.names])
                scope |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
        for first, *rest in code.chains:
            value = _ABSENT if first.startswith("__") else scope.get(first, _ABSENT)
            while rest and isinstance(value, ModuleType) and self._owns(value.__name__):
                value = getattr(value, rest.pop(0), _ABSENT)
            self._mentioned.update(rest)
            if value is not _ABSENT:
                self.visit(first, value)
        if function is launch:
            self.visit("assembler", assembler._make_cubin)  # Triton calls it for every kernel that `launch` compiles


def _is_generated(member: Any) -> bool:
    """Dataclasses and named tuples have methods without source, which differ from one Python to the next."""
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return function is not None and function.__code__.co_filename.startswith("<")


def _walk(entry: Entry, roots: Any) -> _Walk:
    walk = _Walk({name.partition(".")[0] for name in (__name__, *map(kernel_name, entry.kernels), *entry.covers)})
    walk.visit("roots", roots)
    walk.finish()
    return walk


def _hash(entry: Entry, roots: Any) -> str:
    return short_hash("\n".join(_walk(entry, roots).lines))


@functools.cache
def _package_hash() -> str:
    package = Path(__file__).parents[1]
    files = [file for file in sorted(package.rglob("*.py")) if file.parent.name not in ("determinism", "cases")]
    files.append(Path(__file__).with_name("whole_models.py"))
    return short_hash(spelled([without_docstrings(ast.parse(file.read_bytes())) for file in files]))


def source_hash(entry: Entry) -> str:
    """Of the kernels, their launchers with their settings, and the reference. A whole model uses the whole package."""
    roots = (tuple(entry.kernels), entry.run, entry.reference)
    return _hash(entry, (roots, _package_hash()) if entry.kind == "model" else roots)


def cases_hash(entry: Entry) -> str:
    """Of the code that builds the arguments."""
    return _hash(entry, [(case.name, case.arguments) for case in entry.cases])


def functions_of_references(entries: Iterable[Entry]) -> set[str]:
    """The "module.function" of all that the kernels' references reach and their launchers do not."""
    functions = set()
    for entry in entries:
        if entry.kind == "kernel":
            functions |= _walk(entry, entry.reference).functions - _walk(entry, entry.run).functions
    return functions
