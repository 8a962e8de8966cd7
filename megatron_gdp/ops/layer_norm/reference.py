"""The eager twins of the LayerNorm kernels: the RMSNorm of a centred row. Centring is its own transpose."""

from torch import Tensor

from ..arithmetic import eager
from ..norm.reference import norm_backward_reference, norm_forward_reference


def _centre(x: Tensor) -> Tensor:
    return x - eager.row_sum(x)[:, None] * (1.0 / x.shape[1])


def layer_norm_forward_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> Tensor:
    """x is [rows, channels], and weight and bias are [channels]."""
    y = norm_forward_reference(_centre(x.float()), None, weight, x.shape[1], eps, False, zero_centered)
    return (y if bias is None else y + bias.float()).to(x.dtype)


def layer_norm_backward_reference(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of x and weight."""
    options = (x.shape[1], eps, False, zero_centered)
    dcentred, dweight = norm_backward_reference(dy, _centre(x.float()), None, weight, None, *options)
    return _centre(dcentred).to(x.dtype), dweight
