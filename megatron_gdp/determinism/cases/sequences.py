"""Cases for laying out, penalizing and committing an inference step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops.sequences import Field, Setting, commit_kernel, layout_kernel, penalty_kernels, reference
from ..entry import Case, Entry

VOCAB_SIZE = 2  # so that random drafts are often accepted


def layout_arguments(width: int, decodes: int, prefill: int, trees: bool, device: torch.device) -> tuple[Any, ...]:
    # (length, limit, position, rows): decodes at every distance from the limit, then cut, last and one-token prefills.
    sequences = [(20 + index, 20 + index + index % (width + 3), 19 + index, width) for index in range(decodes)]
    sequences += [(prefill + 9, prefill + 10, 0, prefill), (prefill + 5, prefill + 30, 5, prefill), (1, 9, 0, 1)]
    slots = torch.randperm(len(sequences)).tolist()
    history = torch.randint(VOCAB_SIZE, (len(slots), max(limit for _, limit, _, _ in sequences)), dtype=torch.int32)
    fields, plan, rows = torch.randint(2**62, (len(slots), len(Field))), [], 0
    for slot, (length, limit, position, allotted) in zip(slots, sequences, strict=True):
        fields[slot, :4] = torch.tensor([length, limit, position, max(position - (allotted == width), 0)])
        fields[slot, Field.TOP_K :] %= torch.tensor([100, 2**31, length + 1])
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
    arguments = layout_arguments(width, decodes, prefill, trees, torch.device("cpu"))
    layout = reference.lay_out(*arguments)
    following = layout.tokens.roll(-1)[layout.head_rows]
    picked = torch.where(torch.rand(following.shape) < 0.7, following, VOCAB_SIZE - 1 - following)
    tensors = *arguments[:2], layout.tokens, layout.segments, layout.picks, picked, -torch.rand(picked.shape)
    return tuple(tensor.to(device) for tensor in tensors)


def _penalize_arguments(
    width: int, decodes: int, prefill: int, vocab_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    """Each penalty is off in half of the slots. Rows lie inside NaN, and two have no distribution."""
    history, fields, settings, *rest = layout_arguments(width, decodes, prefill, False, torch.device("cpu"))
    history.copy_(torch.rand(history.shape) ** 4 * (vocab_size - 1))
    history[:, 0] = vocab_size - 1
    penalties = settings[:, Setting.REPETITION_PENALTY :]
    penalties.copy_((torch.rand(penalties.shape) < 0.5) * (penalties * 1.8 - 0.9) + torch.tensor([1, 0, 0]))
    layout = reference.lay_out(history, fields, settings, *rest)
    logits = torch.full((len(layout.head_rows), vocab_size + -vocab_size % 128), math.nan, dtype=dtype, device=device)
    logits = logits[:, :vocab_size].normal_(std=4)
    logits[:, 1], logits[0] = -0.0, -math.inf
    logits[(decodes + 2) * width, 5] = math.nan
    tables = history, fields, settings, layout.tokens, layout.segments, layout.picks
    return logits, *(table.to(device) for table in tables)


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
        _cases(layout_arguments),
    ),
    Entry(
        "sequences.penalize",
        [penalty_kernels.tally_kernel, penalty_kernels.penalize_kernel],
        penalty_kernels.penalize,
        reference.penalize,
        [
            Case("no-drafts", partial(_penalize_arguments, 1, 6, 7, 256, torch.bfloat16)),
            Case("ragged-with-drafts", partial(_penalize_arguments, 4, 12, 2500, 1101, torch.float16)),
            Case("800m", partial(_penalize_arguments, 4, 32, 131000, 131072, torch.bfloat16), gpu_only=True),
        ],
    ),
    Entry(
        "sequences.commit",
        [commit_kernel.commit_kernel],
        commit_kernel.commit,
        reference.commit,
        _cases(_commit_arguments),
    ),
]
