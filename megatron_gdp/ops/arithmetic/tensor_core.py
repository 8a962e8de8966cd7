"""An exact eager model of how a tensor core adds 16-bit products."""

import torch
from torch import Tensor

# Products in one fused sum, and fraction bits kept below its largest exponent. Only Hopper's were checked on a chip.
HOPPER = (16, 25)
AMPERE = (8, 24)
ELEMENTS_AT_ONCE = 1 << 26
NO_EXPONENT = -4096


def _exponent(x: Tensor, lowest: int) -> Tensor:
    field = (x.view(torch.int64) >> 52 & 0x7FF).to(torch.int16)
    return (field - 1023).clamp(min=lowest).masked_fill(x == 0, NO_EXPONENT)


def _fused_sum(a: Tensor, b: Tensor, total: Tensor, lowest: int, fraction_bits: int) -> Tensor:
    """Align the products and the running total to the top exponent, truncate each, add exactly, truncate to fp32."""
    a, b = a[..., :, :, None], b[..., None, :, :]
    top = (_exponent(a, lowest) + _exponent(b, lowest)).amax(-2)
    top = torch.maximum(top, _exponent(total, -126)).clamp(min=-133, max=300)
    unit = ((top.long() + (1023 - fraction_bits)) << 52).view(torch.float64)
    total = ((a * b).div_(unit[..., None, :]).trunc_().sum(-2) + (total / unit).trunc()) * unit
    normal = (total.view(torch.int64) & -(1 << 29)).view(torch.float64)
    subnormal = (total * 2.0**149).trunc() * 2.0**-149
    return (torch.where(total.abs() < 2.0**-126, subnormal, normal) + 0.0).float().double()


def tensor_core_dot(a: Tensor, b: Tensor, accumulator: Tensor | None = None) -> Tensor:
    """fp32 `accumulator + a @ b` with the summed axis taken in order, as tl.dot does whatever its tiles."""
    ampere = a.is_cuda and torch.cuda.get_device_capability(a.device)[0] == 8
    block, fraction_bits = AMPERE if ampere else HOPPER
    lowest = -14 if a.dtype == torch.float16 else -126
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = a.new_zeros((*batch, a.shape[-2], b.shape[-1]), dtype=torch.float64)
    if accumulator is not None:
        result += accumulator
    a, b = a.double(), b.double()
    rows = max(1, ELEMENTS_AT_ONCE // max(1, batch.numel() * b.shape[-1] * block))
    for left, total in zip(a.split(rows, -2), result.split(rows, -2), strict=True):
        for k in range(0, a.shape[-1], block):
            total.copy_(_fused_sum(left[..., k : k + block], b[..., k : k + block, :], total, lowest, fraction_bits))
    return result.float()
