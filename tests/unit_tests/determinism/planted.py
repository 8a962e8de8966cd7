"""A manifest of kernels with one fault each, and of their sound twins."""

import sys
from functools import partial

import torch
import triton
import triton.language as tl

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.entry import Batching, Case, Entry
from megatron_gdp.determinism.forcing import constants
from megatron_gdp.ops.arithmetic import device as primitives
from megatron_gdp.ops.arithmetic import eager
from megatron_gdp.ops.arithmetic.launch import launch

ROWS, WIDTH = 8, 1024
WARPS = 4


@triton.jit
def square_kernel(x, out, size, MASK_LOAD: tl.constexpr, MASK_STORE: tl.constexpr):
    """x * x + x, plus the next element times 0."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + at, at < size, 0.0)
    following = tl.load(x + at + 1, at + MASK_LOAD < size, 0.0)
    tl.store(out + at, (value * value + value) + following * 0.0, at < size + 1 - MASK_STORE)


@triton.jit
def peek_kernel(x, out):
    """Copies 7 elements, and loads 8. Unless it is volatile, ptxas leaves the last load out."""
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at, volatile=True), at < 7)


@triton.jit
def race_kernel(x):
    """Every thread writes and reads one word of shared memory."""
    at = x + tl.arange(0, 128)
    code: tl.constexpr = "{ .shared .b32 word; st.volatile.shared.b32 [word], $1; ld.volatile.shared.b32 $0, [word]; }"
    tl.store(at, tl.inline_asm_elementwise(code, "=f,f", [tl.load(at)], tl.float32, is_pure=False, pack=1))


@triton.jit
def sum_kernel(x, out, WIDTH: tl.constexpr, HOW: tl.constexpr):
    row = tl.program_id(0) + tl.arange(0, 1)
    values = tl.load(x + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    if HOW == "diagonal":
        at = tl.arange(0, 16)
        tl.store(out + at, tl.sum(tl.where(at[:, None] == at[None, :], tl.load(x + at)[:, None], 0.0), 1))
    elif HOW == "atomic":
        tl.atomic_add(out + row * 0, primitives.row_sum(values))
    else:
        tl.store(out + row, tl.sum(values, 1) if HOW == "tl.sum" else primitives.row_sum(values))


@triton.jit
def product_kernel(a, b, out, depth, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in tl.range(depth, num_stages=4):
        total = tl.dot(tl.load(a + step * SIDE * SIDE + at), tl.load(b + step * SIDE * SIDE + at), total)
    tl.store(out + at, total)


def square(x, out, *, fuse=False, mask_load=True, mask_store=True):
    start = square_kernel[(ROWS,)] if fuse else partial(launch, square_kernel, (ROWS,))
    start(x, out, x.numel(), int(mask_load), int(mask_store))


def square_reference(x, out):
    out.copy_(x * x + x)


def sums(x, how="tree", padding=0):
    out = x.new_zeros(1) if how == "atomic" else x.new_empty(len(x) + padding)
    launch(sum_kernel, (len(x),), x, out, x.shape[1], how, num_warps=WARPS)
    return out


def sums_reference(x, padding=0):
    out = x.new_empty(len(x) + padding)
    out[: len(x)] = eager.row_sum(x)
    return out


def split_by_rows(add_rows, x):
    """Few rows get more programs, as in a GEMM that fills the GPU by splitting K."""
    splits = 1 if len(x) >= ROWS else 8
    return sum(add_rows(x.view(len(x) * splits, -1)).view(len(x), splits).unbind(1))


def product(a, b):
    out = a.new_empty(128, 128, dtype=torch.float32)
    launch(product_kernel, (1,), a, b, out, len(a), 128, num_warps=8)
    return out


def front_of_zeros(device):
    return torch.nn.functional.pad(torch.randn(ROWS * WIDTH - 3, device=device), (0, 3))[:-3]


def peek(x, out):
    launch(peek_kernel, (1,), x, out)


VECTORS = [Case("case", lambda device: (front_of_zeros(device), front_of_zeros(device)))]
SEVEN = [Case("case", lambda device: (torch.ones(7, device=device), torch.zeros(7, device=device)))]
MATRIX = [Case("case", lambda device: (torch.randn(ROWS, WIDTH, device=device),))]
MANY_ROWS = [Case("case", lambda device: (torch.randn(1 << 16, 2, device=device),))]
BY_ROW = Batching(["arguments[0]", "result"])
EVERY_WARPS = [constants(sys.modules[__name__], WARPS=warps) for warps in (1, 8)]

ENTRIES = [
    Entry("sound square", [square_kernel], square, square_reference, VECTORS),
    Entry("sound sums", [sum_kernel], sums, sums_reference, MATRIX, EVERY_WARPS, BY_ROW),
    Entry("diagonal", [sum_kernel], partial(sums, how="diagonal", padding=8), lambda x: x[0, :16], MATRIX),
    Entry("fused", [square_kernel], partial(square, fuse=True), square_reference, VECTORS),
    Entry("unmasked load", [square_kernel], partial(square, mask_load=False), square_reference, VECTORS),
    Entry("unused load", [peek_kernel], peek, lambda x, out: out[:].copy_(x), SEVEN),
    Entry("race", [race_kernel], partial(launch, race_kernel, (1,)), lambda x: None, MATRIX),
    Entry("unmasked store", [square_kernel], partial(square, mask_store=False), square_reference, VECTORS),
    Entry("unwritten padding", [sum_kernel], partial(sums, padding=1), partial(sums_reference, padding=1), MATRIX),
    Entry(
        "split", [sum_kernel], partial(split_by_rows, sums), partial(split_by_rows, sums_reference), MATRIX, (), BY_ROW
    ),
    Entry("atomic", [sum_kernel], partial(sums, how="atomic"), lambda x: x.sum().view(1), MANY_ROWS),
    Entry("layout", [sum_kernel], partial(sums, how="tl.sum"), sums_reference, MATRIX, EVERY_WARPS),
    Entry("setting", [sum_kernel], lambda x: sums(x) * WARPS, lambda x: sums_reference(x) * 4, MATRIX, EVERY_WARPS),
    Entry("frozen", [sum_kernel], lambda x: sums(x) + torch.cuda.is_current_stream_capturing(), sums_reference, MATRIX),
    Entry(
        "greedy",
        [product_kernel],
        product,
        product,
        [Case("case", lambda device: tuple(torch.ones(2, 4, 128, 128, dtype=torch.bfloat16, device=device)))],
    ),
    manifest.entries()["swiglu.forward"],
]
