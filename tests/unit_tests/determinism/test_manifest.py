"""Every case of the manifest: compiled on a GPU, interpreted without one."""

import pytest

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.runner import run_case

CASES = [
    pytest.param(entry, case, id=f"{entry.name}/{case.name}", marks=[pytest.mark.gpu] * case.gpu_only)
    for entry in manifest.entries().values()
    for case in entry.cases
]


@pytest.mark.parametrize(("entry", "case"), CASES)
def test_kernel_equals_its_reference(entry, case, device):
    outcome = run_case(entry, case, device)
    assert not outcome.problems, "\n".join(outcome.problems)
