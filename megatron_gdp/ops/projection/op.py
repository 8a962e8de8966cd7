"""The entry point: one kernel for a few rows on Hopper, and otherwise the ops that it stands for."""

import torch
from torch import Tensor

from ..arithmetic.backend import uses_kernels
from ..arithmetic.launch import runs_gluon
from ..checks import HALF
from ..gemm import linear
from ..hyper import InputNorm
from ..norm import rms_norm
from ..rows import as_rows
from ..swiglu import swiglu
from .kernel import GROUP, SLAB, launch_projection
from .tiles import tile_for

MAX_WEIGHT_BYTES = 32 << 20  # a larger weight takes so long to read that a head start gains little
# Every program repeats the norm, which beyond these sizes costs more than a launch of its own.
MAX_NORMED_ROWS, MAX_NORMED_DEPTH = 8, 1024


def _fits(x: Tensor, weight: Tensor, gated: bool, residual: Tensor | None) -> bool:
    """False also for arguments that `linear` would refuse, so that it gets to say why."""
    if torch.is_grad_enabled() or not (uses_kernels(weight) and runs_gluon(weight)):
        return False
    columns, depth = weight.shape
    return (
        weight.dtype in HALF
        and 0 < weight.nbytes <= MAX_WEIGHT_BYTES
        and depth % SLAB.value == columns % (GROUP.value << gated) == 0
        and x.numel() > 0
        and _is_plain(weight, weight.shape, weight)
        and _is_plain(x, (*x.shape[:-1], depth), weight)
        and (residual is None or (not gated and _is_plain(residual, (*x.shape[:-1], columns), weight)))
    )


def _is_plain(tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> bool:
    matches = (tensor.shape, tensor.dtype, tensor.device) == (shape, like.dtype, like.device)
    return matches and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def project(
    x: Tensor,
    weight: Tensor,
    norm: InputNorm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    accumulate_main_grad: bool = False,
) -> Tensor:
    """`linear(rms_norm(x), weight, residual=residual)`, and if `gated` its `swiglu`, with their bits and gradients.

    For a layer's own parameters: inside a CUDA graph it may read them while the kernels just before it still run.
    """
    (columns, depth), tile = weight.shape, None
    if _fits(x, weight, gated, residual):
        tile = tile_for(x.numel() // depth, columns, depth, norm is not None, gated)
    if norm is not None and not (
        tile is not None
        and depth <= MAX_NORMED_DEPTH
        and x.numel() <= MAX_NORMED_ROWS * depth
        and _is_plain(norm.weight, (depth,), weight)
    ):
        x, norm = rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered), None
    if tile is not None:
        y = launch_projection(as_rows(x), weight, norm, gated, None if residual is None else as_rows(residual), tile)
        return y.view(*x.shape[:-1], -1)
    y = linear(x, weight, residual=residual, accumulate_main_grad=accumulate_main_grad)
    return swiglu(y) if gated else y
