"""Every case of the manifest: compiled on a GPU, interpreted without one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from megatron_gdp.determinism import evidence, manifest
from megatron_gdp.determinism.runner import REPRODUCE, run_steps
from megatron_gdp.determinism.trial import build_arguments
from megatron_gdp.ops.arithmetic import backend

ENTRIES = manifest.entries()
CASES = [
    pytest.param(entry, case, id=f"{entry.name}/{case.name}", marks=[pytest.mark.gpu] * case.gpu_only)
    for entry in ENTRIES.values()
    for case in entry.cases
]
CAPTURABLE = [name for name, entry in ENTRIES.items() if "graph" in entry.guarantees]
PORTABLE = [case for case in ENTRIES["gemm"].cases if case.portable]
CPU = torch.device("cpu")


@pytest.mark.parametrize(("entry", "case"), CASES)
def test_kernel_equals_its_reference(entry, case, device):
    """The interpreter is slow, so it regroups only each entry's first case. `determinism check` does the rest."""
    checks = [check for check in entry.checks(case) if check != "processes"]
    if device.type != "cuda":
        checks = checks[:1] + ["batch"] * ("batch" in checks and case is entry.cases[0])
    problems = [problem for outcome in run_steps(entry, case, device, checks) for problem in outcome.problems]
    assert not problems, "\n".join(problems)


class NoHostValues(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = {"tensor", "to", "cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__", "__float__"}
        assert function.__name__ not in waits
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CAPTURABLE)
def test_what_a_graph_must_hold_moves_no_value_to_or_from_the_host(name, monkeypatch):
    arguments = build_arguments(ENTRIES[name].cases[0], CPU)
    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", lambda *args, **options: None)
    monkeypatch.setattr(backend, "interpreted", True)
    with NoHostValues():
        ENTRIES[name].run(*arguments)


@pytest.mark.parametrize("case", PORTABLE, ids=lambda case: case.name)
def test_the_tensor_core_model_reproduces_the_recorded_products(case):
    record = evidence.read(manifest.evidence_path(None)).get("gemm")
    if record is None or record.outdated(ENTRIES["gemm"]):
        pytest.skip("there is no current evidence for the GEMM")
    [outcome] = run_steps(ENTRIES["gemm"], case, CPU, [REPRODUCE])
    assert str(outcome.digests) == record.results[case.name]
