"""The tables that describe live sequences and one step over them."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import MAX_STEP, Column, Node


class Field(IntEnum):
    """Columns of the int64 table that has a row for each slot."""

    LENGTH = 0  # tokens in the slot's history, prompt and output
    LIMIT = 1  # the length at which it ends
    POSITION = 2  # tokens that the layers' caches hold
    SETTLED = 3  # see Column.SETTLED
    SEED = 4
    TOP_K = 5
    SAMPLE_INDEX = 6
    PROMPT_LENGTH = 7


class Setting(IntEnum):
    """Columns of the fp32 table that has a row for each slot."""

    TEMPERATURE = 0
    TOP_P = 1
    LOGPROB_TEMPERATURE = 2
    MIN_P = 3
    REPETITION_PENALTY = 4
    PRESENCE_PENALTY = 5
    FREQUENCY_PENALTY = 6


class Plan(IntEnum):
    """Columns of the host's int32 plan for a step. Its entries share out all the rows, in order.

    An entry's rows take the tokens that its slot's caches lack, then drafts, then padding. Only an entry that lacks
    one token, in a step with drafts, may have more rows than it lacks.
    """

    SLOT = 0  # -1 for padding
    START = 1
    ROWS = 2


class Result(IntEnum):
    """Columns of a step's int32 results, a row for each entry of its plan."""

    EMITTED = 0  # new tokens: the accepted drafts and one more, or none
    DRAFTED = 1  # drafts that were verified
    TOKENS = 2  # `width` token ids start here, and the bits of `width` fp32 logprobs follow; unused ones are 0


class Layout(NamedTuple):
    """The inputs of a step. Each entry has `width` rows of the output head, one more than the drafts it may verify."""

    tokens: Tensor  # [rows]
    segments: Tensor  # of Batch: a row for each entry, and with drafts a second one for the rows it leaves as padding
    picks: Tensor  # [entries]: how many of its head rows need a token
    head_rows: Tensor  # [entries * width], as are the rest: the row of the pass that each head row reads
    positions: Tensor  # of the token to be picked
    seeds: Tensor
    sample_indices: Tensor
    top_k: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    logprob_temperature: Tensor
    paths: Tensor | None = None  # of Batch, for trees

    @classmethod
    def empty(cls, entries: int, rows: int, width: int, device: torch.device, tree: bool = False) -> "Layout":
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape or (entries * width,), dtype=dtype, device=device)

        return cls(
            tokens=new(torch.int64, rows),
            segments=new(torch.int32, entries * segments_per_entry(width), len(Column)),
            picks=new(torch.int32, entries),
            head_rows=new(torch.int64),
            positions=new(torch.int32),
            seeds=new(torch.int64),
            sample_indices=new(torch.int32),
            top_k=new(torch.int32),
            temperature=new(torch.float32),
            top_p=new(torch.float32),
            min_p=new(torch.float32),
            logprob_temperature=new(torch.float32),
            paths=new(torch.int32, entries * segments_per_entry(width), MAX_STEP, len(Node)) if tree else None,
        )


class Committed(NamedTuple):
    """The outcome of a step over trees."""

    results: Tensor  # see Result
    heads: Tensor  # int64 [entries, width]: the head row that gave each emitted token, then the entry's first one
    moves: Tensor  # for Rings.keep_paths


def segments_per_entry(width: int) -> int:
    return 1 if width == 1 else 2


def result_columns(width: int) -> int:
    return Result.TOKENS + 2 * width
