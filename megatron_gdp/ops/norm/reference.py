"""The eager twins of the norm kernels. Without a gate they are the plain RMSNorm."""

from torch import Tensor

from ..arithmetic import eager
from ..partial_sums import sum_partials_reference

# The weight's gradient is summed row by row within blocks of this many rows, then across blocks. It fixes the bits.
ROWS_PER_PARTIAL = 16


def _groups(tensor: Tensor, group_size: int) -> Tensor:
    return tensor.float().unflatten(-1, (-1, group_size))


def _gain(weight: Tensor, group_size: int, zero_centered: bool) -> Tensor:
    gain = _groups(weight, group_size)
    return gain + 1.0 if zero_centered else gain


def _mean(x: Tensor) -> Tensor:
    return eager.row_sum(x)[..., None] * (1.0 / x.shape[-1])


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return eager.rsqrt(_mean(x * x) + eps)


def _sum_rows(terms: Tensor, weight: Tensor) -> Tensor:
    rows, channels = terms.shape
    partials = terms.new_zeros(-(-rows // ROWS_PER_PARTIAL), channels)
    for offset in range(ROWS_PER_PARTIAL):
        addends = terms[offset::ROWS_PER_PARTIAL]
        partials[: len(addends)] += addends
    return sum_partials_reference(partials.view(-1, len(weight)), weight.dtype)


def norm_forward_reference(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    group_size: int,
    eps: float,
    norm_before_gate: bool,
    zero_centered: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """x, gate and a contiguous `out` are [rows, channels], and weight [channels] or [group_size]."""
    values = _groups(x, group_size)
    if gate is not None and not norm_before_gate:
        values = values * eager.silu(_groups(gate, group_size))
    y = values * _inverse_rms(values, eps) * _gain(weight, group_size, zero_centered)
    if gate is not None and norm_before_gate:
        y = y * eager.silu(_groups(gate, group_size))
    return (x.new_empty(x.shape) if out is None else out).copy_(y.flatten(1))


def norm_backward_reference(
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    gate_grad: Tensor | None,
    group_size: int,
    eps: float,
    norm_before_gate: bool,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and weight, and write that of gate into `gate_grad`."""
    inputs, upstream = _groups(x, group_size), _groups(dy, group_size)
    gain = _gain(weight, group_size, zero_centered)
    values, dscaled = inputs, upstream
    if gate is not None:
        gates = _groups(gate, group_size)
        opening = eager.silu(gates)
        if norm_before_gate:
            dscaled = upstream * opening
        else:
            values = inputs * opening
    inverse_rms = _inverse_rms(values, eps)
    normed = values * inverse_rms
    dnormed = dscaled * gain
    dx = (dnormed - normed * _mean(dnormed * normed)) * inverse_rms
    if gate is not None:
        assert gate_grad is not None
        if norm_before_gate:
            dopening = upstream * (normed * gain)
        else:
            dopening, dx = dx * inputs, dx * opening
        gate_grad.copy_((dopening * eager.silu_slope(gates)).flatten(1))
    return dx.flatten(1).to(x.dtype).contiguous(), _sum_rows((dscaled * normed).flatten(1), weight)
