"""Device functions that read the segment and span tables, and the kernels that derive such tables."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..batch import Column

COLUMNS = tl.constexpr(len(Column))
START, COUNT, SLOT, POSITION, SETTLED, CONFIRMED = (tl.constexpr(int(column)) for column in Column)


@triton.jit
def step_part(segments: tl.tensor, index: tl.tensor, max_step: tl.tensor, CHUNK_TOKENS: tl.constexpr) -> tl.tuple:
    """First row, tokens, slot, position, settled and confirmed tokens of the part that continues an open chunk."""
    row = segments + index * COLUMNS
    count, slot, position = tl.load(row + COUNT), tl.load(row + SLOT), tl.load(row + POSITION)
    to_boundary = (CHUNK_TOKENS - position % CHUNK_TOKENS) % CHUNK_TOKENS
    count = tl.where((count <= max_step) | (slot < 0), count, tl.minimum(count, to_boundary))
    start, confirmed = tl.load(row + START).to(tl.int64), tl.minimum(tl.load(row + CONFIRMED), count)
    return start, count, slot.to(tl.int64), position, tl.load(row + SETTLED), confirmed


@triton.jit
def prefill_part(segments: tl.tensor, index: tl.tensor, max_step: tl.tensor, CHUNK_TOKENS: tl.constexpr) -> tl.tuple:
    """First row, tokens, slot and position of the rest, which starts on a chunk boundary."""
    start, head, slot, position, _, _ = step_part(segments, index, max_step, CHUNK_TOKENS)
    return start + head, tl.load(segments + index * COLUMNS + COUNT) - head, slot, position + head


@triton.jit
def first_span(start: tl.tensor, index: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    return start // SPAN + index


@triton.jit
def load_span(spans: tl.tensor, index: tl.tensor) -> tl.tuple:
    """First row, tokens and segment."""
    row = spans + index * 3
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2)


@triton.jit(do_not_specialize=["max_step"])
def plan_kernel(
    segments: tl.tensor, spans: tl.tensor, max_step: tl.tensor, SPAN: tl.constexpr, CHUNK_TOKENS: tl.constexpr
) -> None:
    index = tl.program_id(0)
    start, count, _, _ = prefill_part(segments, index, max_step, CHUNK_TOKENS)
    for first in range(0, count, 128 * SPAN):
        done = first + tl.arange(0, 128) * SPAN
        row = spans + first_span(start + done, index, SPAN) * 3
        tl.store(row, start + done, mask=done < count)
        tl.store(row + 1, tl.minimum(count - done, SPAN), mask=done < count)
        tl.store(row + 2, index, mask=done < count)


def plan_spans(segments: Tensor, rows: int, span: int, max_step: int, chunk_tokens: int) -> Tensor:
    spans = torch.zeros(rows // span + len(segments), 3, dtype=torch.int32, device=segments.device)
    launch(plan_kernel, (len(segments),), segments, spans, max_step, span, chunk_tokens)
    return spans


@triton.jit(do_not_specialize=["first", "end", "max_step"])
def piece_kernel(
    segments: tl.tensor,
    piece: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    max_step: tl.tensor,
    CHUNK_TOKENS: tl.constexpr,
) -> None:
    start, count, slot, position = prefill_part(segments, tl.program_id(0), max_step, CHUNK_TOKENS)
    low = tl.minimum(tl.cdiv(tl.maximum(first - start, 0), CHUNK_TOKENS) * CHUNK_TOKENS, count)
    high = tl.minimum(tl.cdiv(tl.maximum(end - start, 0), CHUNK_TOKENS) * CHUNK_TOKENS, count)
    row = piece + tl.program_id(0) * COLUMNS
    tl.store(row + START, tl.maximum(start + low - first, 0))
    tl.store(row + COUNT, high - low)
    tl.store(row + SLOT, slot)
    tl.store(row + POSITION, position + low)
    tl.store(row + SETTLED, position + low)
    tl.store(row + CONFIRMED, high - low)


def cut_piece(segments: Tensor, first: int, end: int, max_step: int, chunk_tokens: int) -> Tensor:
    piece = torch.empty_like(segments)
    launch(piece_kernel, (len(segments),), segments, piece, first, end, max_step, chunk_tokens)
    return piece
