"""Faults planted around a real kernel are caught and named."""

from dataclasses import dataclass, replace

import pytest
import torch

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.compare import difference, digest
from megatron_gdp.determinism.entry import Case
from megatron_gdp.determinism.report import Key, Report, Status
from megatron_gdp.determinism.runner import run_case

SOUND = replace(manifest.entries()["arithmetic.exp2"], cases=[Case("ones", lambda d: (torch.ones(1024, device=d),))])


@dataclass
class State:
    rings: list


def problems(device, **changes):
    entry = replace(SOUND, **changes)
    return run_case(entry, entry.cases[0], device).problems


def flip(tensor, index):
    tensor.view(torch.int32)[index] ^= 1
    return tensor


def test_one_bit_of_a_result(device):
    assert problems(device) == []
    assert problems(device, run=lambda x: flip(SOUND.run(x), 700)) == [
        "result: 1 of 1024 elements differ, first at [700]: "
        "kernel 2.000000238418579 (0x40000001), reference 2.0 (0x40000000), 1 ulp apart"
    ]


def test_one_bit_of_a_nested_argument(device):
    case = Case("nested", lambda d: (1, State([None, (torch.randn(3, 5, device=d),)])))

    def run(_, state):
        flip(state.rings[1][0], (slice(1, 3), 4))

    [problem] = problems(device, cases=[case], run=run, reference=lambda *_: None)
    assert problem.startswith("arguments[1].rings[1][0]: 2 of 15 elements differ, first at [1, 4]")


def test_a_write_beside_a_view(device):
    def run(x):
        x.as_strided((9,), (1,)).zero_()

    def reference(x):
        x.zero_()

    case = Case("view", lambda d: (torch.ones(16, device=d)[:8],))
    [problem] = problems(device, cases=[case], run=run, reference=reference)
    assert problem.startswith("the buffer around arguments[0]: 1 of 16 elements differ, first at [8]")


def test_an_unwritten_output(device):
    [problem] = problems(device, run=torch.empty_like, reference=torch.zeros_like)
    assert "1024 of 1024 elements differ" in problem


def test_a_missing_result(device):
    assert problems(device, run=lambda x: None) == ["result: only the reference has it"]


def test_a_reference_that_calls_its_kernel(device):
    [problem] = problems(device, reference=SOUND.run)
    assert problem.startswith("the reference launched") and problem.endswith("unary_kernel")


def test_arguments_that_do_not_repeat(device):
    values = iter([1.0, 2.0])
    [problem] = problems(device, cases=[Case("drifting", lambda d: (torch.full((1024,), next(values), device=d),))])
    assert problem.startswith("the case built other arguments the second time")


def test_an_exception_is_a_failure(device):
    [problem] = problems(device, run=lambda x: 1 // 0)
    assert "ZeroDivisionError" in problem
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("run", "status"), [(SOUND.run, Status.EQUAL), (SOUND.reference, Status.FAILED)])
def test_an_entry_must_launch_its_kernels(device, run, status):
    entry = replace(SOUND, run=run)
    report = Report({entry.name: entry}, {"gpu": "a GPU"})
    report.add(Key(entry.name, "ones", "reference"), run_case(entry, entry.cases[0], device))
    assert report.status == status


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_zeros_differ_by_sign_and_nans_do_not(device, dtype):
    zero, nan = (torch.tensor(value, dtype=dtype, device=device) for value in (0.0, torch.nan))
    assert "kernel -0.0 (0x80" in difference(-zero, zero)
    assert difference(nan, zero) and difference(zero, nan)
    assert difference(-nan, nan) is None
    assert digest(-zero) != digest(zero) != digest(nan) == digest(-nan)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ulps_count_the_values_between(device, dtype):
    one, zero = (torch.tensor(value, dtype=dtype, device=device) for value in (1.0, 0.0))
    least = torch.nextafter(zero, one)
    assert difference(-one - 3 * torch.finfo(dtype).eps, -one).endswith(", 3 ulps apart")
    assert difference(-least, least).endswith(", 2 ulps apart")


def test_a_digest_sees_order_shape_and_every_bit_but_not_strides_or_the_device(device):
    x = torch.randn(4, 6, device=device)
    assert digest(x) == digest(x.T.contiguous().T) == digest(x.cpu())
    changed = [x.flip(0), x.view(6, 4), x.view(torch.int32), x[:0], -x]
    changed += [(x.view(torch.int32) ^ 1 << bit).view(x.dtype) for bit in range(31)]
    assert len(set(map(digest, [x, *changed]))) == len(changed) + 1
    assert digest(torch.arange(5, device=device)) == "c049a1e973130e5a"  # or else recorded evidence is void


def test_dtype_shape_integers_and_strides(device):
    x = torch.arange(6, device=device).view(2, 3)
    assert "torch.int32" in difference(x.int(), x)
    assert "[3, 2]" in difference(x.view(3, 2), x)
    assert "first at [1, 0]: kernel True (0x01), reference False (0x00)" in difference(x > 2, x > 3)
    assert difference(x.T.contiguous().T, x) is None
    assert difference(x[:0], x[:0]) is None
