import pytest
import torch

from megatron_gdp.ops import gated_delta_product


@pytest.fixture
def compile_whole(device):
    """Inductor on a GPU. On a CPU it would take a C++ compiler and a minute, so there the traced graphs run as is."""
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return lambda function, **options: torch.compile(function, fullgraph=True, backend=backend, **options)


def inputs(device, batch, tokens, sequences):
    """Two Householder steps, grouped keys, and widths that need padding."""
    shapes = [(tokens, 1, 20), (2 * tokens, 1, 20), (2 * tokens, 2, 12), (tokens, 2), (2 * tokens, 2)]
    q, k, v, g, beta = (torch.rand(batch, *shape, device=device).bfloat16() for shape in shapes)
    return [x.requires_grad_() for x in (q, k / 4, v, -g, beta, torch.randn(sequences, 2, 20, 12, device=device))]


def bytes_with_gradients(function, tensors, *rest):
    outs = [out for out in function(*tensors, *rest) if out is not None]
    grads = torch.autograd.grad(outs, tensors, outs, materialize_grads=True)
    return [x.contiguous().view(torch.uint8).tolist() for x in (*outs, *grads)]


def everything(q, k, v, g, beta, state, offsets=None):
    return gated_delta_product(q, k, v, g, beta, 2, 0.3, state, True, True, offsets)


def plain(q, k, v, g, beta, state):
    return gated_delta_product(q, k, v, None, beta, 2, max_beta=1)


@pytest.mark.parametrize("function", [everything, plain])
def test_compiled_calls_have_the_eager_bits_at_any_size_from_one_graph(device, compile_whole, function):
    compiled = compile_whole(function, dynamic=True)
    for stance, batch, tokens in [("default", 3, 37), ("fail_on_recompile", 5, 19)]:
        tensors = inputs(device, batch, tokens, batch)
        with torch.compiler.set_stance(stance):
            assert bytes_with_gradients(compiled, tensors) == bytes_with_gradients(function, tensors)


def test_compiled_calls_take_and_check_new_offsets(device, compile_whole):
    compiled, tensors = compile_whole(everything), inputs(device, 1, 50, 3)
    for offsets in torch.tensor([[0, 7, 7, 50], [0, 33, 49, 50]], device=device):
        assert bytes_with_gradients(compiled, tensors, offsets) == bytes_with_gradients(everything, tensors, offsets)
    with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
        compiled(*tensors, torch.tensor([0, 9, 8, 50], device=device))
