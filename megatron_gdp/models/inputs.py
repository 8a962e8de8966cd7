"""Checks of what a caller gives a model, which the kernels would trust."""

import reprlib

import torch
from torch import Tensor

from ..ops.batch import Batch, Column
from ..ops.checks import check_tensor


def check_ids(name: str, ids: Tensor, size: int) -> None:
    """Waits for the GPU, except in a capture: there, a bad id would end the process with a device-side assert."""
    if _capturing(ids):
        return
    outside = (ids < 0) | (ids >= size)
    if outside.any():
        raise ValueError(f"{name} has token id {int(ids[outside][0])}; expected ids from 0 to {size - 1}")


def _capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def check_whole_sequences(batch: Batch, tokens: Tensor) -> None:
    """The kernels trust the table: they would leave a row that it omits unwritten, and read past the last."""
    if not isinstance(batch, Batch):
        raise ValueError(f"batch is a {type(batch).__name__}; expected Batch.uniform(...) or Batch.packed(...)")
    check_tensor("batch.segments", batch.segments, ["segments", len(Column)], [torch.int32], tokens.device)
    if _capturing(tokens):
        return
    table = batch.segments.cpu()
    starts, counts = table[:, Column.START], table[:, Column.COUNT]
    if counts.sum() != len(tokens) or (counts < 0).any() or (starts != counts.cumsum(0) - counts).any():
        raise ValueError(
            f"batch has sequences of lengths {reprlib.repr(counts.tolist())} at rows {reprlib.repr(starts.tolist())}; "
            f"expected them to cover the {len(tokens)} tokens in order"
        )
