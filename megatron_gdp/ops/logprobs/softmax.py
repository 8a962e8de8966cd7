"""Device functions of the softmax that reference.py defines, shared by logprobs and sampling."""

import triton
import triton.language as tl

from ..arithmetic import device
from ..arithmetic.device import LOG2_E
from . import reference

BLOCK = tl.constexpr(reference.BLOCK)
IGNORED_TARGET = tl.constexpr(reference.IGNORED_TARGET)
LOWEST_TEMPERATURE = tl.constexpr(reference.LOWEST_TEMPERATURE)
ONE_BITS = tl.constexpr(reference.ONE_BITS)
BLOCK_UNIT = tl.constexpr(reference.BLOCK_UNIT)
MERGE_GAIN = tl.constexpr(reference.MERGE_GAIN)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def load_inverse_temperature(temperatures: tl.tensor, row: tl.tensor) -> tl.tensor:
    inverse = tl.full((), 1.0, tl.float32)
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        inverse = tl.div_rn(inverse, tl.where(temperature == 0, 1.0, tl.maximum(temperature, LOWEST_TEMPERATURE)))
        inverse = tl.where((temperature >= 0) & (temperature < INFINITY), inverse, float("nan"))
    return inverse


@triton.jit
def load_ordered(row_logits: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """fp32 logits, with +inf for NaN and -inf past the row's end."""
    logits = tl.load(row_logits + columns, columns < width, -INFINITY).to(tl.float32)
    return tl.where(logits != logits, INFINITY, logits)


@triton.jit
def relative_weight(logits: tl.tensor, top: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    return device.exp2((logits - top) * (inverse * LOG2_E))


@triton.jit
def summarize_tile(
    row_logits: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
    inverse: tl.tensor,
    row_maxima: tl.tensor,
    row_masses: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Store the maximum and the mass of each block in one tile of a row."""
    blocks = tile * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)
    logits = load_ordered(row_logits, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], width)
    maxima = tl.max(logits, 1) + 0.0
    # Adding 1 leaves a weight's fixed-point form in the low bits, which costs less than a conversion.
    shifted = relative_weight(logits, maxima[:, None], inverse) + 1.0
    masses = tl.sum(shifted.to(tl.int32, bitcast=True) - ONE_BITS, 1).to(tl.float32)
    masses = tl.where(tl.abs(maxima) < INFINITY, masses, 0.0)
    inside = blocks * BLOCK < width
    tl.store(row_maxima + blocks, maxima, inside)
    tl.store(row_masses + blocks, tl.where(inverse > 0, masses, 0.0), inside)


@triton.jit
def load_row(
    table: tl.tensor, row: tl.tensor, width: tl.tensor, padding: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[SIZE]: one row of a contiguous table with `width` columns."""
    columns = tl.arange(0, SIZE)
    return tl.load(table + row * width + columns, columns < width, padding)


@triton.jit
def merge_blocks(maxima: tl.tensor, masses: tl.tensor, inverse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(maxima, 0)
    rescaled = tl.where(masses > 0, masses * relative_weight(maxima, top, inverse), 0.0)
    total = tl.sum((rescaled * MERGE_GAIN).to(tl.int64), 0)
    return top, tl.where(total > 0, device.log(total.to(tl.float32) * (1 / (BLOCK_UNIT * MERGE_GAIN))), float("nan"))


@triton.jit
def logprob(logits: tl.tensor, top: tl.tensor, log_mass: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    return (logits - top) * inverse - log_mass
