"""A segment has a step part, which continues an open chunk, and a prefill part, which starts on a chunk boundary."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    start: int
    tokens: int
    slot: int
    position: int
    settled: int
    confirmed: int


def split(segments: Tensor, max_step: int, chunk_tokens: int) -> tuple[list[Part], list[Part]]:
    """The step part and the prefill part of every segment; either may be empty."""
    steps, prefills = [], []
    for start, count, slot, position, settled, confirmed in segments.tolist():
        head = count if count <= max_step or slot < 0 else min(count, -position % chunk_tokens)
        steps.append(Part(start, head, slot, position, settled, min(confirmed, head)))
        prefills.append(Part(start + head, count - head, slot, position + head, position + head, count - head))
    return steps, prefills


def plan_spans(segments: Tensor, rows: int, span: int, max_step: int, chunk_tokens: int) -> Tensor:
    """int32 [rows // span + segments, 3]: first row, tokens and segment of each span of a prefill part.

    Segment s starts at span `start // span + s`, which needs no running sum. Unused spans are zero.
    """
    table = [(0, 0, 0)] * (rows // span + len(segments))
    for index, part in enumerate(split(segments, max_step, chunk_tokens)[1]):
        for done in range(0, part.tokens, span):
            table[(part.start + done) // span + index] = (part.start + done, min(span, part.tokens - done), index)
    return torch.tensor(table, dtype=torch.int32, device=segments.device).view(-1, 3)


def cut_piece(segments: Tensor, first: int, end: int, max_step: int, chunk_tokens: int) -> Tensor:
    """A table of prefills for `max_step` 0: the chunks that start in rows `first` to `end`, counted from `first`."""
    table = []
    for part in split(segments, max_step, chunk_tokens)[1]:
        starts = range(part.start, part.start + part.tokens, chunk_tokens)
        low, high = (min(part.tokens, chunk_tokens * bisect_left(starts, row)) for row in (first, end))
        position = part.position + low
        table.append((max(part.start + low - first, 0), high - low, part.slot, position, position, high - low))
    return torch.tensor(table, dtype=torch.int32, device=segments.device).view_as(segments)
