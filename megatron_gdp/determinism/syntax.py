"""What a function's source says, without its comments, docstrings and line numbers."""

import ast
import copy
import dataclasses
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

type Definition = ast.FunctionDef | ast.Lambda


@functools.cache
def _definitions(text: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _chains(node: ast.AST) -> Iterator[list[str]]:
    """Every `a.b.c` that is read."""
    chain: list[str] = []
    while isinstance(node, ast.Attribute):
        chain, node = [node.attr, *chain], node.value
    if isinstance(node, ast.Name):
        yield [node.id, *chain]
        return
    if chain:
        yield ["", *chain]
    for child in ast.iter_child_nodes(node):
        yield from _chains(child)


def without_docstrings[Node: ast.AST](tree: Node) -> Node:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def spelled(node: Any) -> str:
    """Unlike ast.dump and ast.unparse, the same in every Python: what is empty is left out."""
    if isinstance(node, list):
        return " ".join(filter(None, map(spelled, node)))
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):
        return f"f({spelled([part for part in node.values if getattr(part, 'value', None) != ''])})"
    if isinstance(node, ast.AST):
        fields = (f"{name}=[{text}]" for name, value in ast.iter_fields(node) if (text := spelled(value)))
        return f"{type(node).__name__}({', '.join(fields)})"
    return "" if node is None else str(node)


@dataclasses.dataclass(frozen=True)
class Code:
    text: str
    chains: list[list[str]]
    imports: list[ast.ImportFrom]
    local: set[str]


@functools.cache
def read_code(code: CodeType, filename: str) -> Code:
    """Lambdas that share a line count together."""
    nodes = [
        without_docstrings(copy.deepcopy(node))
        for node in _definitions("".join(linecache.getlines(filename)))
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) == code.co_firstlineno
    ]
    if not nodes:
        raise ValueError(f"the source of {code.co_qualname} is not in {filename}, so it cannot be hashed")
    inside = [part for node in nodes for part in ast.walk(node)]
    codes = list(_codes(code))
    read = {step.argval for each in codes for step in dis.get_instructions(each) if step.opname == "LOAD_GLOBAL"}
    return Code(
        spelled(nodes),
        [chain for node in nodes for chain in _chains(node)],
        [part for part in inside if isinstance(part, ast.ImportFrom)],
        {name for each in codes for name in each.co_varnames + each.co_cellvars} - read,
    )
