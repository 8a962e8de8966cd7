"""Accept and commit: one program finishes one entry of the step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arena.kernel import MOVE_COLUMNS, MOVE_LENGTH, MOVE_POSITION, MOVE_ROUTE, MOVE_SLOT
from ..arithmetic.launch import await_inputs, launch
from ..batch import MAX_STEP, Move
from ..paths.kernel import NODES, load_node, offset_at
from . import columns
from .tables import Committed, result_columns, segments_per_entry


@triton.jit
def _longest_path(nodes: tl.tuple, drafts: tl.tensor, drafted: tl.tensor, picked: tl.tensor) -> tl.tuple:
    """The route and length of the accepted drafts."""
    routes, lengths, _ = nodes
    index = tl.arange(0, NODES)
    live = index < drafted
    wrong = tl.sum(tl.where(tl.load(picked + 1 + offset_at(routes, lengths - 2), live, 0) == drafts, 0, 1 << index))
    faults = (wrong >> offset_at(routes[:, None], index[None, :])) & (index[None, :] < lengths[:, None]).to(tl.int32)
    lengths = tl.where(live & (tl.max(faults, 1) == 0), lengths, 0)
    accepted = tl.max(lengths)
    last = tl.min(tl.where(lengths == accepted, index, NODES))
    return tl.sum(tl.where((index == last) & (lengths > 0), routes, 0)), accepted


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
    tree: tl.tuple | None,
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
    if tree is None:
        choices = tl.load(picked + head, inside, 0)
        accepted = tl.min(tl.where((depths < drafted) & (drafts == choices), LANES, depths))
    else:
        paths, heads, moves = tree
        nodes = load_node(paths, entry * SEGMENTS, depths)
        route, accepted = _longest_path(nodes, drafts, drafted, picked + entry * WIDTH)
        head = entry * WIDTH + tl.where(depths <= accepted, 1 + offset_at(route, depths - 1), 0)
        choices = tl.load(picked + head, inside, 0)
        tl.store(heads + entry * WIDTH + depths, head, inside)
        moves += entry * MOVE_COLUMNS
        tl.store(moves + MOVE_SLOT, slot)
        tl.store(moves + MOVE_POSITION, settled)
        tl.store(moves + MOVE_ROUTE, route)
        tl.store(moves + MOVE_LENGTH, accepted)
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
    history: Tensor,
    fields: Tensor,
    tokens: Tensor,
    segments: Tensor,
    picks: Tensor,
    picked: Tensor,
    logprobs: Tensor,
    tree: tuple[Tensor, ...] | None = None,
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
        tree,
        history.shape[1],
        WIDTH=width,
        SEGMENTS=segments_per_entry(width),
        RESULT_COLUMNS=results.shape[1],
        LANES=MAX_STEP,
        num_warps=1,
        early=True,
    )
    return results


def commit_paths(
    history: Tensor,
    fields: Tensor,
    tokens: Tensor,
    segments: Tensor,
    picks: Tensor,
    picked: Tensor,
    logprobs: Tensor,
    paths: Tensor,
) -> Committed:
    heads, moves = torch.empty_like(picked).view(len(picks), -1), history.new_empty((len(picks), len(Move)))
    results = commit(history, fields, tokens, segments, picks, picked, logprobs, (paths, heads, moves))
    return Committed(results, heads, moves)
