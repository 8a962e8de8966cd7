"""Logprobs of given sequences, from the training forward."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..models import GDPModel
from ..ops.batch import Batch
from ..ops.logprobs.reference import IGNORED_TARGET


def _packs(lengths: list[int], max_rows: int) -> Iterator[slice]:
    """Runs of whole sequences within `max_rows`. A longer sequence is a pack of its own."""
    first = rows = 0
    for index, length in enumerate(lengths):
        if rows and rows + length > max_rows:
            yield slice(first, index)
            first, rows = index, 0
        rows += length
    if rows:
        yield slice(first, len(lengths))


def score(model: GDPModel, sequences: list[list[int]], temperatures: list[float], max_rows: int) -> list[Tensor]:
    """For each sequence, the fp32 logprobs of its tokens after the first."""
    device, lengths = model.output_weight.device, [len(sequence) for sequence in sequences]
    scores = []
    for pack in _packs(lengths, max_rows):
        tokens = [token for sequence in sequences[pack] for token in sequence]
        targets = [token for sequence in sequences[pack] for token in (*sequence[1:], IGNORED_TARGET)]
        temperature = torch.tensor(temperatures[pack], dtype=torch.float32)
        logprobs = model.logprobs(
            torch.tensor(tokens, device=device),
            torch.tensor(targets, device=device),
            Batch.from_offsets(torch.tensor([0, *itertools.accumulate(lengths[pack])], device=device)),
            temperature.repeat_interleave(torch.tensor(lengths[pack])).to(device),
        )
        scores += [piece[:-1] for piece in logprobs.split(lengths[pack])]
    return scores
