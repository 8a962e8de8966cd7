"""Logprobs of given sequences, from the training forward or from the hidden rows of a step."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..models import GDPModel
from ..ops.batch import Batch
from ..ops.logprobs import IGNORED_TARGET, rank_logits
from .results import encode_top
from .sampling_params import SamplingParams
from .transfer import upload

MAX_LOGITS = 2**26  # held at once by row_logprobs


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


@torch.no_grad()
def row_logprobs(model: GDPModel, hidden: Tensor, targets: list[int], params: SamplingParams) -> Tensor:
    """Queue the logprob of the token that follows each of the final `hidden` rows, for `results.decode_logprobs`."""
    vocab_size, padded = model.model_config.vocab_size, model.model_config.padded_vocab_size
    count, step = min(params.top_logprobs, vocab_size), max(MAX_LOGITS // padded, 1)
    tokens = hidden.new_empty(len(hidden), dtype=torch.int64)
    upload(tokens, targets)
    temperature = hidden.new_full((len(hidden),), params.logprob_temperature, dtype=torch.float32)
    table = hidden.new_empty((len(hidden), 1 + 2 * count), dtype=torch.int32)
    for first in range(0, len(hidden), step):
        rows = slice(first, first + step)
        ranking = rank_logits(
            model.logits(hidden[rows]), tokens[rows], count, vocab_size=vocab_size, temperature=temperature[rows]
        )
        torch.cat([ranking.logprobs.view(torch.int32)[:, None], encode_top(ranking)], 1, out=table[rows])
    return table
