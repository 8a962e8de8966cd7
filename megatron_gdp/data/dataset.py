"""A prepared dataset: a folder with Megatron's .bin and .idx files and the tokenizer that made them."""

import contextlib
import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from megatron.core.datasets.indexed_dataset import _INDEX_HEADER, DType

from ..models import Tokenizer
from ..models.files import json_text, read_object, staged
from ..models.tokenizer import describe_tokenizer, restore_tokenizer
from .encoder import Block, token_type

PREFIX = "tokens"
DESCRIPTION_FILE = "dataset.json"
SUFFIXES = (".bin", ".idx")


class Totals(NamedTuple):
    documents: int
    tokens: int


def write_dataset(blocks: Iterable[Block], tokenizer: Tokenizer, folder: Path) -> Totals:
    """Write `folder` whole or not at all."""
    kind, files = describe_tokenizer(tokenizer)
    with staged(folder, files) as staging:
        totals = _write_indexed(blocks, token_type(tokenizer), staging)
        if totals.tokens == 0:
            raise ValueError("the input holds no text, so nothing was written")
        (staging / DESCRIPTION_FILE).write_text(json_text(totals._asdict() | {"tokenizer": kind}))
    return totals


def _write_indexed(blocks: Iterable[Block], dtype: type[np.number], folder: Path) -> Totals:
    """The bytes that Megatron's IndexedDatasetBuilder writes. That holds the index in lists, and this in files."""
    tokens = sequences = documents = 0
    with contextlib.ExitStack() as stack:
        data, index = (stack.enter_context((folder / f"{PREFIX}{suffix}").open("wb")) for suffix in SUFFIXES)
        lengths, pointers, starts = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3))
        starts.write(np.int64(0).tobytes())
        for block in blocks:
            firsts = tokens + block.lengths.cumsum(dtype=np.int64) - block.lengths
            data.write(block.tokens.tobytes())
            lengths.write(block.lengths.tobytes())
            pointers.write((firsts * block.tokens.itemsize).tobytes())
            starts.write((sequences + 1 + np.flatnonzero(block.ends_document)).tobytes())
            tokens += len(block.tokens)
            sequences += len(block.lengths)
            documents += int(block.ends_document.sum())
        index.write(_INDEX_HEADER + struct.pack("<QBQQ", 1, DType.code_from_dtype(dtype), sequences, documents + 1))
        for column in (lengths, pointers, starts):
            column.seek(0)
            shutil.copyfileobj(column, index)
    return Totals(documents, tokens)


def indexed_prefix(path: Path) -> Path | None:
    """What the two files have in common, if `path` is a prepared folder, a .bin or .idx file, or that prefix."""
    if path.is_dir():
        return path / PREFIX if any((path / f"{PREFIX}{suffix}").is_file() for suffix in SUFFIXES) else None
    if path.suffix in SUFFIXES:
        return path.with_suffix("")
    return path if not path.exists() and Path(f"{path}.idx").is_file() else None


def stored_tokenizer(prefix: Path) -> Tokenizer | None:
    """The tokenizer of a prepared dataset. Other Megatron datasets do not say what made them."""
    file = prefix.with_name(DESCRIPTION_FILE)
    if prefix.name != PREFIX or not file.is_file():
        return None
    try:
        return restore_tokenizer(read_object(file).get("tokenizer"), file.parent)
    except ValueError as error:
        raise ValueError(f"cannot load the dataset {file.parent}: {error}") from error
