import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.determinism.compare import difference
from megatron_gdp.ops.swiglu import swiglu


def with_gradient(x, dy):
    y = swiglu(x.requires_grad_())
    return y, *torch.autograd.grad(y, x, dy)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2**-8), (torch.float32, 2e-6)])
def test_output_and_gradient_agree_with_float64(device, dtype, tolerance):
    x, dy = (3 * torch.randn(3, 5, 160, device=device)).to(dtype), torch.randn(3, 5, 80, device=device).to(dtype)
    exact = x.double().requires_grad_()
    y = F.silu(exact[..., :80]) * exact[..., 80:]
    for got, want in zip(with_gradient(x, dy), (y, *torch.autograd.grad(y, exact, dy.double())), strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        assert (got - want).abs().max() <= tolerance * want.abs().max()


def test_saturated_gates_stay_finite(kernel_device):
    y, dx = with_gradient(torch.tensor([-1e4, 1e4, 2, 2], device=kernel_device), torch.ones(2, device=kernel_device))
    assert y.tolist() == [0, 2e4]
    assert dx.tolist() == [0, 2, 0, 1e4]


def test_rows_do_not_depend_on_their_batch(device):
    x = torch.randn(600, 74, device=device)
    for size in (1, 257):
        assert difference(torch.cat([swiglu(part) for part in x.split(size)]), swiglu(x)) is None


def test_no_rows(kernel_device):
    y, dx = with_gradient(torch.zeros(2, 0, 8, device=kernel_device), torch.zeros(2, 0, 4, device=kernel_device))
    assert (y.shape, dx.shape) == ((2, 0, 4), (2, 0, 8))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.empty(2**18 + 30, 8192, dtype=torch.bfloat16, device=device).normal_()
    dy = x[:, :4096].detach()
    for got, want in zip(with_gradient(x, dy), with_gradient(x[-60:].detach(), dy[-60:]), strict=True):
        assert difference(got[-60:], want) is None


@pytest.mark.parametrize(
    "x, message",
    [
        (torch.zeros(2, 7), r"x has shape \[2, 7\]; expected an even last axis"),
        (torch.zeros(()), r"x has shape \[\]"),
        (torch.zeros(2, 8, dtype=torch.float64), "x has dtype torch.float64"),
    ],
)
def test_errors_name_the_argument(x, message):
    with pytest.raises(ValueError, match=message):
        swiglu(x)
