"""A mixer's sizes, its options and what it remembers between passes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..batch import MAX_STEP
from ..checks import HALF
from ..convolution.layout import TAPS
from ..gdp.layout import HEAD_DIM_MULTIPLE, Geometry, Memory, check_sizes, geometry


@dataclass(frozen=True)
class MixerShape:
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    num_householder: int

    def __post_init__(self) -> None:
        check_sizes(self.heads, self.groups, self.key_dim, self.value_dim, self.num_householder)
        for name, size in (("key_dim", self.key_dim), ("value_dim", self.value_dim)):
            if size % HEAD_DIM_MULTIPLE:
                raise ValueError(f"{name} is {size}; a mixer needs a multiple of {HEAD_DIM_MULTIPLE}")

    @property
    def inner_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def conv_width(self) -> int:
        return self.num_householder * self.inner_width + (self.num_householder + 1) * self.groups * self.key_dim

    @property
    def projection_width(self) -> int:
        return self.inner_width + self.conv_width + (self.num_householder + 1) * self.heads

    @property
    def chunk_tokens(self) -> int:
        return self.geometry().chunk_tokens

    def geometry(self, precise: bool = False) -> Geometry:
        return geometry(self.heads, self.groups, self.key_dim, self.value_dim, self.num_householder, precise)


@dataclass(frozen=True)
class MixerOptions:
    negative_eigenvalues: bool = False  # beta = 2 sigmoid(b), which state tracking needs
    decay_floor: float | None = None  # g >= -decay_floor
    norm_before_gate: bool = False
    norm_per_head: bool = False  # and not per key group
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.decay_floor is not None and not self.decay_floor > 0:
            raise ValueError(f"decay_floor is {self.decay_floor}; expected a positive number or None")
        if not self.norm_eps > 0:
            raise ValueError(f"norm_eps is {self.norm_eps}; expected a positive number")


@dataclass(frozen=True)
class MixerCache:
    """One layer's state for a number of slots. A sequence's first segment ignores what its slot held."""

    shape: MixerShape
    max_step: int
    memory: Memory
    history: Tensor  # the convolution's last inputs, [slots, ring, channels], in a ring by position

    @classmethod
    def allocate(
        cls, shape: MixerShape, slots: int, max_step: int, dtype: torch.dtype, device: torch.device
    ) -> "MixerCache":
        if slots < 1:
            raise ValueError(f"slots is {slots}; expected at least 1")
        if not 1 <= max_step <= MAX_STEP:
            raise ValueError(f"max_step is {max_step}; expected 1 to {MAX_STEP} tokens")
        if dtype not in HALF:
            raise ValueError(f"dtype is {dtype}; expected torch.bfloat16 or torch.float16")
        # A window, and the drafts that may be rejected after it.
        history = torch.zeros(slots, (TAPS - 1) + (max_step - 1), shape.conv_width, dtype=dtype, device=device)
        return cls(shape, max_step, Memory.zeros(slots, max_step, shape.geometry(), dtype, device), history)

    def tensors(self) -> list[Tensor]:
        return [*self.memory, self.history]

    def rings(self) -> list[Tensor]:
        """The tensors that are indexed by position."""
        return self.tensors()[2:]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())
