"""The checked entry points. None reads a value on the host, so a CUDA graph can hold them all."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..checks import HALF, check_table, check_tensor
from ..logprobs.checks import resolve_vocab_size, unpadded
from ..paths.op import check_drafts
from . import commit_kernel, layout_kernel, penalty_kernels, reference
from .tables import Committed, Field, Layout, Plan, Setting

lay_out = Twins(layout_kernel.lay_out, reference.lay_out)
penalize = Twins(penalty_kernels.penalize, reference.penalize)
commit = Twins(commit_kernel.commit, reference.commit)
commit_paths = Twins(commit_kernel.commit_paths, reference.commit_paths)


def _check_sequences(history: Tensor, fields: Tensor) -> None:
    check_table("history", history, ["slots", "capacity"], torch.int32, history.device)
    check_table("fields", fields, [len(history), len(Field)], torch.int64, history.device)


def _check_plan(history: Tensor, fields: Tensor, settings: Tensor, plan: Tensor) -> None:
    _check_sequences(history, fields)
    check_table("settings", settings, [len(history), len(Setting)], torch.float32, history.device)
    check_table("plan", plan, ["entries", len(Plan)], torch.int32, history.device)


def _check_picks(history: Tensor, fields: Tensor, layout: Layout, picked: Tensor, logprobs: Tensor) -> None:
    _check_sequences(history, fields)
    check_table("picked", picked, [len(layout.head_rows)], torch.int64, history.device)
    check_table("logprobs", logprobs, [len(layout.head_rows)], torch.float32, history.device)


def lay_out_step(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    rows: int,
    vocab_size: int,
    drafts: Tensor | None = None,
    parents: Tensor | None = None,
) -> Layout:
    """Turn a plan of `rows` rows into a step's inputs. A sequence that has reached its limit becomes padding.

    `drafts` and `parents` are int32 [entries, width - 1]. Each entry verifies its leading chain of drafts: it ends at
    an id outside the vocabulary, at a parent other than the draft before (-1 for the first), or at the limit.
    """
    _check_plan(history, fields, settings, plan)
    if drafts is not None:
        check_drafts("drafts", drafts, len(plan), history.device)
        if parents is not None:
            check_table("parents", parents, list(drafts.shape), torch.int32, history.device)
    return lay_out(history, fields, settings, plan, rows, vocab_size, drafts, parents, False)


def lay_out_tree(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    rows: int,
    vocab_size: int,
    drafts: Tensor,
    parents: Tensor,
) -> Layout:
    """As `lay_out_step`, for trees: `parents` names the earlier draft that each one follows, or -1 for none.

    A draft with an id outside the vocabulary or any other parent is dropped, with its descendants. Of the rest, the
    first are verified, as many as a chain could have: each has one row of the pass and one of the output head.
    """
    _check_plan(history, fields, settings, plan)
    check_drafts("drafts", drafts, len(plan), history.device)
    check_table("parents", parents, list(drafts.shape), torch.int32, history.device)
    return lay_out(history, fields, settings, plan, rows, vocab_size, drafts, parents, True)


def penalize_step(
    logits: Tensor, history: Tensor, fields: Tensor, settings: Tensor, layout: Layout, vocab_size: int
) -> Tensor:
    """The logits to sample from, [head rows, vocab_size]. A row's prefix is its history and the drafts that lead to it.

    In fp32, the logit of a token in the prefix is divided by the repetition penalty if positive, and else multiplied.
    A token that occurs c > 0 times after the prompt then loses c * frequency penalty + presence penalty. The row is
    lowered until its largest logit is 0, so that rounding to 16 bits costs the likely tokens almost nothing.
    A row without penalties keeps its values.
    """
    _check_sequences(history, fields)
    check_table("settings", settings, [len(history), len(Setting)], torch.float32, history.device)
    check_tensor("logits", logits, [len(layout.head_rows), "padded_vocab"], HALF, history.device)
    logits = unpadded(logits, resolve_vocab_size(vocab_size, logits.shape[1]))
    return penalize(logits, history, fields, settings, layout.tokens, layout.segments, layout.picks, layout.paths)


def commit_step(history: Tensor, fields: Tensor, layout: Layout, picked: Tensor, logprobs: Tensor) -> Tensor:
    """Accept drafts while they equal the model's picks, extend `history` and `fields`, and return the `Result` table.

    `picked` and `logprobs` have a value for each row of the output head.
    """
    _check_picks(history, fields, layout, picked, logprobs)
    if layout.paths is not None:
        raise ValueError("layout is from lay_out_tree; commit it with commit_tree")
    return commit(history, fields, layout.tokens, layout.segments, layout.picks, picked, logprobs)


def commit_tree(history: Tensor, fields: Tensor, layout: Layout, picked: Tensor, logprobs: Tensor) -> Committed:
    """As `commit_step`, along the longest path whose drafts all equal the picks, or the first of several such.

    Before the next pass, `Rings.keep_paths` must apply the result's moves to the caches.
    """
    _check_picks(history, fields, layout, picked, logprobs)
    if layout.paths is None:
        raise ValueError("layout is from lay_out_step; commit it with commit_step")
    return commit_paths(history, fields, layout.tokens, layout.segments, layout.picks, picked, logprobs, layout.paths)
