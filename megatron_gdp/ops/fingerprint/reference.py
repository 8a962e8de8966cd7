"""The eager twin of the digest. Integers wrap around, so the order of the sum does not matter."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PIECE = 2**14  # words of 32 bits; each tensor starts a new piece
POSITION_FACTOR, WORD_FACTOR = 0x3779B97F, 0x2C1B3C6D  # odd, so that a product loses no bit
CHUNK = 2**17  # words taken at once


def digest(pieces: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    total, first = pieces.new_zeros(()), 0
    lanes = torch.arange(CHUNK, dtype=torch.int32, device=pieces.device)
    for tensor in tensors:
        for halves in tensor.detach().view(-1).view(torch.int16).split(2 * CHUNK):
            words = F.pad(halves, (0, -len(halves) % (2 * PIECE))).view(torch.int32)
            keys = (lanes[: len(words)] + ((first + 2**31) % 2**32 - 2**31)) * POSITION_FACTOR
            mixed = (words ^ keys) * WORD_FACTOR
            mixed ^= (mixed >> 15) & 0x1FFFF
            total += (mixed.long() * (keys | 1)).sum()
            first += len(words)
    return total
