"""Cases for laying out and committing an inference step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops.sequences import Setting, commit_kernel, layout_kernel, reference
from ..entry import Case, Entry

VOCAB_SIZE = 2  # so that random drafts are often accepted


def _layout_arguments(width: int, decodes: int, prefill: int, trees: bool, device: torch.device) -> tuple[Any, ...]:
    # (length, limit, position, rows): decodes at every distance from the limit, then cut, last and one-token prefills.
    sequences = [(20 + index, 20 + index + index % (width + 3), 19 + index, width) for index in range(decodes)]
    sequences += [(prefill + 9, prefill + 10, 0, prefill), (prefill + 5, prefill + 30, 5, prefill), (1, 9, 0, 1)]
    slots = torch.randperm(len(sequences)).tolist()
    history = torch.randint(VOCAB_SIZE, (len(slots), max(limit for _, limit, _, _ in sequences)), dtype=torch.int32)
    fields, plan, rows = torch.randint(2**62, (len(slots), 6)), [], 0
    for slot, (length, limit, position, allotted) in zip(slots, sequences, strict=True):
        fields[slot, :4] = torch.tensor([length, limit, position, max(position - (allotted == width), 0)])
        fields[slot, 5] %= 100
        plan.append((slot, rows, allotted))
        rows += allotted
    plan += [(-1, rows, 11), (-1, rows + 11, 0)]

    shape = (len(plan), width - 1)
    drafts = torch.randint(VOCAB_SIZE, shape)
    drafts = torch.where(torch.rand(shape) < 0.1, drafts * (VOCAB_SIZE + 1) - 1, drafts)
    parents = torch.where(torch.rand(shape) < 0.1, -1, torch.arange(width - 1) - 1)
    return (
        history.to(device),
        fields.to(device),
        torch.rand(len(slots), len(Setting)).to(device),
        torch.tensor(plan, dtype=torch.int32, device=device),
        rows + 11,
        VOCAB_SIZE,
        drafts.int().to(device) if width > 1 else None,
        parents.int().to(device) if trees else None,
    )


def _commit_arguments(width: int, decodes: int, prefill: int, trees: bool, device: torch.device) -> tuple[Any, ...]:
    arguments = _layout_arguments(width, decodes, prefill, trees, torch.device("cpu"))
    layout = reference.lay_out(*arguments)
    following = layout.tokens.roll(-1)[layout.head_rows]
    picked = torch.where(torch.rand(following.shape) < 0.7, following, VOCAB_SIZE - 1 - following)
    tensors = *arguments[:2], layout.tokens, layout.segments, layout.picks, picked, -torch.rand(picked.shape)
    return tuple(tensor.to(device) for tensor in tensors)


def _cases(arguments: Callable[..., tuple[Any, ...]]) -> list[Case]:
    return [
        Case("no-drafts", partial(arguments, 1, 6, 7, False)),
        Case("three-drafts", partial(arguments, 4, 20, 600, False)),
        Case("seven-drafts-with-parents", partial(arguments, 8, 22, 9, True)),
        Case("full-step", partial(arguments, 4, 256, 3500, False), gpu_only=True),
    ]


ENTRIES = [
    Entry(
        "sequences.lay_out",
        [layout_kernel.layout_kernel],
        layout_kernel.lay_out,
        reference.lay_out,
        _cases(_layout_arguments),
    ),
    Entry(
        "sequences.commit",
        [commit_kernel.commit_kernel],
        commit_kernel.commit,
        reference.commit,
        _cases(_commit_arguments),
    ),
]
