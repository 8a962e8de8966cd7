"""The stand-ins, called as Transformer Engine calls them, against float64. None of this needs Transformer Engine."""

import enum
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.ops import linear, matmul, rms_norm
from megatron_gdp.transformer_engine import gemm, norms

DType = enum.Enum("DType", "kFloat32 kFloat16 kBFloat16 kFloat8E4M3")
FP32 = 2**-12  # of a bf16 rounding: 16 roundings of fp32
EPS = 0.3  # large, so that a backward that lost it would be seen


class Quantized(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def call(A, B, layout="TN", **options):
    unused = {"bias_type": DType.kBFloat16, "workspace": None, "workspace_size": 0, "use_split_accumulator": False}
    defaults = dict.fromkeys(["D", "quantizer", "output_dtype", "bias", "gelu", "gelu_in", "grad"])
    return gemm.generic_gemm(
        A, layout[0] == "T", B, layout[1] == "T", **unused | defaults | {"accumulate": False} | options
    )


def gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize("leading", [(), (7,), (3, 5)])
def test_the_three_layouts_have_the_bits_of_linear(random, assert_rounded, leading, assert_same):
    leaves = [random(*leading, 32).requires_grad_(), random(48, 32).requires_grad_(), random(48).requires_grad_()]
    (x, weight, bias), dy = leaves, random(*leading, 48)
    y, *others = call(weight, x, bias=bias)
    assert others == [None] * 3 and y._base is None and not y.requires_grad
    got = [y, call(weight, dy, "NN", grad=True)[0], *call(x, dy, "NT", grad=True, bias=bias)[:2]]
    ours, exact = linear(*leaves), F.linear(*(leaf.double() for leaf in leaves))
    assert_same(got, [ours, *torch.autograd.grad(ours, leaves, dy)])
    for found, want in zip(got, [exact, *torch.autograd.grad(exact, leaves, dy.double())], strict=True):
        assert_rounded(found, want, 2)


@pytest.mark.parametrize(
    "alpha, beta, accumulate", [(1, None, True), (1, 0.0, True), (0.3, None, False), (0.3, 1.0, True), (1, -0.7, True)]
)
def test_alpha_and_beta_in_fp32(random, assert_rounded, alpha, beta, accumulate):
    weight, x, bias, before = random(48, 32), random(3, 5, 32), random(48), random(3, 5, 48).float()
    kept = accumulate if beta is None else beta
    D = before.clone() if kept else torch.full_like(before, math.nan)
    out = call(weight, x, D=D, bias=bias, alpha=alpha, beta=beta, accumulate=accumulate)[0]
    assert out is D
    assert_rounded(out, alpha * x.double() @ weight.double().T + bias + kept * before.double(), FP32)


def test_a_weight_gradient_joins_main_grad_unrounded(random, assert_rounded):
    x, dy, before = random(3, 5, 32), random(3, 5, 48), random(48, 32).float()
    options = {"grad": True, "accumulate": True, "output_dtype": DType.kFloat32, "bias": random(48)}
    main_grad, dbias, *_ = call(x, dy, "NT", D=before.clone(), **options)
    assert_rounded(main_grad, before + dy.double().flatten(0, 1).T @ x.double().flatten(0, 1), FP32)
    assert_rounded(dbias, dy.double().sum((0, 1)), FP32)


def test_no_rows_give_zeros_or_leave_main_grad_alone(random, assert_same):
    weight, x, dy, before = random(48, 32), random(2, 0, 32), random(2, 0, 48), random(48, 32).float()
    assert call(weight, x, gelu=True)[0].shape == dy.shape and call(weight, dy, "NN", grad=True)[0].shape == x.shape
    dweight, dbias, *_ = call(x, dy, "NT", grad=True, bias=random(48), D=torch.full_like(weight, math.nan))
    assert_same([dweight, dbias], [torch.zeros_like(weight), weight.new_zeros(48)])
    assert torch.equal(call(x, dy, "NT", grad=True, D=before.clone(), accumulate=True)[0], before)


def test_strided_operands_are_read_in_place(random, assert_same):
    weight, x = random(48, 32), random(15, 32)
    views = [torch.full((len(t) + 2, 67), math.nan).to(t)[1:-1, 1:65:2].copy_(t) for t in (weight, x)]
    with mock.patch.object(gemm, "matmul", wraps=matmul) as spy:
        assert_same(call(*views)[0], call(weight, x)[0])
    assert [operand.data_ptr() for operand in spy.call_args_list[0].args] == [view.data_ptr() for view in views[::-1]]
    assert_same(call(weight, x.view(3, 5, 32).transpose(0, 1))[0].transpose(0, 1), linear(x, weight).view(3, 5, 48))


@pytest.mark.parametrize("into", [False, True])
def test_the_gelu_arguments(random, assert_rounded, into, assert_same):
    weight, x, bias, dy = random(48, 32) / 4, random(3, 5, 32), random(48), random(3, 5, 32)
    D = random(3, 5, 48) if into else None
    y, _, before, _ = call(weight, x, bias=bias, gelu=True, D=D)
    assert_same(before, linear(x, weight, bias))
    assert (y is D) == into
    exact = before.double().requires_grad_()
    assert_rounded(y, gelu(exact))
    dx, *others = call(weight.T, dy, "NN", grad=True, gelu=True, gelu_in=before, D=D)
    assert_rounded(dx, torch.autograd.grad(gelu(exact), exact, dy.double() @ weight.double().T)[0], 2)
    assert others == [None] * 3


def test_the_fused_bias_and_gelu(random, assert_rounded):
    x, bias, dy = (3 * random(3, 5, 48).float()).requires_grad_(), random(48).float().requires_grad_(), random(3, 5, 48)
    exact = gelu(x.double() + bias)
    got = [gemm.bias_gelu_fused(x, bias), *gemm.bgrad_dgelu_fused(dy, x, bias)]
    for found, want in zip(got, [exact, *torch.autograd.grad(exact, [bias, x], dy.double())], strict=True):
        assert_rounded(found, want, 4 * FP32)
    saturated, absent = x.new_tensor([-1e4, 1e4]), x.new_empty(0)
    assert gemm.bias_gelu_fused(saturated, absent).tolist() == [0, 1e4]
    dbias, dx = gemm.bgrad_dgelu_fused(torch.ones_like(saturated), saturated, absent)
    assert (dbias, dx.tolist()) == (None, [0, 1])


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("centred", [False, True])
def test_the_norms_and_their_gradients(random, assert_rounded, centred, zero_centered):
    leaves = [tensor.float().requires_grad_() for tensor in (random(3, 7, 40) + 2, random(40), random(40))]
    (x, weight, bias), dy = leaves, random(3, 7, 40).float()
    options, gain = (EPS, None, None, DType.kFloat32, 0, zero_centered), weight.double() + zero_centered
    if centred:
        y, mu, saved = norms.layernorm_fwd(x, weight, bias, *options)
        got = [y, *norms.layernorm_bwd(dy, x, mu, saved, weight, 0, zero_centered)]
        exact = F.layer_norm(x.double(), [40], gain, bias.double(), EPS)
    else:
        y, _, saved = norms.rmsnorm_fwd(x, weight, *options)
        got = [y, *norms.rmsnorm_bwd(dy, x, saved, weight, 0, zero_centered)]
        exact = F.rms_norm(x.double(), [40], gain, EPS)
        assert torch.equal(norms.rmsnorm_bwd_add(dy, x, dy, saved, weight, 0, zero_centered)[0], got[1] + dy)
    wanted = [exact, *torch.autograd.grad(exact, leaves[: len(got) - 1], dy.double())]
    for found, want in zip(got, wanted, strict=True):
        assert_rounded(found, want, FP32)


def test_a_norm_fills_its_buffer_and_rounds_once(random, assert_same):
    x, weight, out = random(3, 7, 40), random(40), random(3, 7, 40).float()
    assert norms.rmsnorm_fwd(x, weight, EPS, out, None, DType.kFloat32, 0, False)[0] is out
    assert_same(out, rms_norm(x.float(), weight, EPS))


def test_layer_norm_of_no_rows_and_of_a_large_mean(random, assert_rounded):
    weight, options = random(40), (1e-5, None, None, DType.kFloat32, 0, False)
    x = random(5, 40).float() + 1000
    assert_rounded(
        norms.layernorm_fwd(x, weight, None, *options)[0], F.layer_norm(x.double(), [40], weight.double()), 0.1
    )
    y, mu, saved = norms.layernorm_fwd(x[:0], weight, weight, *options)
    dx, dweight, dbias = norms.layernorm_bwd(y, x[:0], mu, saved, weight, 0, False)
    assert dx.shape == (0, 40) and not dweight.any() and not dbias.any()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"quantizer": 1}, r"FP8 .*\(quantizer is a int\)"),
        ({"A": object()}, r"FP8 .*\(A is a object\)"),
        ({"B": torch.zeros(2, 4).as_subclass(Quantized)}, r"FP8 .*\(B is a Quantized\)"),
        ({"output_dtype": DType.kFloat8E4M3}, r"FP8 .*\(output_dtype is kFloat8E4M3\)"),
        ({"A": torch.zeros(3, 4, dtype=torch.float8_e4m3fn)}, "A has dtype torch.float8_e4m3fn"),
        ({"comm_overlap": object()}, "communication overlap.*tp_comm_overlap=False"),
        ({"comm_type": 0}, "communication overlap"),
        ({"extra_output": torch.zeros(1)}, "communication overlap"),
        ({"bulk_overlap": True}, "communication overlap"),
        ({"B": torch.zeros(2, 4).half()}, "B has dtype torch.float16; expected torch.float32"),
        ({"B": torch.zeros(2, 5)}, r"A has shape \[3, 4\] and B \[2, 5\]"),
        ({"beta": 0.5}, "beta is 0.5"),
        ({"D": None, "accumulate": True}, "beta is 1.0"),
        ({"D": torch.zeros(3, 2)}, r"D has shape \[3, 2\]; expected \[2, 3\]"),
        ({"D": torch.zeros(3, 2).T}, "D has strides"),
        ({"output_dtype": DType.kFloat16}, "D has dtype torch.float32; expected torch.float16"),
        ({"bias": torch.zeros(4), "alpha": 2}, r"bias has shape \[4\]"),
        ({"gelu": True, "grad": True}, "without gelu_in"),
    ],
)
def test_a_gemm_refuses_by_name_before_it_writes(options, message):
    D = torch.ones(2, 3)
    with pytest.raises(ValueError, match=message):
        call(**{"A": torch.zeros(3, 4), "B": torch.zeros(2, 4), "D": D} | options)
    assert D.eq(1).all()


def test_a_norm_refuses_by_name():
    x, weight = torch.zeros(2, 4), torch.zeros(4)
    with pytest.raises(ValueError, match=r"FP8 .*\(quantizer is a int\)"):
        norms.rmsnorm_fwd(x, weight, EPS, None, 1, DType.kFloat32, 0, False)
    with pytest.raises(ValueError, match=r"weight has shape \[3\]; expected \[4\]"):
        norms.layernorm_fwd(x, weight[:3], None, EPS, None, None, DType.kFloat32, 0, False)
    with pytest.raises(ValueError, match="a norm whose forward ran outside"):
        norms.rmsnorm_bwd(x, x, torch.ones(2), weight, 0, False)
