"""Entering and leaving the context, on a mock of Transformer Engine whose own kernels give NaN."""

import contextlib
import functools
import math
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatron_gdp.transformer_engine import Calls, batch_invariant_gemms, seams
from megatron_gdp.transformer_engine.seams import EXTENSION, TE


def product(A, B, layout):
    transA, transB = (letter == "T" for letter in layout)
    arguments = (None, None, None, None, None, False, None, not transA, None, 0, False, False)
    return sys.modules[EXTENSION].generic_gemm(A, transA, B, transB, *arguments)[0]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x)
        return product(weight, x, "TN")

    @staticmethod
    def backward(ctx, dy):
        weight, x = ctx.saved_tensors
        return product(x, dy, "NT"), product(weight, dy, "NN")


def native(ours):
    return functools.wraps(ours)(lambda *arguments: [torch.full((4, 4), math.nan)])


@pytest.fixture
def modules(monkeypatch):
    found = {}

    def put(module, name, value):
        setattr(found.setdefault(module, types.ModuleType(module)), name, value)

    for ours, places in seams.KERNELS.items():
        for module in places:
            put(module, ours.__name__, native(ours))
    for module, name in seams.FUNCTIONS.items():
        put(module, name, _Linear)
    for module in (f"{TE}.module.linear", f"{TE}.cpp_extensions.gemm"):
        put(module, "general_gemm", product)
    for module, name, method, _ in seams.DEFERRING:
        if module.startswith(TE):
            put(module, name, type(name, (), {method: lambda *arguments: arguments[-1]}))
    put(EXTENSION, seams.GROUPED_GEMMS[0], print)
    put(f"{TE}.quantization", "FP8GlobalStateManager", mock.Mock(**{"is_fp8_enabled.return_value": False}))
    put(TE, "__path__", [])
    for name, module in found.items():
        monkeypatch.setitem(sys.modules, name, module)
    return found


@pytest.fixture
def weight():
    return torch.randn(4, 4, requires_grad=True)


def layer(weight, x=None):
    return sys.modules[f"{TE}.module.linear"]._Linear.apply(weight, torch.ones(4, 4) if x is None else x)


def is_ours(weight):
    return bool(layer(weight).isfinite().all())


def state(modules):
    owners = [*modules.values(), torch.utils.checkpoint.CheckpointFunction, torch.utils.checkpoint._CheckpointFrame]
    return [dict(vars(owner)) for owner in owners]


@pytest.mark.parametrize("fails", [False, True])
def test_leaving_restores_everything(modules, weight, fails):
    before = state(modules)
    with contextlib.suppress(ZeroDivisionError), batch_invariant_gemms():
        assert is_ours(weight)
        1 / (not fails)
    assert state(modules) == before and not is_ours(weight)


@pytest.mark.parametrize("first_to_leave", [0, 1])
def test_contexts_nest_or_overlap_and_each_counts_its_own_time(modules, weight, first_to_leave):
    before, contexts = state(modules), [batch_invariant_gemms(), batch_invariant_gemms()]
    counters = [context.__enter__() for context in contexts]
    assert is_ours(weight)
    contexts.pop(first_to_leave).__exit__(None, None, None)
    assert is_ours(weight)
    contexts.pop().__exit__(None, None, None)
    assert [counters.pop(first_to_leave).gemms, counters.pop().gemms] == [1, 2]
    assert state(modules) == before


@pytest.mark.parametrize("left", [False, True])
def test_a_backward_on_another_thread_is_ours_and_counted_once(modules, weight, left):
    before = state(modules)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        calls = stack.enter_context(batch_invariant_gemms())
        loss = layer(weight).sum()
        if left:
            stack.close()
        thread.submit(loss.backward).result()
    assert weight.grad.eq(4).all() and state(modules) == before
    assert vars(calls) == vars(Calls(forward=1, input_gradient=1, weight_gradient=1)) and calls.gemms == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_after_leaving_is_ours(modules, weight, reentrant):
    def block(weight):
        return layer(weight).square()  # the square's backward comes first, and asks for the recomputation

    with batch_invariant_gemms() as calls:
        loss = checkpoint(block, weight, use_reentrant=reentrant).sum()
    loss.backward()
    assert weight.grad.isfinite().all() and calls.forward == 2


def test_a_delayed_weight_gradient_is_ours(modules, weight):
    with batch_invariant_gemms():
        later = modules[f"{TE}.module._common"].WeightGradStore().put([], is_ours)
    assert later(weight) and not is_ours(weight)


def test_a_backward_that_fails_after_leaving_restores_too(modules, weight):
    before = state(modules)
    with batch_invariant_gemms():
        loss = layer(weight).sum()
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert state(modules) == before


def pybind(parameters):
    function = mock.Mock(spec=["__call__"], __doc__=f"f({parameters}) -> list[object]\n\nText (more: text)")
    type(function).__signature__ = mock.PropertyMock(side_effect=ValueError)
    return function


def test_a_signature_is_read_from_a_pybind_docstring(modules, weight):
    modules[EXTENSION].rmsnorm_bwd = pybind(", ".join(f"arg{index}: torch.Tensor | None" for index in range(6)))
    with batch_invariant_gemms():
        assert is_ours(weight)


@pytest.mark.parametrize(
    "module, name, value, message",
    [
        (EXTENSION, "generic_gemm", pybind("A: object, B: object"), r"generic_gemm has the unknown signature \(A, B\)"),
        (EXTENSION, "rmsnorm_bwd", pybind("arg0: int"), r"rmsnorm_bwd has the unknown signature.*version 2\.21"),
        (f"{TE}.ops.basic.layer_norm", "layernorm_fwd", lambda x: x, r"layernorm_fwd has the unknown signature \(x\)"),
        (f"{TE}.ops.fuser", "_OperationFuserAutogradFunction", None, "_OperationFuserAutogradFunction is missing"),
        (f"{TE}.module._common", "WeightGradStore", object, r"WeightGradStore\.put is missing"),
        (f"{TE}.module.linear", "general_gemm", is_ours, "general_gemm that .* has replaced.*batch_invariant_mode"),
    ],
)
def test_an_unknown_transformer_engine_is_refused_untouched(modules, module, name, value, message):
    setattr(modules[module], name, value)
    before = state(modules)
    with pytest.raises(ValueError, match=message), batch_invariant_gemms():
        pass
    assert state(modules) == before


def test_fp8_and_grouped_gemms_are_refused(modules, weight):
    modules[f"{TE}.quantization"].FP8GlobalStateManager.is_fp8_enabled.return_value = True
    with batch_invariant_gemms():
        with pytest.raises(ValueError, match="FP8 .*autocast is enabled"):
            layer(weight)
        with pytest.raises(ValueError, match="grouped GEMMs.*moe_grouped_gemm=False"):
            modules[EXTENSION].te_general_grouped_gemm()


def test_without_transformer_engine_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, TE, None)
    with pytest.raises(ImportError, match=r"pip install .*megatron-gdp\[te\]"), batch_invariant_gemms():
        pass


def test_importing_the_package_imports_neither_transformer_engine_nor_megatron(tmp_path):
    (tmp_path / "transformer_engine.py").touch()
    code = f"""import sys; sys.path.insert(0, {str(tmp_path)!r})
import megatron_gdp.transformer_engine
assert not {{"transformer_engine", "megatron"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
