"""One GEMM of the model, by this package, cuBLAS or Megatron-Core's batch-invariant kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_gdp.ops.gemm import matmul

from .inputs import copies, random
from .timing import Subject, replayed

OPERANDS: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "forward": lambda x, weight, dy: (x, weight.T),
    "input gradient": lambda x, weight, dy: (dy, weight),
    "weight gradient": lambda x, weight, dy: (dy.T, x),
}


@torch.inference_mode()
def _replayed(
    multiply: Callable[[Tensor, Tensor], Tensor], product: str, rows: int, n: int, k: int, graph: bool = True
) -> Subject:
    # Two sets at least, so that the gap between replays is shared.
    sets = max(2, copies(2 * (rows * k + n * k + rows * n)))
    operands = [OPERANDS[product](random(rows, k), random(n, k), random(rows, n)) for _ in range(sets)]

    def run() -> Tensor:
        for a, b in operands:
            result = multiply(a, b)
        return result[:1]

    return replayed(run, sets, graph)


ours, cublas = partial(_replayed, matmul), partial(_replayed, torch.mm)


def megatron(*size: Any) -> Subject:
    from megatron.core.transformer.custom_layers.batch_invariant_kernels import matmul_persistent

    return _replayed(matmul_persistent, *size)
