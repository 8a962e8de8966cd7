"""Accept and commit: one program finishes one entry of the step."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..batch import MAX_STEP
from . import columns
from .tables import result_columns, segments_per_entry


@triton.jit(do_not_specialize=["capacity"])
def commit_kernel(
    history: tl.tensor,
    fields: tl.tensor,
    tokens: tl.tensor,
    segments: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    logprobs: tl.tensor,
    results: tl.tensor,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RESULT_COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    entry = tl.program_id(0)
    segments += entry * SEGMENTS * columns.SEGMENT_COLUMNS
    slot = tl.load(segments + columns.SLOT)
    confirmed = tl.load(segments + columns.CONFIRMED)
    drafted = tl.load(segments + columns.COUNT) - confirmed
    settled = tl.load(segments + columns.POSITION) + confirmed
    picking = tl.load(picks + entry) > 0

    depths = tl.arange(0, LANES)
    head, inside = entry * WIDTH + depths, depths < WIDTH
    drafts = tl.load(tokens + tl.load(segments + columns.START) + confirmed + depths, depths < drafted, 0)
    choices = tl.load(picked + head, inside, 0)
    accepted = tl.min(tl.where((depths < drafted) & (drafts == choices), LANES, depths))
    emitted = tl.where(picking, accepted + 1, 0)
    kept = depths < emitted

    tl.store(history + slot.to(tl.int64) * capacity + settled + depths, choices, kept)
    fields += slot * columns.FIELDS
    tl.store(fields + columns.FIELD_SETTLED, settled, slot >= 0)
    tl.store(fields + columns.FIELD_POSITION, settled + accepted, slot >= 0)
    tl.store(fields + columns.FIELD_LENGTH, settled + emitted, picking)

    results += entry * RESULT_COLUMNS
    bits = tl.load(logprobs + head, kept, 0.0).to(tl.int32, bitcast=True)
    tl.store(results + columns.EMITTED, emitted)
    tl.store(results + columns.DRAFTED, drafted)
    tl.store(results + columns.TOKENS + depths, tl.where(kept, choices, 0), inside)
    tl.store(results + columns.TOKENS + WIDTH + depths, bits, inside)


def commit(
    history: Tensor, fields: Tensor, tokens: Tensor, segments: Tensor, picks: Tensor, picked: Tensor, logprobs: Tensor
) -> Tensor:
    width = len(picked) // len(picks)
    results = history.new_empty((len(picks), result_columns(width)))
    launch(
        commit_kernel,
        (len(picks),),
        history,
        fields,
        tokens,
        segments,
        picks,
        picked,
        logprobs,
        results,
        history.shape[1],
        WIDTH=width,
        SEGMENTS=segments_per_entry(width),
        RESULT_COLUMNS=results.shape[1],
        LANES=MAX_STEP,
        num_warps=1,
        early=True,
    )
    return results
