"""The primitives themselves, through kernels that do nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops.arithmetic import device as primitives
from ...ops.arithmetic import eager
from ...ops.arithmetic.launch import launch
from ..entry import Case, Entry

UNARY = ("exp2", "rsqrt", "log", "log1p", "exp", "sigmoid", "silu", "silu_slope", "softplus")
BLOCK = 1024
PIECE = 1 << 26
EDGES = (0.0, 2.0**-149, 2.0**-127, 2.0**-126, 1.0, 20.0, 87.5, 126.0, 126.5, 128.0, 3.4e38, torch.inf, torch.nan)
# Tile side and warps. Hopper takes wgmma for 64 rows on four warps, and mma.sync for anything smaller.
TILES = {"mma.sync": (16, 1), "wgmma": (64, 4)}
SIDE, DEPTH = 128, 64

type Operands = tuple[Tensor, Tensor, Tensor | None]


@triton.jit
def unary_kernel(x: tl.tensor, out: tl.tensor, function: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, function(tl.load(x + at)))


@triton.jit
def operators_kernel(
    a: tl.tensor, b: tl.tensor, quotient: tl.tensor, unfused: tl.tensor, bf16: tl.tensor, fp16: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(quotient + at, tl.div_rn(x, y))
    tl.store(unfused + at, x * y + x)
    tl.store(bf16 + at, x.to(tl.bfloat16))
    tl.store(fp16 + at, x.to(tl.float16))


@triton.jit
def sums_kernel(x: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tile = tl.load(x + row[:, None] * COLUMNS + column[None, :])
    tl.store(rows + row, primitives.row_sum(tile))
    tl.store(columns + tl.program_id(0) * COLUMNS + column, primitives.column_sum(tile))


@triton.jit
def dot_kernel(
    a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, out: tl.tensor,
    SIDE: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    if accumulator is not None:
        total = tl.load(accumulator + row * SIDE + column)
    for start in range(0, DEPTH, 32):
        k = start + tl.arange(0, 32)
        total = tl.dot(tl.load(a + row * DEPTH + k[None, :]), tl.load(b + k[:, None] * SIDE + column), total)
    tl.store(out + row * SIDE + column, total)


def _unary(name: str, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    launch(unary_kernel, (len(x) // BLOCK,), x, out, getattr(primitives, name), BLOCK)
    return out


def _operators(a: Tensor, b: Tensor) -> list[Tensor]:
    outs = [torch.empty_like(a, dtype=dtype) for dtype in (a.dtype, a.dtype, torch.bfloat16, torch.float16)]
    launch(operators_kernel, (len(a) // BLOCK,), a, b, *outs, BLOCK)
    return outs


def _sums(x: Tensor, warps: int) -> tuple[Tensor, Tensor]:
    tiles, height, width = x.shape
    rows, columns = x.new_empty(tiles, height), x.new_empty(tiles, width)
    launch(sums_kernel, (tiles,), x, rows, columns, height, width, num_warps=warps)
    return rows, columns


def _dot(instruction: str, a: Tensor, b: Tensor, accumulator: Tensor | None) -> Tensor:
    tile, warps = TILES[instruction]
    out = a.new_empty(SIDE, SIDE, dtype=torch.float32)
    launch(dot_kernel, (SIDE // tile, SIDE // tile), a, b, accumulator, out, SIDE, DEPTH, tile, num_warps=warps)
    return out


def _wide(*shape: int) -> Tensor:
    return torch.randn(shape) * torch.randn(shape).mul(1.5).exp()


def _sprinkle(x: Tensor, share: float, *values: float) -> Tensor:
    return torch.where(torch.rand(x.shape) < share, torch.tensor(values)[torch.randint(len(values), x.shape)], x)


def _sample(count: int, device: torch.device) -> Tensor:
    """Random bit patterns, everyday magnitudes and edge values."""
    patterns = torch.randint(-(1 << 31), 1 << 31, (count,), dtype=torch.int32).view(torch.float32)
    mixed = torch.where(torch.rand(count) < 0.5, patterns, _wide(count))
    return _sprinkle(mixed, 0.1, *EDGES, *(-edge for edge in EDGES)).to(device)


def _piece(first: int, device: torch.device) -> tuple[Tensor]:
    """Element i has the bits first + i."""
    return (torch.arange(first, first + PIECE, device=device).int().view(torch.float32),)


def _tiles(height: int, width: int, warps: int, device: torch.device) -> tuple[Tensor, int]:
    x = _wide(8, height, width)
    x[0], x[1] = x[0] * 2.0**-130, _sprinkle(x[1], 0.01, torch.inf, -torch.inf, torch.nan)
    return x.to(device), warps


def _wide_range(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    return _sprinkle(_wide(SIDE, DEPTH), 0.3, 0.0), _wide(DEPTH, SIDE), _wide(SIDE, SIDE)


def _zero_products(dtype: torch.dtype) -> Operands:
    """Each output's products are all -0, all +0, or of both signs."""
    a, b = _wide(SIDE, DEPTH) * 0.0, _wide(DEPTH, SIDE)
    a[0::3], a[1::3], b[:, 0::3], b[:, 1::3] = -0.0, 0.0, 1.5, -1.5
    return a, b, None


def _signed_zero_accumulator(dtype: torch.dtype) -> Operands:
    a, b, _ = _zero_products(dtype)
    return a, b, _sprinkle(torch.zeros(SIDE, SIDE), 0.7, -0.0)


def _cancelling(dtype: torch.dtype) -> Operands:
    a, b = torch.randint(-2, 3, (SIDE, DEPTH)).float(), torch.randint(-2, 3, (DEPTH, SIDE)).float()
    return a, b, -(a @ b)


def _subnormal_operands(dtype: torch.dtype) -> Operands:
    a, b, _ = _wide_range(dtype)
    return a * (torch.finfo(dtype).smallest_normal / 4), b * 4, None


def _subnormal_results(dtype: torch.dtype) -> Operands:
    """No fp16 product is that small, so there the operands round to zero and the accumulator passes through."""
    a, b, accumulator = _wide_range(dtype)
    return a * 2.0**-69, b * 2.0**-69, accumulator * 2.0**-135


def _underflow(dtype: torch.dtype) -> Operands:
    """Sums of either sign around and below the smallest subnormal."""
    a, b, _ = _wide_range(dtype)
    return a * 2.0**-78, b * 2.0**-77, None


def _overflow(dtype: torch.dtype) -> Operands:
    a, b, accumulator = _wide_range(dtype)
    scale = torch.finfo(dtype).max ** 0.5 / 16
    return a * scale, b * scale, accumulator * 2.0**122


def _inf_and_nan(dtype: torch.dtype) -> Operands:
    a, b, accumulator = (_sprinkle(x, 0.004, torch.inf, -torch.inf, torch.nan) for x in _wide_range(dtype))
    return a, b, accumulator


def _dot_arguments(
    build: Callable[[torch.dtype], Operands], dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    a, b, accumulator = build(dtype)
    return a.to(device, dtype), b.to(device, dtype), None if accumulator is None else accumulator.to(device)


UNARY_CASES = [
    Case("sample", lambda device: (_sample(4 * BLOCK, device),)),
    *(
        Case(f"bits from 0x{first:08x}", partial(_piece, first), gpu_only=True, sweep=True)
        for first in range(0, 1 << 32, PIECE)
    ),
]
SUM_CASES = [
    *(
        Case(f"{height}x{width} on {warps} warps", partial(_tiles, height, width, warps))
        for height, width, warps in [(1, 1024, 4), (2, 2, 1), (16, 128, 1), (16, 128, 8), (64, 64, 4)]
    ),
    # The interpreter sums with NumPy, which starts from +0.
    Case("negative zeros", lambda device: (torch.full((8, 16, 128), -0.0, device=device), 8), gpu_only=True),
]
DOT_CASES = [
    Case(f"{dtype_name} {name}", partial(_dot_arguments, build, dtype))
    for dtype_name, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16}.items()
    for name, build in {
        "wide range": _wide_range,
        "signed zero products": _zero_products,
        "signed zero accumulator": _signed_zero_accumulator,
        "exact cancellation": _cancelling,
        "subnormal operands": _subnormal_operands,
        "subnormal results": _subnormal_results,
        "underflow": _underflow,
        "overflow": _overflow,
        "inf and nan": _inf_and_nan,
    }.items()
]

ENTRIES = [
    *(
        Entry(f"arithmetic.{name}", [unary_kernel], partial(_unary, name), getattr(eager, name), UNARY_CASES)
        for name in UNARY
    ),
    Entry(
        "arithmetic.operators",
        [operators_kernel],
        _operators,
        lambda a, b: [a / b, a * b + a, a.bfloat16(), a.half()],
        [
            Case("sample", lambda device: (_sample(4 * BLOCK, device), _sample(4 * BLOCK, device))),
            Case("large", lambda device: (_sample(1 << 22, device), _sample(1 << 22, device)), gpu_only=True),
        ],
    ),
    Entry(
        "arithmetic.sums",
        [sums_kernel],
        _sums,
        lambda x, warps: (eager.row_sum(x), eager.column_sum(x)),
        SUM_CASES,
    ),
    *(Entry(f"arithmetic.dot {name}", [dot_kernel], partial(_dot, name), eager.dot, DOT_CASES) for name in TILES),
]
