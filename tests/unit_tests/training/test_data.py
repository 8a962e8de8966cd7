import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer
from megatron_gdp.training.batches import build_rows, micro_batches
from megatron_gdp.training.corpus import Corpus, read_corpus, unigram_entropy

TEXT = "ab é\n\nc\n<|endoftext|>\na b\n"


def read(path, tokenizer=None, encoding="utf-8"):
    corpus = read_corpus(path, tokenizer or ByteTokenizer(), encoding, "<|endoftext|>")
    return documents(corpus)


def documents(corpus):
    return [corpus.get(i).tolist() for i in range(len(corpus.sequence_lengths))]


def write_indexed(prefix, sequences, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for ids in sequences:
        builder.add_document(np.array(ids), [len(ids)])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (TEXT, "utf-8"),
        ("\ufeff" + TEXT, "utf-8"),
        (TEXT.replace("\n", "\r\n"), "utf-8"),
        (TEXT.replace("\n", "\r"), "utf-8"),
        (TEXT.rstrip(), "utf-8"),
        ("\n" + TEXT + "\n\n", "utf-8"),
        (TEXT + "<|endoftext|>\n \n", "utf-8"),
        (TEXT, "utf-16"),
        (TEXT, "cp1252"),
    ],
)
def test_text_as_people_save_it_gives_the_same_tokens(tmp_path, saved, encoding):
    (tmp_path / "text").write_bytes(saved.encode(encoding))
    assert read(tmp_path / "text", encoding=encoding) == [list("ab é\n\nc\n".encode()), list(b"a b\n")]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"one\r\ntwo\r\ncaf\xe9\r\n", "line 3: byte 0xe9"),
        (b"line\n" * 5000 + b"\xff", "line 5001: byte 0xff"),
        (TEXT.encode("utf-16"), "line 1: byte 0xff"),
        ("plain".encode("utf-16-le"), "line 1: a NUL"),
    ],
    ids=["cp1252", "far in", "utf-16", "utf-16 without a mark"],
)
def test_a_wrong_encoding_is_named_with_its_line(tmp_path, saved, message):
    (tmp_path / "text").write_bytes(saved)
    with pytest.raises(ValueError, match=f"{message}.*--encoding"):
        read(tmp_path / "text")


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
    assert unigram_entropy(corpus.part(0, 4).count_tokens(4)) == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match="token id 9 at position 4"):
        corpus.count_tokens(9)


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
