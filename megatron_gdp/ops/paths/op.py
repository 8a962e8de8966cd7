"""The checked entry point."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..batch import MAX_STEP, Column
from ..checks import check_table
from . import kernel, reference

trace = Twins(kernel.trace_paths, reference.trace_paths)


def check_drafts(name: str, drafts: Tensor, rows: int, device: torch.device) -> None:
    """For a table with a column for each draft."""
    check_table(name, drafts, [rows, "drafts"], torch.int32, device)
    if not 1 <= drafts.shape[1] < MAX_STEP:
        raise ValueError(f"{name} has {drafts.shape[1]} columns; expected 1 to {MAX_STEP - 1}")


def trace_paths(segments: Tensor, parents: Tensor) -> Tensor:
    """The `paths` of a Batch, without a wait for the GPU.

    `parents` is int32 [segments, drafts]: the earlier draft of its segment that each draft follows, or -1 for the last
    confirmed token. Any other value is moved to the nearest of those.
    """
    check_table("segments", segments, ["segments", len(Column)], torch.int32, segments.device)
    check_drafts("parents", parents, len(segments), segments.device)
    return trace(segments, parents)
