"""Cases for the bookkeeping of learned drafters."""

import math
from functools import partial
from typing import Any

import torch

from ...ops.drafting import (
    Ahead,
    Store,
    follow_kernel,
    join_kernel,
    reference,
    share_kernel,
    store_kernels,
    tree_kernel,
)
from ...ops.sequences import Field, Setting
from ..entry import Batching, Case, Entry

SLOTS = 9


def _follow(width: int, tree: bool, ahead: Ahead, device: torch.device) -> tuple[Any, ...]:
    # Rows, position before, confirmed rows, rows kept, length after and limit; the last entry is padding.
    entries = [
        (width, 5, 1, width, 6 + width, 700),
        (width, 70, 1, min(2, width), 71 + min(2, width), 700),
        (600, 3, 600, 600, 604, 700),  # a prompt ends
        (9, 0, 9, 9, 30, 700),  # a prompt goes on
        (width, 9, 1, 1, 11, 11),  # the sequence ends
        (width, 9, 1, 1, 11, 12),  # no room for a draft
        (width, 60, 1, 1, 62, 65),  # its pages end
        (width + 2, 0, width + 2, 0, 0, 0),
    ]
    fields = torch.randint(1000, (SLOTS, len(Field)))
    plan, segments, start = [], [], 0
    for slot, (rows, position, confirmed, kept, length, limit) in zip([3, 1, 0, 8, 4, 6, 5, -1], entries, strict=True):
        if slot >= 0:
            fields[slot, [Field.POSITION, Field.LENGTH, Field.LIMIT]] = torch.tensor([position + kept, length, limit])
        plan.append([slot, start, rows])
        segments += [[start, rows, slot, position, position, confirmed], [start + rows, 0, -1, 0, 0, 0]][:width]
        start += rows
    history = torch.randint(256, (SLOTS, 700), dtype=torch.int32)
    tables = (torch.tensor(table, dtype=torch.int32) for table in (plan, segments))
    heads = torch.arange(len(plan))[:, None] * width + torch.randint(width, (len(plan), width))
    tensors = (x.to(device) for x in (history, fields, torch.rand(SLOTS, len(Setting)), *tables))
    return *tensors, heads.to(device) if tree else None, start, ahead


def _join(size: int, dtype: torch.dtype, zero_centered: bool, device: torch.device) -> tuple[Any, ...]:
    table, states, weights = (torch.randn(rows, size, dtype=dtype, device=device) for rows in (20, 14, 2))
    return torch.randint(20, (7,), device=device), table, states[::2], tuple(weights), 1e-5, zero_centered


def _store(device: torch.device) -> Store:
    tokens, parents = torch.randint(-1, 7, (2, SLOTS, 7), dtype=torch.int32, device=device)
    return Store(tokens.clone(), parents.clone(), torch.rand(SLOTS, 7, device=device))


def _slots(device: torch.device) -> torch.Tensor:
    return torch.tensor([4, -1, 0, 8, -1], dtype=torch.int32, device=device)


def _keep(count: int, tree: bool, rated: bool, device: torch.device) -> tuple[Any, ...]:
    table = torch.randint(256, (5, count), dtype=torch.int32, device=device)
    columns = [column if tree else column.long() for column in table.unbind(1)]
    confidences = torch.rand(5, count, device=device) if rated else None
    return _slots(device), columns, table % 3 - 1 if tree else None, confidences, _store(device)


def _recall(count: int, device: torch.device) -> tuple[Any, ...]:
    return _slots(device).repeat_interleave(3)[::3], _store(device), count


def _grow(nodes: int, fan: int, depth: int, device: torch.device) -> tuple[Any, ...]:
    """Logprobs from a few values, so that there are ties."""
    values, rows, tree = torch.tensor([0, -0.25, -0.25, -0.5, -1.1, -3, -math.inf, math.nan]), 12 * fan, None
    for _ in range(depth + 1):
        children, logprobs = torch.randint(256, (rows, fan), dtype=torch.int32), values[torch.randint(8, (rows, fan))]
        arguments: tuple[Any, ...] = (
            *(x.to(device) for x in (children, logprobs, torch.randint(256, (rows,)))),
            tree,
            nodes,
        )
        tree = reference.grow_tree(*arguments).tree
    return arguments


def _share(entries: int, width: int, count: int, device: torch.device) -> tuple[Any, ...]:
    values = torch.tensor([0, 0.3, 0.5, 0.5, 0.9, 1, 1, 2, math.nan])
    plan = (torch.randperm(entries, dtype=torch.int32) - 2).clamp(min=-1)[:, None].repeat(1, 3)
    return plan.to(device), values[torch.randint(9, (entries, 7))].to(device), entries * width, count


ENTRIES = [
    Entry(
        "drafting.follow",
        [follow_kernel.follow_kernel],
        follow_kernel.follow_step,
        reference.follow_step,
        [
            Case("nothing", partial(_follow, 1, False, Ahead(0))),
            Case("chain", partial(_follow, 8, False, Ahead(7, 6))),
            Case("tree", partial(_follow, 8, True, Ahead(4, 3, rows=8, offset=-2, stride=0, fan=3))),
            Case("block", partial(_follow, 4, False, Ahead(3, 1, rows=7))),
        ],
    ),
    Entry(
        "drafting.join",
        [join_kernel.join_kernel],
        join_kernel.join_normed,
        reference.join_normed,
        [
            Case("plain", partial(_join, 512, torch.bfloat16, False)),
            Case("ragged, zero-centred", partial(_join, 200, torch.float16, True)),
            Case("wide", partial(_join, 4096, torch.bfloat16, False)),
        ],
        batch=Batching(["arguments[0]", "arguments[2]", "result"]),
    ),
    Entry(
        "drafting.keep",
        [store_kernels.keep_kernel],
        store_kernels.keep_drafts,
        reference.keep_drafts,
        [
            Case("nothing", partial(_keep, 0, False, False)),
            Case("rated", partial(_keep, 3, False, True)),
            Case("tree", partial(_keep, 7, True, False)),
            Case("small tree", partial(_keep, 3, True, False)),
        ],
    ),
    Entry(
        "drafting.recall",
        [store_kernels.recall_kernel],
        store_kernels.recall_drafts,
        reference.recall_drafts,
        [Case("some", partial(_recall, 3)), Case("all", partial(_recall, 7))],
    ),
    Entry(
        "drafting.grow",
        [tree_kernel.grow_kernel],
        tree_kernel.grow_tree,
        reference.grow_tree,
        [
            Case("first depth", partial(_grow, 7, 3, 0)),
            Case("not yet full", partial(_grow, 7, 2, 1)),
            Case("deep", partial(_grow, 5, 3, 3)),
            Case("widest", partial(_grow, 7, 7, 2)),
        ],
    ),
    Entry(
        "drafting.share",
        [share_kernel.share_kernel],
        share_kernel.share_rows,
        reference.share_rows,
        [
            Case("few", partial(_share, 8, 2, 3)),
            Case("wide", partial(_share, 48, 4, 7)),
            Case("many", partial(_share, 384, 4, 5)),
        ],
    ),
]
