"""Cases for the GEMM kernel, and for the sum that finishes bias and norm gradients."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.gemm import kernel
from ...ops.gemm.kernel import gemm_kernel, launch_gemm
from ...ops.gemm.reference import gemm_reference
from ...ops.gemm.tiles import GENERAL, TILES
from ...ops.partial_sums import launch_sum_partials, sum_partials_kernel, sum_partials_reference
from ..entry import Batching, Case, Entry
from ..forcing import choices

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EVERY_TILE = [GENERAL, *TILES]


def varied(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Magnitudes vary, so that a sum in another order would round differently."""
    return (torch.randn(rows, columns, device=device) * torch.randn(rows, columns, device=device).exp()).to(dtype)


def _inside_nan(matrix: Tensor, margin: int, step: int = 1) -> Tensor:
    rows, columns = matrix.shape
    buffer = matrix.new_full((rows + 2, step * columns + 2 * margin), math.nan)
    return buffer[1:-1, margin:-margin:step].copy_(matrix)


def _forward(rows: int, columns: int, depth: int, residual: bool, device: torch.device) -> tuple[Any, ...]:
    x, weight = varied(rows, depth, BF16, device), varied(columns, depth, BF16, device)
    return x, weight.T, x.new_zeros(rows, columns), None, varied(rows, columns, BF16, device) if residual else None


def _input_gradient(rows: int, columns: int, depth: int, device: torch.device) -> tuple[Any, ...]:
    dy = varied(rows, depth, BF16, device)
    return dy, varied(depth, columns, BF16, device), dy.new_zeros(rows, columns), None, None


def _weight_gradient(rows: int, columns: int, tokens: int, device: torch.device) -> tuple[Any, ...]:
    main_grad = varied(rows, columns, FP32, device)
    return varied(tokens, rows, BF16, device).T, varied(tokens, columns, BF16, device), main_grad, None, main_grad


def _views(
    rows: int, columns: int, depth: int, dtype: torch.dtype, margin: int, step: int, device: torch.device
) -> tuple[Any, ...]:
    """Every argument is a view inside NaN; the result is fp32, which hides no bit of the sum."""
    shapes = (rows, depth, dtype), (columns, depth, dtype), (rows, columns, FP32), (1, columns, dtype)
    a, weight, out, bias = (_inside_nan(varied(*shape, device), margin, step) for shape in shapes)
    return a, weight.T, out, bias[0], _inside_nan(varied(rows, columns, dtype, device), margin, step)


def _portable(rows: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    """Drawn as integers on the CPU, where neither the chip nor a maths library has a say. The result is fp32."""
    a, weight = (
        (torch.randint(-127, 128, (count, depth)) * (1 << torch.randint(12, (count, depth))) / 1024).to(device, dtype)
        for count in (rows, columns)
    )
    return a, weight.T, torch.zeros(rows, columns, device=device), None, None


def _partials(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    partials = varied(rows, columns, dtype, device)
    partials[:, 0] = -0.0
    return _inside_nan(partials, 16), FP32


ENTRIES = [
    Entry(
        "gemm",
        [gemm_kernel],
        launch_gemm,
        gemm_reference,
        [
            Case("few rows", partial(_forward, 3, 48, 272, True)),
            Case("aligned views", partial(_views, 130, 72, 136, FP16, 8, 1)),
            Case("unaligned views", partial(_views, 67, 35, 50, BF16, 3, 2)),
            Case("input gradient", partial(_input_gradient, 20, 48, 80)),
            Case("weight gradient", partial(_weight_gradient, 528, 48, 77)),
            Case("no tokens", partial(_weight_gradient, 16, 32, 0)),
            Case("fp32", partial(_views, 67, 35, 250, FP32, 3, 1)),
            Case("portable decode", partial(_portable, 3, 1024, 4096, BF16), gpu_only=True, portable=True),
            Case("portable prefill", partial(_portable, 130, 256, 1024, FP16), gpu_only=True, portable=True),
            Case("decode in_proj", partial(_forward, 1, 12416, 1024, False), gpu_only=True),
            Case("decode out_proj", partial(_forward, 32, 1024, 2048, True), gpu_only=True),
            Case("decode head", partial(_forward, 32, 131072, 1024, False), gpu_only=True),
            Case("verify fc1", partial(_forward, 128, 8192, 1024, False), gpu_only=True),
            Case("verify fc2", partial(_forward, 128, 1024, 4096, True), gpu_only=True),
            Case("training forward", partial(_forward, 4301, 1024, 1024, True), gpu_only=True),
            Case("training input gradient", partial(_input_gradient, 4301, 1024, 1024), gpu_only=True),
            Case("training weight gradient", partial(_weight_gradient, 12416, 1024, 333), gpu_only=True),
        ],
        settings=choices(kernel, "tile_for", EVERY_TILE, ["few rows", "portable prefill"]),
        batch=Batching(["arguments[0]", "arguments[2]", "arguments[4]"]),
    ),
    Entry(
        "sum_partials",
        [sum_partials_kernel],
        launch_sum_partials,
        sum_partials_reference,
        [
            Case("none", partial(_partials, 0, 19, FP32)),
            Case("few", partial(_partials, 5, 19, FP32)),
            Case("bias gradient", partial(_partials, 777, 48, BF16)),
            Case("norm gradient", partial(_partials, 1025, 2048, FP32), gpu_only=True),
        ],
    ),
]
