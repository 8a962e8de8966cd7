"""Argument checks of the output head. Values are checked on the CPU only: the kernels answer a bad one with NaN."""

import math

import torch
from torch import Tensor

from ..arithmetic.backend import uses_kernels
from ..checks import check_tensor

MAX_VOCAB_SIZE = 1 << 20  # a row's integer mass stays exact in float64


def resolve_vocab_size(vocab_size: int | None, padded: int) -> int:
    size = padded if vocab_size is None else vocab_size
    limit = min(padded, MAX_VOCAB_SIZE)
    if not isinstance(size, int) or not 1 <= size <= limit:
        raise ValueError(f"vocab_size is {size!r}; expected an integer from 1 to {limit}")
    return size


def unpadded(logits: Tensor, vocab_size: int) -> Tensor:
    """The real tokens' columns, with adjacent values along each row."""
    logits = logits.detach()[:, :vocab_size]
    return logits if logits.stride(1) == 1 else logits.contiguous()


def check_values(name: str, values: Tensor, valid: Tensor, expected: str) -> None:
    if not valid.all():
        row = int((~valid).nonzero()[0])
        raise ValueError(f"{name}[{row}] is {values[row].item()}; expected {expected}")


def check_temperature(name: str, temperature: Tensor, rows: int, device: torch.device) -> None:
    check_tensor(name, temperature, [rows], [torch.float32], device)
    if not uses_kernels(temperature):
        check_values(name, temperature, (temperature >= 0) & (temperature < math.inf), "a finite number, 0 or more")
