"""Rotary position embeddings: how fast each pair of a head's channels turns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    """`percent` of each head's channels turn. A `scaling_factor` slows the long waves down, as in Llama 3."""

    base: float = 10000.0
    percent: float = 1.0
    scaling_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position, float64 on the CPU."""
        width = int(head_dim * self.percent)
        if not 2 <= width <= head_dim or width % 2:
            raise ValueError(
                f"rotary_percent is {self.percent}, or {width} of a head's {head_dim} channels; "
                f"expected an even number of them from 2 to {head_dim}"
            )
        if not self.base > 1:
            raise ValueError(f"rotary_base is {self.base}; expected a number above 1, such as 10000")
        if not self.low_freq_factor < self.high_freq_factor:
            raise ValueError(
                f"rope_high_freq_factor is {self.high_freq_factor}; "
                f"expected more than rope_low_freq_factor, which is {self.low_freq_factor}"
            )
        plain = [self.base ** (-channel / width) for channel in range(0, width, 2)]
        frequencies = torch.tensor(plain, dtype=torch.float64, device="cpu")
        if self.scaling_factor is None:
            return frequencies
        turns = frequencies * (self.original_context / math.tau)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / self.scaling_factor)
