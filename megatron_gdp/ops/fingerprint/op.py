"""The entry point, which keeps the table of where the tensors lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from . import kernel, reference

digest = Twins(kernel.digest, reference.digest)


def locate(tensors: Sequence[Tensor]) -> Tensor:
    """int64 [pieces, 2] on the tensors' device: each piece's address, and the bytes from there to its tensor's end."""
    pieces = []
    for tensor in tensors:
        if not tensor.is_contiguous() or tensor.itemsize < 2 or tensor.device != tensors[0].device:
            raise ValueError(
                f"a {tensor.dtype} tensor on {tensor.device} has strides {tensor.stride()}; "
                f"expected contiguous tensors of 16 bits or more on {tensors[0].device}"
            )
        done = torch.arange(0, tensor.nbytes, 4 * reference.PIECE, device="cpu")
        pieces.append(torch.stack([tensor.data_ptr() + done, tensor.nbytes - done], 1))
    return torch.cat(pieces).to(tensors[0].device, non_blocking=True)


class Fingerprint:
    """Changes when any value changes or moves, short of a chance collision. It is no defence against a forger."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int]] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """An int64 scalar on the tensors' device. Nothing waits for it."""
        places = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
        if places != self._places:
            self._pieces, self._places = locate(tensors), places
        return digest(self._pieces, tensors)
