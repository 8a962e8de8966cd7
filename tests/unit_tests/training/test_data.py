import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_gdp.data.options import TextOptions
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer
from megatron_gdp.training.batches import build_rows, micro_batches
from megatron_gdp.training.corpus import Corpus, read_corpus, unigram_entropy

TEXT = "ab é\n\nc\n<|endoftext|>\na b\n"


def read(path, tokenizer=None):
    return documents(read_corpus(path, tokenizer or ByteTokenizer(), TextOptions()))


def documents(corpus):
    return [corpus.get(i).tolist() for i in range(len(corpus.sequence_lengths))]


def write_indexed(prefix, sequences, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for ids in sequences:
        builder.add_document(np.array(ids), [len(ids)])
    builder.finalize(f"{prefix}.idx")


def test_each_document_ends_with_the_tokenizers_end_token(tmp_path):
    tokenizer = HuggingFaceTokenizer.load(Path(__file__).parents[2] / "fixtures/tokenizer.json", "</s>")
    (tmp_path / "text").write_text(TEXT, "utf-8")
    assert read(tmp_path / "text", tokenizer) == [tokenizer.encode(part) + [1] for part in ("ab é\n\nc\n", "a b\n")]


@pytest.mark.parametrize("name", ["data.v1", "data.v1.bin", "data.v1.idx"])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_a_megatron_dataset_by_any_of_its_names(tmp_path, name, dtype):
    write_indexed(tmp_path / "data.v1", [[1, 2, 60000], [], [4]], dtype)
    assert read(tmp_path / name) == [[1, 2, 60000], [4]]


@pytest.mark.parametrize(
    ("file", "size", "message"),
    [
        ("bin", 4, "has 4 bytes.*describes 6"),
        ("idx", 0, "not a whole"),
        ("idx", 20, "not a whole"),
        ("idx", 40, "not a whole"),
    ],
)
def test_a_truncated_dataset_is_named(tmp_path, file, size, message):
    write_indexed(tmp_path / "data", [[1, 2, 3]])
    os.truncate(tmp_path / f"data.{file}", size)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "data")


def test_counting_checks_the_ids():
    corpus = Corpus(np.array([0, 3, 3, 0, 9]), np.array([0, 5]))
    assert unigram_entropy(corpus.part(0, 4).survey(4)[0]) == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match="token id 9 at position 4"):
        corpus.survey(9)


def test_the_digest_sees_ids_and_boundaries_but_not_their_type():
    def digest(ids, offsets, dtype=np.int32):
        return Corpus(np.array(ids, dtype), np.array(offsets)).survey(4)[1]

    assert digest([1, 2, 3], [0, 3]) == digest([1, 2, 3], [0, 3], np.uint16)
    assert len({digest([1, 2, 3], [0, 3]), digest([1, 3, 2], [0, 3]), digest([1, 2, 3], [0, 1, 3])}) == 3


def test_a_split_cuts_the_document_it_falls_in():
    corpus = Corpus(np.arange(7), np.array([0, 2, 6, 7]))
    assert documents(corpus.part(0, 3)) == [[0, 1], [2]]
    assert documents(corpus.part(3, 7)) == [[3, 4, 5], [6]]


def numbered_corpus():
    """A token's id is its place, so the next token of a document is the next number."""
    offsets = np.cumsum([0, 8, 1, 1, 30, 7, 16, 2, 3, 9])
    return Corpus(np.arange(offsets[-1]), offsets)


def test_no_sequence_and_no_target_crosses_a_document():
    corpus = numbered_corpus()
    for batch in itertools.islice(micro_batches(build_rows(corpus, 8, 0, 90), 3, 0, 1), 30):
        assert batch.tokens.shape == (1, 24) and batch.offsets[0] == 0 and batch.offsets[-1] == 24
        for start, stop in itertools.pairwise(batch.offsets.tolist()):
            tokens, labels = batch.tokens[0, start:stop].tolist(), batch.labels[0, start:stop].tolist()
            assert tokens == list(range(tokens[0], tokens[0] + stop - start))
            assert not set(tokens[1:]) & set(corpus.offsets)
            assert labels == [*tokens[1:], -100]


def test_ranks_share_the_rows_of_one_order():
    rows = build_rows(numbered_corpus(), 8, 0, 12)
    whole = [batch.tokens for batch in itertools.islice(micro_batches(rows, 2, 0, 1), 6)]
    for rank in range(2):
        assert all(map(torch.equal, whole[rank::2], (batch.tokens for batch in micro_batches(rows, 2, rank, 2))))


def test_validation_sees_each_token_once_and_pads_with_no_targets():
    rows = build_rows(Corpus(np.arange(1, 22), np.array([0, 21])), 8, 0, None)
    labels = next(micro_batches(rows, 5, 0, 1)).labels
    assert sorted(labels[labels != -100].tolist()) == [token for token in range(1, 22) if token not in (1, 9, 17)]
