"""The backward kernel from the gates' gradients to the logits', through the sigmoids and Sinkhorn's iterations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import launch
from .gates import GATE_EPS, scaled_logits
from .layout import Mixing, padded_logits
from .sinkhorn import as_matrix, columns_of, products, sinkhorn_gradient, tree_sum
from .streams import load_each

ROWS = 32  # one for each thread of a warp


@triton.jit
def _slopes(gates: tl.tuple) -> tl.tuple:
    return [gate * (1.0 - gate) for gate in gates]


@triton.jit(do_not_specialize=["rows", "iterations"])
def gates_backward_kernel(
    logits: tl.tensor,
    dpre: tl.tensor,
    dmix: tl.tensor | None,
    bias: tl.tensor,
    scales: tl.tuple,
    dproducts: tl.tensor,
    factors: tl.tensor,
    terms: tl.tensor,
    history: tl.tensor | None,
    rows: tl.tensor,
    iterations: tl.tensor,
    COUNT: tl.constexpr,
    LENGTH: tl.constexpr,
    LOGITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    row, column = program * ROWS + lane, tl.arange(0, COLUMNS)[None, :]
    inside = row < rows
    block = tl.load(logits + row * (LOGITS + 1) + column, inside & (column <= LOGITS), 0.0)
    values, scaled = columns_of(block), columns_of(scaled_logits(block, bias, scales, COUNT))
    inverse_rms, pre = values[LOGITS], [device.sigmoid(entry) for entry in scaled[:COUNT]]
    # The gradients of s · m + b, for each scale.
    gradients: tl.tuple = (products(load_each(dpre + row * COUNT, inside, COUNT, 1), _slopes(pre)),)
    if dmix is not None:
        upstream = load_each(dmix + row * (LOGITS - COUNT), inside, LOGITS - COUNT, 1)
        post = [device.sigmoid(entry) for entry in scaled[COUNT : 2 * COUNT]]
        gradients += (
            products([entry * 2.0 for entry in upstream[:COUNT]], _slopes(post)),
            sinkhorn_gradient(
                as_matrix(scaled[2 * COUNT :], COUNT),
                as_matrix(upstream[COUNT:], COUNT),
                history + program * iterations * (COUNT * COUNT * ROWS) + lane,
                iterations,
            ),
        )

    dproducts += row * COLUMNS
    terms += row * (LOGITS + len(scales))
    tl.store(dproducts + column, tl.zeros((ROWS, COLUMNS), tl.float32), inside & (column >= LOGITS))
    along = tl.zeros((ROWS, 1), tl.float32)
    for group in tl.static_range(len(scales)):
        own = values[group * COUNT : group * COUNT + len(gradients[group])]
        scale, dscale = tl.load(scales[group]), tree_sum(products(gradients[group], own))
        tl.store(terms + LOGITS + group, dscale, inside)
        along += dscale * scale
        for index in tl.static_range(len(gradients[group])):
            dproduct = gradients[group][index] * scale * inverse_rms
            tl.store(dproducts + group * COUNT + index, dproduct.to(dproducts.dtype.element_ty), inside)
            tl.store(terms + group * COUNT + index, gradients[group][index], inside)
    for index in tl.static_range(COUNT):
        tl.store(factors + row * (COUNT + 1) + index, pre[index] + GATE_EPS, inside)
    tl.store(factors + row * (COUNT + 1) + COUNT, along * inverse_rms * inverse_rms * (1.0 / LENGTH), inside)


def launch_gates_backward(
    logits: Tensor, dpre: Tensor, dmix: Tensor | None, mixing: Mixing, iterations: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, count), (size, length) = dpre.shape, mixing.weight.shape
    programs, columns = triton.cdiv(rows, ROWS), padded_logits(size)
    dproducts, factors = logits.new_empty(rows, columns, dtype=dtype), logits.new_empty(rows, count + 1)
    terms = logits.new_empty(rows, size + len(mixing.scales))
    history = None if dmix is None else logits.new_empty(programs, iterations, count * count, ROWS)
    launch(
        gates_backward_kernel,
        (programs,),
        *(logits, dpre, dmix, mixing.bias, mixing.scales, dproducts, factors, terms, history),
        *(rows, iterations, count, length, size, columns, ROWS),
        num_warps=1,
    )
    return dproducts, factors, terms
