import torch

from megatron_gdp.layers.embedding import embed


def inputs(device):
    """Many rows for few tokens, where atomic sums would differ from run to run."""
    weight = torch.randn(7, 64, device=device).bfloat16().requires_grad_()
    tokens, gradient = torch.randint(5, (20_000,), device=device), torch.randn(20_000, 64, device=device).bfloat16()
    return weight, tokens, gradient, torch.stack([gradient[tokens == token].double().sum(0) for token in range(7)])


def test_gradient_is_summed_in_fp32_and_rounded_once(device):
    weight, tokens, gradient, exact = inputs(device)
    rows = embed(tokens, weight)
    assert torch.equal(rows, weight[tokens])
    rows.backward(gradient)
    torch.testing.assert_close(weight.grad.double(), exact, rtol=2**-8, atol=1e-3)


def test_main_grad_accumulates_and_repeats(device):
    weight, tokens, gradient, exact = inputs(device)
    totals = []
    for _ in range(5):
        weight.main_grad, weight.grad_added_to_main_grad = torch.ones(7, 64, device=device), False
        torch.autograd.grad(embed(tokens, weight), weight, gradient)
        assert weight.grad_added_to_main_grad
        totals.append(weight.main_grad)
    torch.testing.assert_close(totals[0].double(), exact + 1, rtol=0, atol=5e-3)
    assert all(torch.equal(total, totals[0]) for total in totals)
