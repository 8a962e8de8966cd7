"""Cases for the n-gram match."""

from functools import partial
from typing import Any

import torch

from ...ops.ngram import kernel, reference
from ..entry import Batching, Case, Entry


def _arguments(lengths: list[int], alphabet: int, shortest: int, device: torch.device) -> tuple[Any, ...]:
    history = torch.randint(alphabet, (len(lengths), max(lengths)), dtype=torch.int32)
    slots = torch.randperm(len(lengths) + 1, dtype=torch.int32) - 1
    return history.to(device), torch.tensor(lengths, device=device), slots.to(device), 3, shortest, 8


ENTRIES = [
    Entry(
        "ngram.match",
        [kernel.match_kernel],
        kernel.match,
        reference.match,
        [
            Case("short", partial(_arguments, [0, 1, 2, 3, 5, 9, 17, 40], 3, 1)),
            Case("constant", partial(_arguments, [1, 2, 3, 9, 30], 1, 2)),
            Case("block-edges", partial(_arguments, [1024, 1025, 1026, 2100], 40, 2)),
            Case("long", partial(_arguments, [8192] * 32, 5, 1), gpu_only=True),
        ],
        batch=Batching(["arguments[2]", "result"]),
    )
]
