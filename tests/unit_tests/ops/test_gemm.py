import dataclasses
import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.determinism.compare import difference
from megatron_gdp.ops.arithmetic.fma import fused_multiply_add
from megatron_gdp.ops.gemm import linear, matmul
from megatron_gdp.ops.gemm.kernel import launch_gemm
from megatron_gdp.ops.gemm.reference import gemm_reference
from megatron_gdp.ops.gemm.tiles import TILES, Tile, tile_for
from megatron_gdp.ops.partial_sums import sum_partials

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Half an ulp for the one rounding, and a little for the fp32 sum.
TOLERANCE = {BF16: 2**-8, FP16: 2**-11, FP32: 2e-6}


def random(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def error(got, exact):
    return ((got.double() - exact).abs().max() / exact.abs().max()).item()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_output_and_gradients_agree_with_float64(device, dtype):
    shapes = (3, 100, 96), (80, 96), (80,), (3, 100, 80)
    ours = [random(*shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    y, y_exact = linear(*ours[:3], residual=ours[3]), F.linear(*exact[:3]) + exact[3]
    dy = torch.randn_like(y)
    grads = torch.autograd.grad(y, ours, dy)
    for got, want in zip((y, *grads), (y_exact, *torch.autograd.grad(y_exact, exact, dy.double())), strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        assert error(got, want) <= TOLERANCE[dtype]


def test_bias_and_residual_join_before_the_only_rounding(kernel_device):
    x, weight, bias, residual = (
        torch.tensor(values, dtype=BF16, device=kernel_device) for values in ([256, 1], [[1, 1]], [0.5], [-256])
    )
    assert linear(x, weight, bias, residual=residual).item() == 1.5


@pytest.mark.parametrize(
    ("rows", "columns", "want"),
    [
        (1, 1024, (16, 16)),
        (128, 2048, (32, 64)),
        (256, 4096, (64, 128)),
        (32, 131072, (32, 64)),
        (8192, 1024, (128, 256)),
    ],
)
def test_the_smallest_tile_that_needs_one_wave_is_chosen(rows, columns, want):
    assert dataclasses.astuple(tile_for(rows, columns, 132))[:2] == want


# The last keeps its settings tested whether or not the package uses them.
EVERY_TILE = [*TILES, Tile(32, 64, 64, 4, 3, tma=True, swap=True)]


@pytest.mark.parametrize("tile", EVERY_TILE, ids=lambda tile: "-".join(map(str, dataclasses.astuple(tile))))
@pytest.mark.parametrize("product", ["forward", "input gradient", "weight gradient"])
def test_every_tile_gives_the_bits_of_the_reference(kernel_device, tile, product):
    rows, columns, depth = tile.rows + 16, tile.columns // 16 * 16 + 16, tile.depth + 16
    a, b = random(rows, depth, device=kernel_device), random(depth, columns, device=kernel_device)
    if product == "forward":
        b = b.T.contiguous().T
    got = random(rows, columns, device=kernel_device, dtype=FP32 if product == "weight gradient" else BF16)
    want = got.clone()
    if product == "weight gradient":
        a, b = a.T.contiguous().T[:, :-3], b[:-3]
    accumulate = product != "input gradient"
    launch_gemm(a, b, got, None, got if accumulate else None, tile)
    gemm_reference(a, b, want, None, want if accumulate else None)
    assert difference(got, want) is None


@pytest.mark.parametrize("resident", [0, 1])
def test_every_band_of_tiles_is_computed_once(kernel_device, resident):
    a, b = random(16 * 11 - 3, 16, device=kernel_device), random(16, 48, device=kernel_device)
    got, want = (torch.ones(len(a), 48, device=kernel_device) for _ in range(2))
    launch_gemm(a, b, got, None, got, Tile(16, 16, 16, 4, 2, resident=resident))
    gemm_reference(a, b, want, None, want)
    assert difference(got, want) is None


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_rows_do_not_depend_on_their_batch(device, dtype):
    x, weight, bias = (random(*shape, device=device, dtype=dtype) for shape in ((4096, 320), (48, 320), (48,)))
    whole = linear(x, weight, bias)
    for size in (1, 255, 256, 257):
        assert difference(torch.cat([linear(part, weight, bias) for part in x.split(size)]), whole) is None


def test_strides_change_no_bit(kernel_device):
    a, b = random(24, 80, device=kernel_device), random(80, 32, device=kernel_device)
    want = matmul(a, b, out_dtype=FP32)
    spaced = a.repeat_interleave(3, 1)[:, ::3]
    assert difference(matmul(spaced, b, out=torch.empty(32, 24, device=kernel_device).T), want) is None
    assert difference(matmul(a[:1].expand(24, 80), b, out_dtype=FP32), want[:1].expand(24, 32)) is None


def test_a_row_of_nan_spoils_no_other(kernel_device):
    x, weight = random(5, 48, device=kernel_device), random(32, 48, device=kernel_device)
    clean = linear(x, weight)
    x[2] = math.nan
    clean[2] = math.nan
    assert difference(linear(x, weight), clean) is None


def test_fp32_is_not_tf32(device):
    one, value = torch.ones(1, 1, device=device), torch.full((1, 1), 2049.0, device=device)
    assert linear(one, value).item() == linear(value, one).item() == 2049


def test_fp32_kernel_is_a_chain_of_fused_multiply_adds(kernel_device):
    a, b = random(70, 50, device=kernel_device, dtype=FP32), random(50, 9, device=kernel_device, dtype=FP32)
    a[0], b[:, 0] = -1e-30, 1e-30  # underflows to -0
    want = a.new_empty(70, 9)
    gemm_reference(a, b, want, None, None)
    assert difference(matmul(a, b), want) is None


def test_fused_multiply_add_rounds_once(device):
    a, b, c = torch.randn(3, 500) * torch.randn(3, 500).mul(8).exp()
    # Just short of a tie, by less than float64 can hold: rounding twice would go to the even neighbour.
    a[:2], b[:2], c[:2] = 1 + 2**-23, torch.tensor([1, -1]) * (1 - 2**-23), 2**24 + 2
    got = fused_multiply_add(a.to(device), b.to(device), c.to(device)).cpu()
    assert got[:2].tolist() == [2**24 + 2] * 2 != (a.double() * b + c).float()[:2].tolist()
    neighbours = (got.nextafter(torch.tensor(toward)) for toward in (-math.inf, math.inf))
    for row in torch.stack([a, b, c, got, *neighbours], 1).tolist():
        x, y, z, nearest, *others = map(Fraction, row)
        assert all(abs(x * y + z - nearest) <= abs(x * y + z - other) for other in others)
    infinite = torch.tensor([math.inf, -math.inf], device=device)
    assert torch.equal(fused_multiply_add(infinite, infinite.abs(), torch.ones_like(infinite)), infinite)


@pytest.mark.parametrize("under_ddp", [False, True])
def test_main_grad_accumulates_unrounded(device, under_ddp):
    x, dy = random(300, 96, device=device), random(300, 80, device=device)
    weight = torch.nn.Parameter(random(80, 96, device=device))
    weight.main_grad = torch.ones(80, 96, device=device)
    if under_ddp:
        weight.grad_added_to_main_grad = False
    for _ in range(2):
        twice = [linear(x, weight, accumulate_main_grad=True) for _ in range(2)]
        torch.autograd.backward(twice, [dy, dy])
    assert error(weight.main_grad, 1 + 4 * dy.double().T @ x.double()) < 2e-6
    if under_ddp:
        assert weight.grad_added_to_main_grad and not weight.grad.clone().any()
    else:
        assert weight.grad is None


@pytest.mark.parametrize("rows, columns, depth", [(0, 16, 32), (4, 0, 32), (4, 16, 0)])
def test_empty_operands(kernel_device, rows, columns, depth):
    shapes = (rows, depth), (columns, depth), (columns,)
    x, weight, bias = inputs = [random(*shape, device=kernel_device).requires_grad_() for shape in shapes]
    y = linear(x, weight, bias)
    assert torch.equal(y, bias.expand(rows, columns))
    grads = torch.autograd.grad(y, inputs, torch.ones_like(y))
    for got, tensor, value in zip(grads, inputs, (0, 0, rows), strict=True):
        assert torch.equal(got, torch.full_like(tensor, value))


def test_sum_partials_agrees_with_float64(device):
    partials = torch.randn(1000, 19, device=device)
    assert error(sum_partials(partials, FP32), partials.double().sum(0)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("skip", [0, 1], ids=["descriptors", "pointers"])
def test_more_than_2_to_the_31_elements(device, skip):
    x = torch.empty(2**21 + 300, 1024, dtype=BF16, device=device).normal_()[:, skip:]
    weight = random(1024, 1024, device=device)[:, skip:]
    y = linear(x, weight)
    for part in (slice(None, 600), slice(-600, None)):
        assert difference(y[part], linear(x[part], weight)) is None
    y[:-300] = 0
    # Both sums start at a multiple of the tensor core's block, and zeros before it add nothing.
    assert difference(matmul(y.T, x), matmul(y[-300:].T, x[-300:])) is None
    assert difference(sum_partials(y, FP32), sum_partials(y[-300:], FP32)) is None


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


SQUARE = zeros(8, 8)


def with_main_grad(main_grad):
    weight = torch.nn.Parameter(zeros(8, 8))
    weight.main_grad = main_grad
    return linear(SQUARE, weight, accumulate_main_grad=True)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: linear(zeros(), SQUARE), r"x has shape \[\]"),
        (lambda: linear(SQUARE.double(), SQUARE), "x has dtype torch.float64"),
        (lambda: linear(SQUARE, zeros(8, 7)), r"weight has shape \[8, 7\]; expected \[out_features, 8\]"),
        (lambda: linear(SQUARE, SQUARE.half()), "weight has dtype torch.float16; expected torch.bfloat16"),
        (lambda: linear(SQUARE, zeros(8, 8, device="meta")), "weight is on device meta"),
        (lambda: linear(SQUARE, SQUARE, zeros(7)), r"bias has shape \[7\]"),
        (lambda: linear(SQUARE, SQUARE, residual=zeros(1, 8)), r"residual has shape \[1, 8\]"),
        (lambda: with_main_grad(None), "weight has no main_grad"),
        (lambda: with_main_grad(zeros(64, dtype=FP32)), r"weight.main_grad has shape \[64\]"),
        (lambda: matmul(zeros(8), SQUARE), r"a has shape \[8\]"),
        (lambda: matmul(SQUARE, zeros(7, 8)), r"b has shape \[7, 8\]"),
        (lambda: matmul(SQUARE, SQUARE, addend=zeros(8)), r"addend has shape \[8\]"),
        (lambda: matmul(SQUARE, SQUARE, out_dtype=torch.int32), "out_dtype is torch.int32"),
        (lambda: matmul(SQUARE, SQUARE, out=zeros(8, 8), out_dtype=FP32), "out has dtype torch.bfloat16"),
        (lambda: matmul(SQUARE, SQUARE, out=zeros(8).expand(8, 8)), r"out has strides \(0, 1\)"),
        (lambda: matmul(SQUARE, zeros(8, 8), out=SQUARE), "out shares memory with a"),
        (lambda: matmul(zeros(8, 8), zeros(8, 8), addend=SQUARE.T, out=SQUARE), "addend overlaps out"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
