"""The private names of Transformer Engine that are replaced, and the checks that they are what we take them for."""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from . import gemm, norms
from .arguments import quantized, unsupported

VERSION = "2.21"
EXTENSION, TE = "transformer_engine_torch", "transformer_engine.pytorch"
BINDINGS = (EXTENSION, f"{TE}.cpp_extensions")  # the second imports every name of the first

# Each stand-in, and the modules in which its name is looked up.
KERNELS: dict[Callable[..., Any], tuple[str, ...]] = {
    gemm.generic_gemm: BINDINGS,
    gemm.bias_gelu_fused: (f"{TE}.module.layernorm_mlp",),
    gemm.bgrad_dgelu_fused: (f"{TE}.module.layernorm_mlp",),
    norms.rmsnorm_fwd: (*BINDINGS, f"{TE}.ops.basic.rmsnorm"),
    norms.rmsnorm_bwd: (*BINDINGS, f"{TE}.ops.basic.rmsnorm"),
    norms.rmsnorm_bwd_add: BINDINGS,
    norms.layernorm_fwd: (*BINDINGS, f"{TE}.ops.basic.layer_norm"),
    norms.layernorm_bwd: (*BINDINGS, f"{TE}.ops.basic.layer_norm"),
}
GROUPED_GEMMS = [
    f"te_general_grouped_gemm{form}" for form in ("", "_for_grouped_tensor", "_for_discrete_in", "_for_discrete_out")
]
# The autograd functions that call those kernels.
FUNCTIONS = {
    f"{TE}.module.linear": "_Linear",
    f"{TE}.module.layernorm_linear": "_LayerNormLinear",
    f"{TE}.module.layernorm_mlp": "_LayerNormMLP",
    f"{TE}.ops.fuser": "_OperationFuserAutogradFunction",
}
# Methods that keep a function to run later, and its place among their arguments.
MEGATRON_RECOMPUTE = "megatron.core.activation_policy.recompute.checkpointing"
DEFERRING = [
    (f"{TE}.module._common", "WeightGradStore", "put", 2),
    (f"{TE}.distributed", "_CheckpointFunction", "forward", 1),
    (f"{TE}.distributed", "_CheckpointFrame", "__init__", 1),
    ("torch.utils.checkpoint", "CheckpointFunction", "forward", 1),
    ("torch.utils.checkpoint", "_CheckpointFrame", "__init__", 1),
    (MEGATRON_RECOMPUTE, "CheckpointFunction", "forward", 1),
    (MEGATRON_RECOMPUTE, "CheckpointWithoutOutput", "checkpoint", 1),
]

type Patch = tuple[Any, str, Any]  # a module or a class, a name in it, and its new value


def require_transformer_engine() -> None:
    try:
        importlib.import_module(TE)
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"Transformer Engine cannot be imported ({error}); "
            "install it with `pip install --no-build-isolation 'megatron-gdp[te]'`"
        ) from error


def _unknown(what: str) -> ValueError:
    return unsupported(f"this Transformer Engine, in which {what}", f"use version {VERSION}, unpatched")


def find(module: str, name: str) -> Any:
    """`name` may be dotted. A static method comes back as the class holds it."""
    found = sys.modules.get(module)
    for part in name.split("."):
        if (found := getattr(found, "__dict__", {}).get(part)) is None:
            raise _unknown(f"{module}.{name} is missing")
    return found


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # pybind11 states a signature only in the first line of the docstring
        return re.findall(r"(?:\(|, )(\w+): ", (function.__doc__ or "").partition("\n")[0])


@functools.cache
def _check_signature(theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    found, expected = _parameters(theirs), _parameters(ours)
    if found not in (expected, [f"arg{index}" for index in range(len(expected))]):
        raise _unknown(f"{ours.__name__} has the unknown signature ({', '.join(found)}), not ({', '.join(expected)})")


def _refuse_grouped(*arguments: object, **options: object) -> NoReturn:
    raise unsupported("grouped GEMMs (GroupedLinear)", "use a Linear for each expert: moe_grouped_gemm=False")


def refuse_fp8() -> None:
    """Some recipes have GEMMs of their own, which would never reach ours."""
    if find(f"{TE}.quantization", "FP8GlobalStateManager").is_fp8_enabled():
        raise quantized("Transformer Engine's autocast is enabled")


def check_unpatched() -> None:
    """A replacement for general_gemm sits above ours, and would take its calls."""
    found = find(f"{TE}.module.linear", "general_gemm")
    if inspect.unwrap(found) is not inspect.unwrap(find(f"{TE}.cpp_extensions.gemm", "general_gemm")):
        raise unsupported(
            f"a general_gemm that {found.__module__} has replaced", "turn Megatron's batch_invariant_mode off"
        )


def kernel_patches() -> Iterator[Patch]:
    for ours, modules in KERNELS.items():
        for module in modules:
            _check_signature(find(module, ours.__name__), ours)
            yield sys.modules[module], ours.__name__, ours
    for name in GROUPED_GEMMS:
        if hasattr(sys.modules[EXTENSION], name):
            yield sys.modules[EXTENSION], name, _refuse_grouped
