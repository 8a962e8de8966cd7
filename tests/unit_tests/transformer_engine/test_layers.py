"""Transformer Engine's real layers under the context."""

import functools
import math
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from megatron_gdp.ops import matmul
from megatron_gdp.transformer_engine import batch_invariant_gemms, gemm
from megatron_gdp.transformer_engine.seams import KERNELS

WIDTH, EPS = 128, 0.01
RMS = {"normalization": "RMSNorm"}
LAYERS = {
    "Linear": ("Linear", {}),
    "LayerNormLinear": ("LayerNormLinear", {}),
    "LayerNormLinear, RMSNorm": ("LayerNormLinear", RMS | {"zero_centered_gamma": True, "bias": False}),
    "LayerNormMLP": ("LayerNormMLP", {"zero_centered_gamma": True}),
    "LayerNormMLP, GELU in the GEMM": ("LayerNormMLP", RMS),
    "LayerNormMLP, recomputed": ("LayerNormMLP", RMS | {"checkpoint": True}),
    "LayerNormMLP, SwiGLU": ("LayerNormMLP", RMS | {"activation": "swiglu"}),
    "RMSNorm": ("RMSNorm", {}),
    "LayerNorm": ("LayerNorm", {}),
}
every_layer = pytest.mark.parametrize("name", LAYERS)
linear_layers = pytest.mark.parametrize("name", ["Linear", "LayerNormLinear", "LayerNormMLP"])


@pytest.fixture
def build(te, device):
    def build(name, width=WIDTH, **more):
        kind, options = LAYERS[name]
        if "SwiGLU" in name and device.type == "cpu":
            pytest.skip("Transformer Engine's own SwiGLU needs a CUDA device")
        if kind != "Linear":
            more["eps"] = EPS
        sizes = [width] if kind.endswith("Norm") else [width, width]
        layer = getattr(te, kind)(*sizes, params_dtype=torch.bfloat16, device=device, **options, **more)
        if "in the GEMM" in name:
            vars(layer)["bias_gelu_nvfusion"] = False
        for parameter in layer.parameters():
            parameter.detach().normal_(std=0.1 if parameter.dim() == 2 else 0.7)
        return layer

    return build


def exact(name, layer, x):
    """The layer's formula in float64."""
    kind, options = LAYERS[name]
    weights, x = {key: value.double() for key, value in layer.named_parameters() if value.numel()}, x.double()
    if kind != "Linear":
        prefix = "" if kind.endswith("Norm") else "layer_norm_"
        gain, bias = weights[f"{prefix}weight"] + options.get("zero_centered_gamma", 0), weights.get(f"{prefix}bias")
        x = F.rms_norm(x, [WIDTH], gain, EPS) if bias is None else F.layer_norm(x, [WIDTH], gain, bias, EPS)
    if kind == "LayerNormMLP":
        x = F.linear(x, weights["fc1_weight"], weights["fc1_bias"])
        x = F.silu(x[..., :WIDTH]) * x[..., WIDTH:] if "SwiGLU" in name else F.gelu(x, approximate="tanh")
        return F.linear(x, weights["fc2_weight"], weights["fc2_bias"])
    return F.linear(x, weights["weight"], weights.get("bias")) if kind.endswith("Linear") else x


def gradients(layer, x, y, dy):
    for leaf in (leaves := [x, *layer.parameters()]):
        leaf.grad = None
    y.backward(dy.to(y.dtype))
    return [leaf.grad for leaf in leaves if leaf.numel() or leaf is x]


def step(layer, x, dy, forward=None):
    """The output and every gradient."""
    x = x.detach().requires_grad_()
    y = (forward or layer)(x)
    return [y.detach(), *gradients(layer, x, y, dy)]


@every_layer
def test_a_layer_agrees_with_float64_and_every_gemm_is_ours(te, build, random, assert_rounded, name):
    layer, x, dy = build(name), random(5, 3, WIDTH), random(5, 3, WIDTH)
    theirs = te.cpp_extensions.gemm  # whose general_gemm asks for a workspace at each call
    with (
        mock.patch.object(theirs, "get_cublas_workspace", wraps=theirs.get_cublas_workspace) as issued,
        batch_invariant_gemms() as calls,
    ):
        got = step(layer, x, dy)
    matrices = sum(parameter.dim() == 2 for parameter in layer.parameters())
    assert calls.gemms == issued.call_count
    assert (calls.input_gradient, calls.weight_gradient) == (matrices, matrices)
    assert (calls.forward, calls.norm) == ((3, 2) if "recomputed" in name else (matrices, name != "Linear"))
    assert calls.norm_gradient == (name != "Linear")
    for found, want in zip(got, step(layer, x, dy, functools.partial(exact, name, layer)), strict=True):
        assert_rounded(found, want, 4)


@pytest.mark.gpu
@every_layer
def test_a_layer_agrees_with_native_which_comes_back_afterwards(build, random, assert_rounded, name, assert_same):
    layer, x, dy = build(name), random(5, 3, WIDTH), random(5, 3, WIDTH)
    before = step(layer, x, dy)
    with batch_invariant_gemms() as calls:
        ours = step(layer, x, dy)
    counted = dict(vars(calls))
    assert_same(step(layer, x, dy), before)
    assert vars(calls) == counted
    for found, want in zip(ours, before, strict=True):
        assert_rounded(found, want, 8)


@every_layer
def test_rows_do_not_depend_on_their_batch_its_padding_or_its_strides(build, random, name, assert_same):
    layer, x, dy = build(name), random(600, WIDTH), random(600, WIDTH)
    with batch_invariant_gemms():
        whole = step(layer, x, dy)[:2]
        for rows in (slice(1), slice(5, 37), slice(300, 557), slice(0)):
            assert_same(step(layer, x[rows], dy[rows])[:2], [each[rows] for each in whole])
        padded = x.new_full((16, 2, WIDTH + 3), math.nan).transpose(0, 1)[..., 1:-2]
        padded[1, :9] = x[:9]
        with torch.no_grad():
            assert_same(layer(padded)[1, :9], whole[0][:9])


@pytest.mark.gpu
@linear_layers
def test_rows_of_a_long_sum_do_not_depend_on_their_batch(build, random, name, assert_same):
    """Here cuBLAS's do."""
    layer, x = build(name, 8192), random(2100, 8192)
    with batch_invariant_gemms(), torch.no_grad():
        whole = layer(x)
        for rows in (1, 32, 128):
            assert_same(layer(x[:rows]), whole[:rows])


@every_layer
def test_a_backward_after_leaving_has_the_same_bits(build, random, name, assert_same):
    layer, x, dy = build(name), random(5, 3, WIDTH).requires_grad_(), random(5, 3, WIDTH)
    with batch_invariant_gemms() as inside:
        expected = step(layer, x, dy)[1:]
    with batch_invariant_gemms() as calls:
        y = layer(x)
    assert_same(gradients(layer, x, y, dy), expected)
    assert vars(calls) == vars(inside)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("owner", ["torch", "te"])
def test_a_recomputation_after_leaving_has_the_same_bits(te, build, random, owner, reentrant, assert_same):
    layer, x, dy = build("LayerNormLinear"), random(15, WIDTH).requires_grad_(), random(15, WIDTH)
    block = torch.nn.Sequential(layer, torch.nn.Tanh())
    with batch_invariant_gemms():
        expected = step(block, x, dy)[1:]
    with batch_invariant_gemms() as calls:
        y = (te.checkpoint if owner == "te" else checkpoint)(block, x, use_reentrant=reentrant)
    assert_same(gradients(block, x, y, dy), expected)
    assert calls.forward == 2


def test_a_delayed_weight_gradient_after_leaving_is_ours(build, random, assert_same):
    layer, x, dy = build("Linear", delay_wgrad_compute=True), random(15, WIDTH), random(15, WIDTH)
    with batch_invariant_gemms() as calls:
        layer(x).backward(dy)
    assert calls.weight_gradient == 0
    layer.backward_dw()
    assert_same(layer.weight.grad, matmul(dy.T, x))
    assert calls.weight_gradient == 1


def test_microbatches_accumulate_into_main_grad_unrounded(build, random, assert_rounded):
    layer, x, dy = build("Linear", fuse_wgrad_accumulation=True), random(3, 15, WIDTH), random(3, 15, WIDTH)
    layer.weight.main_grad = torch.full_like(layer.weight, math.nan, dtype=torch.float32)
    with batch_invariant_gemms():
        for index in range(3):
            layer(x[index], is_first_microbatch=index == 0).backward(dy[index])
    assert_rounded(layer.weight.main_grad, dy.double().flatten(0, 1).T @ x.double().flatten(0, 1), 2**-10)
    assert_rounded(layer.bias.grad, dy.double().sum((0, 1)), 3)


@linear_layers
def test_the_kernel_reads_each_weight_where_it_lies(build, random, name):
    layer = build(name)
    with mock.patch.object(gemm, "matmul", wraps=matmul) as spy, batch_invariant_gemms():
        step(layer, random(15, WIDTH), random(15, WIDTH))
    read = [call.args[1].data_ptr() for call in spy.call_args_list]
    assert all(read.count(weight.data_ptr()) == 2 for weight in layer.parameters() if weight.dim() == 2)


@pytest.mark.gpu
@linear_layers
def test_a_forward_allocates_nothing_like_a_weight_eagerly_or_in_a_graph(build, random, name, assert_same):
    layer, x, graph = build(name, 8192), random(32, 8192), torch.cuda.CUDAGraph()
    weight = next(parameter for parameter in layer.parameters() if parameter.dim() == 2)

    def measured():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return layer(x), torch.cuda.max_memory_allocated() - before

    with batch_invariant_gemms():
        layer(x)  # Transformer Engine allocates cuBLAS's workspace at first, used or not
        training = measured()[1]
        with torch.no_grad(), torch.cuda.graph(graph):
            replayed, captured = measured()
    assert 0 < min(training, captured) and max(training, captured) < weight.nbytes / 16
    for tensor in (weight.detach(), x):
        tensor.normal_(std=0.1)
    x[20:] = math.nan
    graph.replay()
    with batch_invariant_gemms():
        assert_same(replayed[:20], layer(x[:20]).detach())


@pytest.mark.gpu
def test_a_graphed_layer_trains_with_the_same_bits_after_leaving(te, build, random, assert_same):
    layer, x, dy = build("LayerNormLinear"), random(15, WIDTH), random(15, WIDTH)
    twin = build("LayerNormLinear")
    twin.load_state_dict(layer.state_dict())
    with batch_invariant_gemms():
        expected = step(layer, x, dy)
        graphed = te.make_graphed_callables(twin, (random(15, WIDTH).requires_grad_(),))
    assert_same(step(twin, x, dy, graphed), expected)


@pytest.mark.gpu
@linear_layers
def test_an_fp8_autocast_is_refused(te, build, random, name):
    layer = build(name)
    with pytest.raises(ValueError, match="does not support FP8"), batch_invariant_gemms(), te.autocast():
        layer(random(32, WIDTH))


def test_an_fp8_tensor_and_overlap_are_refused(te, random, device):
    x, data = random(32, WIDTH), torch.zeros(32, WIDTH, dtype=torch.uint8, device=device)
    scale, kind = torch.ones(1, device=device), te.constants.DType.kFloat8E4M3
    fp8 = te.Float8Tensor(x.shape, x.dtype, data=data, fp8_scale_inv=scale, fp8_dtype=kind, device=device)
    with batch_invariant_gemms():
        with pytest.raises(ValueError, match=r"FP8 .*\(A is a Float8Tensor\)"):
            te.cpp_extensions.general_gemm(fp8, x)
        with pytest.raises(ValueError, match="communication overlap"):
            te.cpp_extensions.general_gemm(x, x, ub=object(), ub_type=te.cpp_extensions.CommOverlapType.AG)


def test_no_module_keeps_a_native_kernel_inside_or_ours_afterwards(te):
    def bound():
        modules = [module for name, module in sys.modules.items() if name.startswith("transformer_engine")]
        return [vars(module).get(ours.__name__) for module in modules for ours in KERNELS if module is not te.jit]

    before = bound()
    with batch_invariant_gemms():
        assert set(bound()) == {None, *KERNELS}
    assert bound() == before and not set(before) & set(KERNELS)
