"""The eager twin of the row copy."""

from torch import Tensor


def copy_rows(words: Tensor, pieces: Tensor, pairs: Tensor) -> None:
    rows = pairs.tolist()
    for start, stride, size in pieces.tolist():
        for source, target in rows:
            words.narrow(0, start + target * stride, size).copy_(words.narrow(0, start + source * stride, size))
