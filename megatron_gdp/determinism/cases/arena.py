"""Cases for the row copy."""

from functools import partial
from typing import Any

import torch

from ...ops.arena import Arena, kernel, reference
from ..entry import Case, Entry


def _arguments(sizes: list[int], pairs: list[tuple[int, int]], device: torch.device) -> tuple[Any, ...]:
    arena = Arena([torch.empty(1, size, device="meta") for size in sizes], 6, device)
    return arena.words.random_(), arena.pieces, torch.tensor(pairs, device=device)


ENTRIES = [
    Entry(
        "arena.copy_rows",
        [kernel.copy_rows_kernel],
        kernel.copy_rows,
        reference.copy_rows,
        [
            Case("one-piece", partial(_arguments, [3], [(5, 0)])),
            Case("piece-edges", partial(_arguments, [1, 2047, 2048, 4099], [(1, 0), (1, 5), (3, 2)])),
        ],
    )
]
