"""Penalties: tally each entry's tokens, find each head row's largest penalized logit, then write the row below it.

A tally is twice a token's occurrences in the output, plus 1 if it is in the prompt. Tallies are made anew from the
history in every step, so a rejected draft or a resumed request has nothing to undo or restore.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..logprobs.softmax import BLOCK, INFINITY, load_ordered, load_row
from ..paths.kernel import load_node, offset_at
from . import columns
from .tables import segments_per_entry

# Neither changes a bit.
TILE = 1024
PARTS = 32  # programs that share a history, or a row of logits


@triton.jit
def _load_penalties(settings: tl.tensor, slot: tl.tensor, needed: tl.tensor) -> tuple[tl.tensor, ...]:
    """Whether there is any, then the repetition, presence and frequency penalties."""
    settings += slot * columns.SETTINGS
    repetition = tl.load(settings + columns.REPETITION_PENALTY, needed, 1.0)
    presence = tl.load(settings + columns.PRESENCE_PENALTY, needed, 0.0)
    frequency = tl.load(settings + columns.FREQUENCY_PENALTY, needed, 0.0)
    return (repetition != 1) | (presence != 0) | (frequency != 0), repetition, presence, frequency


@triton.jit(do_not_specialize=["capacity", "entry_stride"])
def tally_kernel(
    history: tl.tensor,
    fields: tl.tensor,
    settings: tl.tensor,
    segments: tl.tensor,
    picks: tl.tensor,
    tallies: tl.tensor,
    capacity: tl.tensor,
    entry_stride: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    entry = tl.program_id(0).to(tl.int64)
    slot = tl.load(segments + entry * entry_stride + columns.SLOT).to(tl.int64)
    penalized, repetition, _, _ = _load_penalties(settings, slot, tl.load(picks + entry) > 0)
    if penalized:
        length = tl.load(fields + slot * columns.FIELDS + columns.FIELD_LENGTH).to(tl.int32)
        prompt_length = tl.load(fields + slot * columns.FIELDS + columns.FIELD_PROMPT).to(tl.int32)
        first = tl.where(repetition == 1, prompt_length, 0) + tl.program_id(1) * TILE
        for start in range(first, length, tl.num_programs(1) * TILE):
            positions = start + tl.arange(0, TILE)
            places = (
                tallies + entry * vocab_size + tl.load(history + slot * capacity + positions, positions < length, 0)
            )
            tl.atomic_or(places, 1, positions < prompt_length, sem="relaxed")
            tl.atomic_add(places, 2, (positions >= prompt_length) & (positions < length), sem="relaxed")


@triton.jit(do_not_specialize=["entry_stride", "width"])
def penalize_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    segments: tl.tensor,
    picks: tl.tensor,
    paths: tl.tensor | None,
    tallies: tl.tensor,
    peaks: tl.tensor,
    results: tl.tensor,
    row_stride: tl.tensor,
    result_stride: tl.tensor,
    entry_stride: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Without `results` it stores the peak of its part of the row, and with them it reads the row's peaks."""
    await_inputs()
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    entry, depth = row // width, (row % width).to(tl.int32)
    segments += entry * entry_stride
    needed = depth < tl.load(picks + entry)
    penalized, repetition, presence, frequency = _load_penalties(settings, tl.load(segments + columns.SLOT), needed)
    drafts = tokens + tl.load(segments + columns.START) + tl.load(segments + columns.CONFIRMED)
    if paths is not None:
        route, depth, _ = load_node(paths, entry * (entry_stride // columns.SEGMENT_COLUMNS), depth - 1)
    if results is None:
        peak = tl.full((TILE,), -INFINITY, tl.float32)
        end = tl.where(penalized, vocab_size, 0)
    else:
        top = tl.max(load_row(peaks, row, parts, -INFINITY, PARTS), 0) + 0.0
        shift = tl.where(tl.abs(top) < INFINITY, top, 0.0)
        end = vocab_size
    for start in range(part * TILE, end, parts * TILE):
        ids = start + tl.arange(0, TILE)
        values = load_ordered(logits + row * row_stride, ids, vocab_size)
        if penalized:
            tally = tl.load(tallies + entry * vocab_size + ids, ids < vocab_size, 0)
            for draft in range(depth):
                offset = draft if paths is None else offset_at(route, draft)
                tally += tl.where(ids == tl.load(drafts + offset).to(tl.int32), 2, 0)
            scaled = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where(tally > 0, scaled, values)
            values = tl.where(tally > 1, values - ((tally >> 1).to(tl.float32) * frequency + presence), values)
        if results is None:
            peak = tl.maximum(peak, values)
        else:
            tl.store(
                results + row * result_stride + ids, (values - shift).to(results.dtype.element_ty), ids < vocab_size
            )
    if results is None:
        tl.store(peaks + row * parts + part, tl.max(peak, 0))


def penalize(
    logits: Tensor,
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    tokens: Tensor,
    segments: Tensor,
    picks: Tensor,
    paths: Tensor | None = None,
) -> Tensor:
    (rows, vocab_size), entries, capacity = logits.shape, len(picks), history.shape[1]
    width, parts = rows // entries, min(PARTS, triton.cdiv(vocab_size, TILE))
    entry_stride = segments_per_entry(width) * segments.stride(0)
    tallies = history.new_zeros((entries, vocab_size))
    peaks = logits.new_empty((rows, parts), dtype=torch.float32)
    # Rows stay aligned when the vocabulary's size is odd.
    results = logits.new_empty((rows, vocab_size + -vocab_size % BLOCK.value))[:, :vocab_size]

    tensors = history, fields, settings, segments, picks, tallies
    grid = entries, min(PARTS, triton.cdiv(capacity, TILE))
    launch(tally_kernel, grid, *tensors, capacity, entry_stride, vocab_size, TILE, early=True)
    sizes = logits.stride(0), results.stride(0), entry_stride, width, vocab_size, TILE, PARTS
    for target in (None, results):
        sources = logits, settings, tokens, segments, picks, paths, tallies, peaks
        launch(penalize_kernel, (rows, parts), *sources, target, *sizes, early=True)
    return results
