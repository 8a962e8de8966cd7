"""Imports point only up the package's layout."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "megatron_gdp"
# A part may import itself and the rows above it, but not the rest of its own row.
LAYOUT = [
    ["ops", "flags"],
    ["layers"],
    ["specs"],
    ["transformer_engine"],
    ["models"],
    ["data"],
    ["training", "inference"],
    ["server"],
    ["determinism"],
    ["cli"],
    ["__init__", "__main__"],
]
ROW = {part: row for row, parts in enumerate(LAYOUT) for part in parts}
PEERS = {"fla", "flashinfer", "mamba_ssm", "causal_conv1d", "tools"}


def imports(source, package):
    """The full name of everything that `source` imports, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def allowed(part, name):
    top, *rest = name.split(".")
    if top != PACKAGE.name:
        return top not in PEERS and (part, top) != ("ops", "megatron")
    target = rest[0] if rest and rest[0] in ROW else "__init__"
    return target == part or ROW[target] < ROW[part]


def test_imports_point_up_the_layout():
    faults = []
    for path in PACKAGE.rglob("*.py"):
        relative = path.relative_to(PACKAGE.parent)
        part = relative.parts[1].removesuffix(".py")
        assert part in ROW, f"{relative} has no place in the layout"
        names = imports(path.read_text(), ".".join(relative.parent.parts))
        faults += [f"{relative} imports {name}" for name in names if not allowed(part, name)]
    assert faults == []


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("ops", "from megatron.core import mpu"),
        ("ops", "def late():\n    from ..layers import GDPMixer"),
        ("training", "from .. import inference"),
        ("inference", "import megatron_gdp.training.data"),
        ("models", "from megatron_gdp import LLM"),
        ("layers", "import fla.ops"),
    ],
)
def test_a_forbidden_import_is_seen(part, source):
    [name] = imports(source, f"megatron_gdp.{part}")
    assert not allowed(part, name)
