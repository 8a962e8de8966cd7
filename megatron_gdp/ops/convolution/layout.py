"""Where each input of the recurrence lies in the mixer's projection: [z | v | k | q | b | a], Householder-major."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
from torch import Tensor

from ..gdp.layout import Geometry

TAPS = 4
GRADIENT_SPAN = 64  # tokens whose parameter gradients are summed before spans are; fixes those gradients' bits


@dataclass(frozen=True)
class Front:
    """Compile-time offsets and options. Convolution channels are counted from `v`."""

    v: int
    k: int
    q: int
    b: int
    a: int
    width: int
    value_tile: int
    head_tile: int
    beta_tile: int
    max_beta: float
    decay_floor: float


@functools.cache
def front(shape: Geometry, max_beta: float, decay_floor: float) -> Front:
    inner, keys, betas = shape.heads * shape.value_dim, shape.groups * shape.key_dim, shape.householder * shape.heads
    k = inner + shape.householder * inner
    q = k + shape.householder * keys
    b = q + keys
    value_tile, head_tile, beta_tile = map(triton.next_power_of_2, (shape.value_dim, shape.heads, betas))
    a = b + betas
    return Front(inner, k, q, b, a, a + shape.heads, value_tile, head_tile, beta_tile, max_beta, decay_floor)


class Weights(NamedTuple):
    """The parameters or their gradients. No `conv` means no convolution, and no `a_log` and `dt_bias` no decay."""

    conv: Tensor | None  # [channels, 1, TAPS]
    a_log: Tensor | None  # [H], fp32
    dt_bias: Tensor | None  # [H], fp32


def channel_major(tap_major: Tensor) -> Tensor:
    return tap_major.view(TAPS, 1, -1).permute(2, 1, 0).contiguous()
