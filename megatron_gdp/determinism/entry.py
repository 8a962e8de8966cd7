"""What the manifest records about a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Case:
    """`arguments(device)` builds the same positional arguments each time that torch's generators are seeded alike."""

    name: str
    arguments: Callable[[torch.device], tuple[Any, ...]]
    gpu_only: bool = False  # too large for Triton's interpreter


@dataclass(frozen=True)
class Entry:
    """`run` launches `kernels`. Its results, and every tensor among its arguments afterwards, equal `reference`'s."""

    name: str
    kernels: Sequence[Any]
    run: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Sequence[Case]
