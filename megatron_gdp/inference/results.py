"""The int32 tables in which results reach the host. A logprob travels as its bits."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.logprobs import Ranking
from ..ops.sequences.tables import Result, result_columns

TopLogprobs = dict[int, float]  # token id to logprob, the most likely first


class Picks(NamedTuple):
    """What a step gave one entry of its plan: the accepted drafts and one more token, or none."""

    token_ids: list[int]
    logprobs: list[float]
    drafted: int  # drafts that were verified
    top: NDArray[np.int32] | None = None  # for decode_top, which only the requests that asked pay for


def encode_top(ranking: Ranking) -> Tensor:
    """[rows, 2 * count]: the most likely tokens, then their logprobs."""
    return torch.cat([ranking.top_tokens, ranking.top_logprobs.view(torch.int32)], 1)


def decode_top(top: NDArray[np.int32]) -> list[TopLogprobs]:
    """`top` is [rows, 2, count]."""
    rows = zip(top[:, 0].tolist(), top[:, 1].view(np.float32).tolist(), strict=True)
    return [dict(zip(tokens, logprobs, strict=True)) for tokens, logprobs in rows]


def decode_step(table: Tensor, entries: int, width: int) -> list[Picks]:
    """The first `entries` rows of a downloaded DeviceStep table, for steps of up to `width` tokens."""
    values, end = table.numpy()[:entries], result_columns(width)
    count = (values.shape[1] - end) // (2 * width)
    return [
        Picks(token_ids[:emitted], logprobs[:emitted], drafted, top)
        for emitted, drafted, token_ids, logprobs, top in zip(
            values[:, Result.EMITTED].tolist(),
            values[:, Result.DRAFTED].tolist(),
            values[:, Result.TOKENS : end - width].tolist(),
            values.view(np.float32)[:, end - width : end].tolist(),
            values[:, end:].reshape(entries, width, 2, count) if count else [None] * entries,
            strict=True,
        )
    ]


def decode_logprobs(table: Tensor) -> tuple[list[float], list[TopLogprobs]]:
    """A downloaded `row_logprobs` table: in each row a logprob, then what `encode_top` gave."""
    values = table.numpy()
    top = values[:, 1:].reshape(len(values), 2, values.shape[1] // 2)
    return values.view(np.float32)[:, 0].tolist(), decode_top(top) if top.size else []
