"""Rows from Megatron's GPTDataset, packed so that each document in them is a sequence of its own."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split
from torch import Tensor

from ..ops.logprobs.reference import IGNORED_TARGET
from .corpus import Corpus


@dataclass(frozen=True)
class MicroBatch:
    """On the CPU. The last token of each sequence has no target, so nothing is predicted across a boundary."""

    tokens: Tensor  # [1, rows * seq_length]
    labels: Tensor  # the same shape
    offsets: Tensor  # [sequences + 1]
    first_row: int = 0  # its place in the order of the data

    def part(self, rank: int, ranks: int) -> "MicroBatch":
        """A context-parallel rank's tokens, with the offsets of all."""
        return replace(self, tokens=self.tokens.chunk(ranks, 1)[rank], labels=self.labels.chunk(ranks, 1)[rank])


def build_rows(corpus: Corpus, seq_length: int, seed: int, count: int | None) -> GPTDataset:
    """At least `count` shuffled rows, in as many epochs as that takes; or, for None, every token once.

    Call this before torch.distributed starts: after that, ranks but the first look for the first one's index files.
    """
    with tempfile.TemporaryDirectory() as cache:
        config = GPTDatasetConfig(
            random_seed=seed,
            sequence_length=seq_length,
            path_to_cache=cache,
            tokenizer=SimpleNamespace(eod=None, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
            inter_document_masking=True,
            # GPTDataset does not say whether that token starts another document.
            add_extra_token_to_sequence=False,
            drop_last_partial_validation_sequence=False,
        )
        documents = np.arange(len(corpus.sequence_lengths), dtype=np.int32)
        return GPTDataset(corpus, None, documents, count, Split.valid if count is None else Split.train, config)


def micro_batches(rows: GPTDataset, size: int, rank: int, ranks: int, start: int = 0) -> Iterator[MicroBatch]:
    """This rank's share of the rows from `start` on, and after the last of them rows without targets."""
    length = rows.config.sequence_length
    for first in itertools.count(start + rank * size, ranks * size):
        samples = [rows[row if row < len(rows) else None] for row in range(first, first + size)]
        offsets = torch.cat([sample["cu_seqlens"] + i * length for i, sample in enumerate(samples)]).unique()
        tokens, labels, mask = (
            torch.cat([sample[key] for sample in samples]) for key in ("tokens", "labels", "loss_mask")
        )
        labels[mask == 0] = IGNORED_TARGET
        labels[offsets[1:] - 1] = IGNORED_TARGET
        yield MicroBatch(tokens[None], labels[None], offsets, first)
