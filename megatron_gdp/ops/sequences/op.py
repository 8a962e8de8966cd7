"""The checked entry points. None reads a value on the host, so a CUDA graph can hold them all."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins
from ..batch import MAX_STEP
from ..checks import HALF, check_table, check_tensor
from ..logprobs.checks import resolve_vocab_size, unpadded
from . import commit_kernel, layout_kernel, penalty_kernels, reference
from .tables import Field, Layout, Plan, Setting

lay_out = Twins(layout_kernel.lay_out, reference.lay_out)
penalize = Twins(penalty_kernels.penalize, reference.penalize)
commit = Twins(commit_kernel.commit, reference.commit)


def _check_sequences(history: Tensor, fields: Tensor) -> None:
    check_table("history", history, ["slots", "capacity"], torch.int32, history.device)
    check_table("fields", fields, [len(history), len(Field)], torch.int64, history.device)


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
    device = history.device
    _check_sequences(history, fields)
    check_table("settings", settings, [len(history), len(Setting)], torch.float32, device)
    check_table("plan", plan, ["entries", len(Plan)], torch.int32, device)
    if drafts is not None:
        check_table("drafts", drafts, [len(plan), "drafts"], torch.int32, device)
        if not 1 <= drafts.shape[1] < MAX_STEP:
            raise ValueError(f"drafts has {drafts.shape[1]} columns; expected 1 to {MAX_STEP - 1}")
        if parents is not None:
            check_table("parents", parents, list(drafts.shape), torch.int32, device)
    return lay_out(history, fields, settings, plan, rows, vocab_size, drafts, parents)


def penalize_step(
    logits: Tensor, history: Tensor, fields: Tensor, settings: Tensor, layout: Layout, vocab_size: int
) -> Tensor:
    """The logits to sample from, [head rows, vocab_size]. A row's prefix is its history and the drafts before it.

    In fp32, the logit of a token in the prefix is divided by the repetition penalty if positive, and else multiplied.
    A token that occurs c > 0 times after the prompt then loses c * frequency penalty + presence penalty. The row is
    lowered until its largest logit is 0, so that rounding to 16 bits costs the likely tokens almost nothing.
    A row without penalties keeps its values.
    """
    _check_sequences(history, fields)
    check_table("settings", settings, [len(history), len(Setting)], torch.float32, history.device)
    check_tensor("logits", logits, [len(layout.head_rows), "padded_vocab"], HALF, history.device)
    logits = unpadded(logits, resolve_vocab_size(vocab_size, logits.shape[1]))
    return penalize(logits, history, fields, settings, layout.tokens, layout.segments, layout.picks)


def commit_step(history: Tensor, fields: Tensor, layout: Layout, picked: Tensor, logprobs: Tensor) -> Tensor:
    """Accept drafts while they equal the model's picks, extend `history` and `fields`, and return the `Result` table.

    `picked` and `logprobs` have a value for each row of the output head.
    """
    _check_sequences(history, fields)
    check_table("picked", picked, [len(layout.head_rows)], torch.int64, history.device)
    check_table("logprobs", logprobs, [len(layout.head_rows)], torch.float32, history.device)
    return commit(history, fields, layout.tokens, layout.segments, layout.picks, picked, logprobs)
