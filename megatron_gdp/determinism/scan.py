"""Find what must be in a manifest, by reading source files: Triton kernels, and calls whose bits others decide."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .entry import Entry, kernel_name
from .source import functions_of_references

KERNEL = "a Triton kernel"
COMPILERS = ("torch.compile", "torch.jit.script", "torch.jit.trace", "torch._dynamo.optimize", "megatron.core.jit")
SCATTERS = {"index_add", "index_reduce", "scatter_add", "scatter_reduce", "embedding_bag"}
# These accumulate only if given this keyword, or this many positional arguments as a method.
OPTIONAL_SCATTERS = {
    "index_put": ("accumulate", 3),
    "put": ("accumulate", 3),
    "scatter": ("reduce", 4),
    "bincount": ("weights", 1),
}
# cuBLAS and cuDNN choose an algorithm by shape.
PRODUCTS = {
    *("matmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "einsum", "tensordot", "_scaled_mm", "linear"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention", "flex_attention"),
    *("Linear", "Conv1d", "Conv2d", "Conv3d", "MultiheadAttention"),
}
KERNEL_LIBRARIES = (
    *("apex", "causal_conv1d", "cupy", "cutlass", "deep_gemm", "fla", "flash_attn", "flashinfer", "mamba_ssm"),
    *("transformer_engine", "xformers", "torch.ops", "torch.utils.cpp_extension"),
    *("megatron.core.fusions", "megatron.core.optimizer.get_megatron_optimizer"),
)


class Site(NamedTuple):
    name: str  # "module.function", or the module's alone
    what: str
    file: Path
    line: int


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _used(function: ast.AST) -> Iterator[ast.AST]:
    """What it calls, and what it hands to Gluon's warp_specialize."""
    for call in _calls(function):
        yield from ast.walk(call) if _last_name(call.func) == "warp_specialize" else [call.func]


def _inside(name: str, prefixes: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


class _Module:
    def __init__(self, file: Path) -> None:
        parts, folder = [file.stem] * (file.stem != "__init__"), file.resolve().parent
        while (folder / "__init__.py").exists():
            parts, folder = [folder.name, *parts], folder.parent
        self.file, self.name, self._imported = file, ".".join(parts), {}
        try:
            self.tree = ast.parse(file.read_bytes())
        except SyntaxError as error:
            raise ValueError(f"{file} cannot be scanned: {error}") from error
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._imported[alias.asname or bound] = bound
            elif isinstance(node, ast.ImportFrom):
                origin = "." * node.level + (node.module or "")
                self._imported |= {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in node.names}

    def full_name(self, node: ast.AST) -> str:
        """Of something imported, whatever it is called here; otherwise empty."""
        if isinstance(node, ast.Attribute):
            return f"{outer}.{node.attr}" if (outer := self.full_name(node.value)) else ""
        return self._imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    def triton_functions(self) -> Iterator[ast.FunctionDef]:
        def is_jit(node: ast.AST) -> bool:
            name = self.full_name(getattr(node, "func", node))
            return name.startswith("triton.") and name.endswith(".jit")

        wrapped = {_last_name(call.args[0]) for call in _calls(self.tree) if is_jit(call) and call.args}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.FunctionDef) and (node.name in wrapped or any(map(is_jit, node.decorator_list))):
                yield node

    def _library_call(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.MatMult):
            # In a module without torch, these are NumPy's arrays.
            return (
                "a library's kernel (@)" if any(_inside(each, ["torch"]) for each in self._imported.values()) else None
            )
        if _inside(name := self.full_name(node), COMPILERS):
            return "compiled code (torch.compile or the like)"
        if _inside(name, KERNEL_LIBRARIES):
            return f"a library's kernel ({name.partition('.')[0]})"
        if not isinstance(node, ast.Call):
            return None
        name = self.full_name(node.func)
        method, of_torch = not name and isinstance(node.func, ast.Attribute), name.startswith("torch.")
        called = (name.rpartition(".")[2] or _last_name(node.func)).removesuffix("_")
        if not (method or of_torch):
            return None
        keyword, count = OPTIONAL_SCATTERS.get(called, ("", 1000))
        given = [each.value for each in node.keywords if each.arg == keyword] + node.args[count - method :]
        if called in SCATTERS or any(getattr(each, "value", True) not in (False, None) for each in given):
            return f"an accumulating scatter ({called})"
        own_layer = method and called in ("linear", "conv1d", "conv2d", "conv3d")  # no tensor has these
        return f"a library's kernel ({called})" if called in PRODUCTS and not own_layer else None

    def library_calls(self, node: ast.AST, scope: str) -> Iterator[Site]:
        for child in ast.iter_child_nodes(node):
            if what := self._library_call(child):
                yield Site(scope, what, self.file, getattr(child, "lineno", 0))
            named = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            yield from self.library_calls(child, f"{scope}.{vars(child)['name']}" if named else scope)


def _kernels(modules: list[_Module]) -> Iterator[Site]:
    """Triton functions that are launched by name, or that no other uses although they touch memory or a program id."""
    every_call = [call for module in modules for call in _calls(module.tree)]
    launched = {_last_name(call.func.value) for call in every_call if isinstance(call.func, ast.Subscript)}
    launched |= {_last_name(call.args[0]) for call in every_call if _last_name(call.func) == "launch" and call.args}
    functions = {
        Site(f"{module.name}.{node.name}", KERNEL, module.file, node.lineno): node
        for module in modules
        for node in module.triton_functions()
    }
    callees = {site: set(map(_last_name, _used(node))) for site, node in functions.items()}
    placed = {"program_id", "store", "atomic_add"}
    while more := {site.name.rpartition(".")[2] for site, called in callees.items() if called & placed} - placed:
        placed |= more
    roots = placed.difference(*callees.values())
    return (site for site in callees if site.name.rpartition(".")[2] in launched | roots)


def scan(paths: Iterable[Path]) -> list[Site]:
    """The sites in these files, and in the Python files under these folders outside hidden ones."""
    files: dict[Path, None] = {}
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} cannot be scanned: it does not exist")
        inside = (file for file in sorted(path.rglob("*.py")) if "/." not in f"/{file.relative_to(path).as_posix()}")
        files |= dict.fromkeys(inside if path.is_dir() else [path])
    modules = list(map(_Module, files))
    calls = (site for module in modules for site in module.library_calls(module.tree, module.name))
    return list(dict.fromkeys([*_kernels(modules), *calls]))


def gaps(entries: Mapping[str, Entry], paths: Iterable[Path]) -> list[str]:
    """What the entries leave out. References and the checks' own code may call libraries: they are what is compared."""
    kernels = {kernel_name(kernel) for entry in entries.values() for kernel in entry.kernels}
    covered = {__package__, *functions_of_references(entries.values())}
    covered |= {name for entry in entries.values() for name in entry.covers}
    return [
        f"{site.file}:{site.line}: {site.name} {'is' if site.what == KERNEL else 'uses'} {site.what} without an entry"
        for site in scan(paths)
        if not (site.name in kernels if site.what == KERNEL else _inside(site.name, covered))
    ]
