"""The tensors of an arena that are indexed by position, and the launch that turns accepted paths into chains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..batch import Move
from ..checks import check_table
from . import kernel, reference
from .op import WORD, Arena

keep_paths = Twins(kernel.keep_paths, reference.keep_paths)


class Rings:
    """`tensors` lie in `arena`, and are all rings, [slots, ring, ...], or all pages, [pages, PAGE_TOKENS, ...]."""

    def __init__(self, arena: Arena, tensors: Sequence[Tensor]) -> None:
        self.words, pieces = arena.words, []
        for index, tensor in enumerate(tensors):
            if tensor.untyped_storage().data_ptr() != self.words.untyped_storage().data_ptr():
                raise ValueError(f"tensors[{index}] has a storage of its own; expected a view of the arena's tensors")
            check_table(f"tensors[{index}]", tensor, tensor.shape, tensor.dtype, self.words.device)
            start, size = (count * tensor.itemsize for count in (tensor.storage_offset(), tensor.shape[2:].numel()))
            assert start % WORD == 0 and size % WORD == 0
            start, size = start // WORD, size // WORD
            pieces += [
                (start + done, tensor.shape[1], size, min(kernel.MOVED_PIECE, size - done))
                for done in range(0, size, kernel.MOVED_PIECE)
            ]
        self.pieces = torch.tensor(pieces, dtype=torch.int64).view(-1, 4).to(self.words.device, non_blocking=True)

    def keep_paths(self, moves: Tensor, pages: Tensor | None = None) -> None:
        """Move each accepted draft from where its tree stored it to its own position. The tables are trusted.

        `moves` is int32 [entries, len(Move)], from `commit_tree`. Pages need the Batch's table `pages`.
        """
        check_table("moves", moves, ["entries", len(Move)], torch.int32, self.words.device)
        if pages is not None:
            check_table("pages", pages, ["slots", "pages"], torch.int32, self.words.device)
        keep_paths(self.words, self.pieces, moves, pages)
