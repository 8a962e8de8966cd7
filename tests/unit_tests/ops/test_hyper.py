import functools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import Tensor

from megatron_gdp.ops.hyper import InputNorm, Mixing, expand_streams, hyper_connect, hyper_head, mean_of_streams

EPS = 1e-6
SHAPES = [(4, 128, torch.bfloat16), (4, 1100, torch.bfloat16), (4, 200, torch.float16), (2, 72, torch.float16)]
# Relative to a tensor's norm. A gradient passes through a few more roundings than an output does.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11}


@dataclass
class Inputs:
    streams: Tensor
    weight: Tensor
    bias: Tensor
    scales: Tensor
    gain: Tensor
    slope: Tensor  # the sublayer multiplies each channel by this

    @classmethod
    def random(cls, device, rows=40, count=4, width=128, dtype=torch.bfloat16, head=False):
        logits = count if head else count * (count + 2)
        found = (
            (3 * torch.randn(rows, count, width)).to(dtype),
            torch.randn(logits, count * width) * (count * width) ** -0.5,
            torch.randn(logits),
            torch.tensor([0.8] if head else [0.8, 1.1, 1.4]),
            (1 + 0.3 * torch.randn(width)).to(dtype),
            torch.randn(width).to(dtype),
        )
        return cls(*(tensor.to(device).requires_grad_() for tensor in found))

    def double(self):
        return Inputs(*(tensor.detach().double().requires_grad_() for tensor in vars(self).values()))

    @property
    def mixing(self):
        return Mixing(self.weight, self.bias, self.scales.split(1))

    def connect(self, streams=None, **options):
        streams = self.streams if streams is None else streams
        return hyper_connect(streams, lambda x: x * self.slope, self.mixing, InputNorm(self.gain, 1e-5), **options)

    def head(self, streams=None):
        return hyper_head(self.streams if streams is None else streams, self.mixing)

    def logits(self):
        x = self.streams.flatten(1)
        return x @ self.weight.T / (x.square().mean(1, keepdim=True) + EPS).sqrt()

    def defined_connect(self, iterations=20):
        count = self.streams.shape[1]
        sizes = [count, count, count * count]
        groups = zip(self.scales, self.logits().split(sizes, 1), self.bias.split(sizes), strict=True)
        pre, post, matrix = (scale * logits + bias for scale, logits, bias in groups)
        matrix = matrix.view(-1, count, count).softmax(2) + EPS
        for axis in [1] + [2, 1] * (iterations - 1):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
        x = torch.einsum("ri,rid->rd", pre.sigmoid() + EPS, self.streams)
        y = x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * self.gain * self.slope
        return torch.einsum("rj,rd->rjd", 2 * post.sigmoid(), y) + torch.einsum("rij,rid->rjd", matrix, self.streams)

    def defined_head(self):
        return torch.einsum("ri,rid->rd", (self.scales * self.logits() + self.bias).sigmoid() + EPS, self.streams)

    def results(self, output, upstream):
        """The output and every gradient, with the weight's and the bias's cut into pre, post and C."""
        gradients = torch.autograd.grad(output, list(vars(self).values()), upstream.to(output), allow_unused=True)
        found = {name: value for name, value in zip(vars(self), gradients, strict=True) if value is not None}
        count = self.streams.shape[1]
        for name in ("weight", "bias"):
            parts = found.pop(name).tensor_split([count, 2 * count])
            found |= {f"{name}[{index}]": part for index, part in enumerate(parts) if len(part)}
        return found | {"output": output.detach()}


def assert_near(got, wanted, dtype):
    assert got.keys() == wanted.keys()
    errors = {name: ((got[name] - wanted[name]).norm() / wanted[name].norm()).item() for name in got}
    limits = {name: ROUNDING[dtype] * (1 if name in ("output", "streams") else 4) for name in got}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("iterations", [1, 20])
@pytest.mark.parametrize(("count", "width", "dtype"), SHAPES)
def test_a_connection_and_its_gradients_match_the_definition(device, count, width, dtype, iterations):
    ours = Inputs.random(device, count=count, width=width, dtype=dtype)
    exact, upstream = ours.double(), torch.randn(ours.streams.shape).to(dtype)
    got = ours.results(ours.connect(sinkhorn_iterations=iterations), upstream)
    assert_near(got, exact.results(exact.defined_connect(iterations), upstream), dtype)


@pytest.mark.parametrize(("count", "width", "dtype"), SHAPES)
def test_the_head_and_its_gradients_match_the_definition(device, count, width, dtype):
    ours = Inputs.random(device, count=count, width=width, dtype=dtype, head=True)
    exact, upstream = ours.double(), torch.randn(40, width).to(dtype)
    assert_near(ours.results(ours.head(), upstream), exact.results(exact.defined_head(), upstream), dtype)


def test_the_gradient_through_the_rms_is_kept(device):
    """Two channels make it as large as the rest."""
    ours = Inputs.random(device, count=2, width=2, dtype=torch.float16, head=True)
    exact, upstream = ours.double(), torch.randn(40, 2).half()
    assert_near(ours.results(ours.head(), upstream), exact.results(exact.defined_head(), upstream), torch.float16)


def test_a_weight_counts_beyond_its_first_16_bits(device):
    inputs = Inputs.random(device, rows=1)
    with torch.no_grad():
        for tensor in (inputs.streams, inputs.gain, inputs.slope, inputs.scales):
            tensor.fill_(1.0)
        inputs.bias.zero_()
        inputs.weight.copy_(torch.tensor([1 + 2**-9, -1.0]).repeat(256))  # every logit is 0.5; in bf16 it would be 0
    wanted = 1 + 2 * torch.tensor(0.5).sigmoid().item()
    assert (inputs.connect() - wanted).abs().max() < 2**-7


@pytest.mark.parametrize("head", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_and_without_autograd(device, head):
    inputs = Inputs.random(device, rows=300, width=200, head=head)
    run = inputs.head if head else inputs.connect
    with torch.no_grad():
        inputs.streams[5] = torch.nan
    whole = run()
    upstream = torch.randn_like(whole)
    [gradient] = torch.autograd.grad(whole, inputs.streams, upstream)
    for rows in (slice(0, 1), slice(6, 9), slice(10, 43), slice(43, 300)):
        part = inputs.streams[rows]
        assert same_bits(torch.autograd.grad(run(part), part, upstream[rows])[0], gradient[rows])
        with torch.no_grad():
            assert same_bits(run(part), whole[rows]) and whole[rows].isfinite().all()


def test_gradients_repeat(device):
    inputs = Inputs.random(device, rows=600)
    upstream = torch.randn_like(inputs.streams)
    first, second = (inputs.results(inputs.connect(), upstream) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


def test_streams_are_overwritten_only_when_given_up_and_without_autograd(kernel_device):
    inputs = Inputs.random(kernel_device, rows=3)
    before = inputs.streams.detach().clone()
    wanted = inputs.connect(overwrite=True)
    with torch.no_grad():
        assert same_bits(inputs.connect(), wanted) and same_bits(inputs.streams, before)
        assert inputs.connect(before, overwrite=True) is before and same_bits(before, wanted)


def test_strided_streams_and_gradients(kernel_device):
    inputs = Inputs.random(kernel_device, rows=2, count=2, width=16)
    strided = inputs.streams.transpose(0, 1).contiguous().transpose(0, 1)
    upstream = inputs.streams.new_ones(()).expand_as(strided)
    connect = functools.partial(inputs.connect, sinkhorn_iterations=1)
    got, wanted = inputs.results(connect(strided), upstream), inputs.results(connect(), upstream.clone())
    assert all(same_bits(got[name], wanted[name]) for name in got)


@pytest.mark.parametrize("head", [False, True])
def test_no_rows_give_no_rows_and_zero_gradients(kernel_device, head):
    inputs = Inputs.random(kernel_device, rows=0, head=head)
    output = inputs.head() if head else inputs.connect()
    assert output.shape == ((0, 128) if head else (0, 4, 128))
    assert not any(value.any() for value in inputs.results(output, output.detach()).values())


@pytest.mark.parametrize(("rows", "launches"), [(0, 0), (3, 1)])
def test_the_head_is_one_kernel_and_eager_for_no_rows(kernel_device, rows, launches):
    with mock.patch("megatron_gdp.ops.hyper.head.launch") as launch:
        Inputs.random(kernel_device, rows=rows, head=True).head()
    assert launch.call_count == launches


def test_expansion_and_mean(device):
    x = torch.randn(5, 100, device=device).bfloat16().requires_grad_()
    other = torch.randn(5, 4, 100, device=device).bfloat16().requires_grad_()
    streams = expand_streams(x, 4)
    assert torch.equal(streams, torch.stack([x] * 4, 1))
    assert torch.equal(torch.autograd.grad(streams, x, other)[0], other.double().sum(1).bfloat16())
    mean = mean_of_streams(other)
    assert torch.equal(mean, other.double().mean(1).bfloat16())
    assert torch.equal(torch.autograd.grad(mean, other, x)[0], streams / 4)


def test_bad_arguments_are_named(device):
    inputs = Inputs.random(device, rows=2)
    streams, mixing, norm = inputs.streams, inputs.mixing, InputNorm(inputs.gain, 1e-5)
    good = {"streams": streams, "sublayer": lambda x: x, "mixing": mixing, "norm": norm}
    for message, change in {
        "streams has dtype torch.float32": {"streams": streams.float()},
        r"streams has shape \[2, 3, 128\]; expected 2 or 4 streams": {"streams": streams[:, :3]},
        "mixing.weight has dtype torch.bfloat16": {"mixing": mixing._replace(weight=mixing.weight.bfloat16())},
        r"mixing.bias has shape \[4\]; expected \[24\]": {"mixing": mixing._replace(bias=mixing.bias[:4])},
        "mixing.scales has 1 tensors; expected 3": {"mixing": mixing._replace(scales=mixing.scales[:1])},
        "mixing.eps is 0": {"mixing": mixing._replace(eps=0)},
        "norm.weight has shape": {"norm": norm._replace(weight=norm.weight[:5])},
        "sinkhorn_iterations is 0": {"sinkhorn_iterations": 0},
        "the sublayer's result has shape": {"sublayer": lambda x: x[:1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            hyper_connect(**good | change)
    with pytest.raises(ValueError, match=r"mixing.weight has shape \[24, 512\]; expected \[4, 512\]"):
        hyper_head(streams, mixing)
    with pytest.raises(ValueError, match="count is 3; expected 2 or 4"):
        expand_streams(streams[:, 0], 3)
