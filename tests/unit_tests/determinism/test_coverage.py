"""No kernel escapes the manifest."""

import ast
from pathlib import Path

import megatron_gdp
from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.entry import kernel_name

PACKAGE = Path(megatron_gdp.__file__).parent


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def is_triton(node):
    decorators = (getattr(decorator, "func", decorator) for decorator in getattr(node, "decorator_list", ()))
    return any(last_name(decorator) == "jit" for decorator in decorators)


def parse(package):
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): ast.parse(path.read_text())
        for path in package.rglob("*.py")
    }


def calls(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def kernels(package):
    """Triton functions that are launched by name, or that nothing calls although they depend on a program's id."""
    modules = parse(package)
    every_call = [call for tree in modules.values() for call in calls(tree)]
    launched = {last_name(call.func.value) for call in every_call if isinstance(call.func, ast.Subscript)}
    launched |= {last_name(call.args[0]) for call in every_call if last_name(call.func) == "launch"}
    callees = {
        (module, node.name): {last_name(call.func) for call in calls(node)}
        for module, tree in modules.items()
        for node in filter(is_triton, ast.walk(tree))
    }
    placed = {"program_id"}
    while more := {name for (_, name), called in callees.items() if called & placed} - placed:
        placed |= more
    roots = placed - set().union(*callees.values())
    return {f"{module}.{name}" for module, name in callees if name in launched | roots}


def test_the_manifest_lists_exactly_the_kernels_of_the_package():
    listed = {kernel_name(kernel) for entry in manifest.entries().values() for kernel in entry.kernels}
    assert kernels(PACKAGE) == listed


def test_the_scan_finds_kernels_however_they_are_launched(tmp_path):
    source = """
@triton.jit
def device_function(): return tl.program_id(0)
@triton.jit(do_not_specialize=["rows"])
def through_launch(rows): device_function()
@jit
def through_a_grid(): pass
@triton.jit
def through_a_table(): device_function[0] + device_function()

launch(module.through_launch, (1,))
through_a_grid[(1,)]()
launch({"wide": through_a_table}[kind], (1,))
"""
    (tmp_path / "op.py").write_text(source)
    found = {name.rpartition(".")[2] for name in kernels(tmp_path)}
    assert found == {"through_launch", "through_a_grid", "through_a_table"}
