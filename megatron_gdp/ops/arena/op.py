"""The allocation, and the table that tells the kernel where a row lies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..checks import check_tensor
from . import kernel, reference

WORD = 4  # bytes
ALIGNMENT = 128  # words, as for a tensor of its own

copy_rows = Twins(kernel.copy_rows, reference.copy_rows)


class Arena:
    """For each of `templates`, [1, ...], a contiguous tensor [rows, ...] of its dtype. They hold anything at first."""

    def __init__(self, templates: Sequence[Tensor], rows: int, device: torch.device) -> None:
        spans, pieces, total = [], [], 0
        for template in templates:
            assert len(template) == 1 and template.nbytes % WORD == 0
            size = template.nbytes // WORD
            spans.append(slice(total, total + rows * size))
            pieces += [(total + done, size, min(kernel.PIECE, size - done)) for done in range(0, size, kernel.PIECE)]
            total += -(-rows * size // ALIGNMENT) * ALIGNMENT
        self.words = torch.empty(total, dtype=torch.int32, device=device)
        self.pieces = torch.tensor(pieces, dtype=torch.int64).view(-1, 3).to(device, non_blocking=True)
        self.tensors = [
            self.words[span].view(template.dtype).view(rows, *template.shape[1:])
            for span, template in zip(spans, templates, strict=True)
        ]

    def copy_rows(self, pairs: Tensor) -> None:
        """Copy each (source, target) row of every tensor. The rows are trusted, and a target must appear only once."""
        check_tensor("pairs", pairs, ["pairs", 2], [torch.int64], self.words.device)
        copy_rows(self.words, self.pieces, pairs.contiguous())
