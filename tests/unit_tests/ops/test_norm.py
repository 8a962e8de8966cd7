import math

import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.determinism.compare import difference
from megatron_gdp.ops.norm import backward, forward, gated_rms_norm, rms_norm

# Half an ulp for the one rounding, and a little for the fp32 arithmetic.
TOLERANCE = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2e-6}
KINDS = ["plain", "gate first", "norm first"]
EPS = 1e-5


def inputs(kind, shape, device, dtype=torch.bfloat16):
    """x, weight and, unless plain, the gate."""
    shapes = [shape, shape[-1:]] + [shape] * (kind != "plain")
    return [torch.randn(size, device=device).to(dtype).requires_grad_() for size in shapes]


def norm(kind, x, weight, gate=None):
    if kind == "plain":
        return rms_norm(x, weight, EPS)
    group_size = x.shape[-1] // 3
    return gated_rms_norm(x, gate, weight, group_size=group_size, eps=EPS, norm_before_gate=kind == "norm first")


def definition(kind, x, weight, gate=None):
    groups = (x * F.silu(gate) if kind == "gate first" else x).unflatten(-1, (1 if kind == "plain" else 3, -1))
    y = F.rms_norm(groups, groups.shape[-1:], eps=EPS).flatten(-2) * weight
    return y * F.silu(gate) if kind == "norm first" else y


def with_gradients(function, kind, tensors, dy):
    y = function(kind, *tensors)
    return y, *torch.autograd.grad(y, tensors, dy)


@pytest.mark.parametrize(
    "kind, dtype",
    [*((kind, torch.float32) for kind in KINDS), ("plain", torch.bfloat16), ("gate first", torch.float16)],
)
def test_output_and_gradients_agree_with_float64(device, kind, dtype):
    ours = inputs(kind, (3, 50, 240), device, dtype)
    dy = torch.randn_like(ours[0])
    exact = with_gradients(
        definition, kind, [tensor.detach().double().requires_grad_() for tensor in ours], dy.double()
    )
    for got, want in zip(with_gradients(norm, kind, ours, dy), exact, strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        assert (got - want).abs().max() <= TOLERANCE[dtype] * want.abs().max()


def test_closed_forms(kernel_device):
    x = torch.tensor([[0.0, 0.0], [3e-3, -3e-3], [6e4, -6e4]], device=kernel_device)
    y = rms_norm(x, torch.tensor([1.0, 2.0], device=kernel_device), 16e-6)
    torch.testing.assert_close(y.cpu(), torch.tensor([[0.0, 0.0], [0.6, -1.2], [1.0, -2.0]]))


def test_a_zero_centred_weight_gets_its_one_in_fp32(kernel_device):
    x, weight = inputs("plain", (5, 240), kernel_device)
    weight, dy = weight / 64, torch.randn_like(x)  # 1 + weight would lose most of its bits in bf16
    got = with_gradients(lambda _, x, w: rms_norm(x, w, EPS, zero_centered=True), "plain", [x, weight], dy)
    want = with_gradients(lambda _, x, w: rms_norm(x, 1 + w.float(), EPS), "plain", [x, weight], dy)
    assert all(difference(*pair) is None for pair in zip(got, want, strict=True))


def test_a_weight_that_the_groups_share_acts_like_its_repetition(kernel_device):
    x, weight, gate = inputs("norm first", (19, 240), kernel_device, torch.float32)
    tensors, dy = [x, weight[:80], gate], torch.randn_like(x)
    want = with_gradients(lambda kind, x, w, gate: norm(kind, x, w.repeat(3), gate), "norm first", tensors, dy)
    torch.testing.assert_close(with_gradients(norm, "norm first", tensors, dy), want)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_do_not_depend_on_their_batch(device, kind):
    x, weight, *gate = (tensor.detach() for tensor in inputs(kind, (4096, 240), device, torch.float32))
    whole = norm(kind, x, weight, *gate)
    for size in (1, 255, 256, 257):
        parts = zip(*(tensor.split(size) for tensor in (x, *gate)), strict=True)
        assert difference(torch.cat([norm(kind, rows, weight, *gates) for rows, *gates in parts]), whole) is None


def test_launch_settings_and_strides_change_no_bit(kernel_device, monkeypatch):
    tensors = inputs("gate first", (19, 240), kernel_device, torch.float32)
    dy = torch.randn_like(tensors[0])
    want = with_gradients(norm, "gate first", tensors, dy)
    monkeypatch.setattr(forward, "ELEMENTS_PER_WARP", 32)
    monkeypatch.setattr(backward, "ELEMENTS_PER_WARP", 32)
    monkeypatch.setattr(backward, "STAGES", 1)
    *spaced, dy = (tensor.repeat_interleave(2, -1)[..., ::2] for tensor in (*tensors, dy))
    for got, expected in zip(with_gradients(norm, "gate first", spaced, dy), want, strict=True):
        assert difference(got, expected) is None


def test_no_rows(kernel_device):
    tensors = inputs("gate first", (0, 240), kernel_device, torch.float32)
    y, dx, dweight, dgate = with_gradients(norm, "gate first", tensors, torch.empty_like(tensors[0]))
    assert y.shape == dx.shape == dgate.shape == (0, 240)
    assert torch.equal(dweight, torch.zeros_like(tensors[1]))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.empty(2**21 + 300, 1024, dtype=torch.bfloat16, device=device).normal_().requires_grad_()
    weight = torch.randn(1024, device=device).bfloat16().requires_grad_()
    dy = torch.zeros_like(x)
    dy[-300:].normal_()
    y, dx, dweight = with_gradients(norm, "plain", [x, weight], dy)
    tail = with_gradients(norm, "plain", [x[-300:], weight], dy[-300:])
    for got, want in zip((y[-300:], dx[-300:], dweight), tail, strict=True):
        assert difference(got, want) is None


X, WEIGHT = torch.zeros(2, 12), torch.zeros(12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: rms_norm(X.long(), WEIGHT, EPS), "x has dtype torch.int64"),
        (lambda: rms_norm(X[:, :0], WEIGHT[:0], EPS), r"x has shape \[2, 0\]"),
        (lambda: rms_norm(torch.zeros(65537), torch.zeros(65537), EPS), "expected 1 to 65536 channels"),
        (lambda: rms_norm(X, WEIGHT[:6], EPS), r"weight has shape \[6\]; expected \[12\]"),
        (lambda: rms_norm(X, WEIGHT.to("meta"), EPS), "weight is on device meta"),
        (lambda: rms_norm(X, WEIGHT, 0.0), "eps is 0.0"),
        (lambda: rms_norm(X, WEIGHT, math.nan), "eps is nan"),
        (lambda: rms_norm(X, WEIGHT, None), "eps is None"),
        (lambda: gated_rms_norm(X, X[:1], WEIGHT, group_size=6, eps=EPS), r"gate has shape \[1, 12\]"),
        (lambda: gated_rms_norm(X, X, WEIGHT, group_size=5, eps=EPS), "group_size is 5; expected a divisor"),
        (lambda: gated_rms_norm(X, X, WEIGHT, group_size=0, eps=EPS), "group_size is 0"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
