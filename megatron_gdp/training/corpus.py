"""Token ids from a text file or a Megatron .bin/.idx dataset, with the boundaries of their documents."""

import codecs
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import _IndexReader

from ..models import Tokenizer

SCAN_BLOCK = 1 << 24
INDEXED_SUFFIXES = (".bin", ".idx")


@dataclass(frozen=True)
class Corpus:
    """Document i is tokens[offsets[i] : offsets[i + 1]], and none is empty. GPTDataset reads it as its dataset."""

    tokens: np.ndarray
    offsets: np.ndarray

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        return np.diff(self.offsets).astype(np.int32)

    @property
    def targets(self) -> int:
        """Tokens that follow another in their document."""
        return len(self.tokens) - len(self.sequence_lengths)

    def get(self, document: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        return self.tokens[self.offsets[document] : self.offsets[document + 1]][offset:][:length]

    def part(self, start: int, stop: int) -> "Corpus":
        """The tokens from `start` to `stop`. A document that crosses either end is cut there."""
        return Corpus(self.tokens[start:stop], np.unique(self.offsets.clip(start, stop) - start))

    def count_tokens(self, vocab_size: int) -> np.ndarray:
        """How often each id occurs. This is the one pass over the whole corpus, so it also checks the ids."""
        counts = np.zeros(vocab_size, np.int64)
        for start in range(0, len(self.tokens), SCAN_BLOCK):
            block = self.tokens[start : start + SCAN_BLOCK]
            if block.min() < 0 or block.max() >= vocab_size:
                place = start + int(np.argmax((block < 0) | (block >= vocab_size)))
                raise ValueError(
                    f"--data has token id {self.tokens[place]} at position {place}, and the vocabulary has ids 0 to "
                    f"{vocab_size - 1}; pass the --tokenizer-model that made the data, or a larger --vocab-size"
                )
            counts += np.bincount(block.astype(np.int64), minlength=vocab_size)
        return counts


def unigram_entropy(counts: np.ndarray) -> float:
    """In nats: the loss of a model that knows only how common each token is."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def is_indexed(path: Path) -> bool:
    """Whether `path` names a Megatron dataset, by either file or by their prefix."""
    return path.suffix in INDEXED_SUFFIXES or (not path.is_file() and Path(f"{path}.idx").is_file())


def read_corpus(path: Path, tokenizer: Tokenizer, encoding: str, separator: str) -> Corpus:
    if is_indexed(path):
        return _read_indexed(path.with_suffix("") if path.suffix in INDEXED_SUFFIXES else path)
    if not path.is_file():
        raise ValueError(f"--data {path} is not a file; expected a text file, or a Megatron dataset's .bin or .idx")
    documents = [part.strip("\n") for part in _read_text(path, encoding).split(separator)]
    ends = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    encoded = [np.zeros(0, np.int32)]
    for document in filter(str.strip, documents):
        ids = tokenizer.encode(document + "\n")
        encoded.append(np.array(ids if ids[-1:] == ends else ids + ends, np.int32))
    return Corpus(np.concatenate(encoded), np.unique(np.cumsum([len(ids) for ids in encoded])))


def _read_text(path: Path, encoding: str) -> str:
    """Without a byte-order mark, and with every kind of line ending as a newline."""
    advice = "save it as UTF-8, or name its encoding with --encoding"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}; expected a text encoding such as utf-8 or cp1252") from None
    except UnicodeDecodeError as error:
        line = codecs.decode(error.object[: error.start], encoding, "replace").count("\n") + 1
        byte = error.object[error.start]
        raise ValueError(f"{path}, line {line}: byte {byte:#04x} is not valid {encoding}; {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL character, as in UTF-16 or a binary file; {advice}")
    return text


def _read_indexed(prefix: Path) -> Corpus:
    tokens_file, index_file = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    for file in (tokens_file, index_file):
        if not file.is_file():
            raise ValueError(f"{file} is missing; a Megatron dataset is a .bin file and an .idx file of the same name")
    try:
        index = _IndexReader(str(index_file), multimodal=False)
    except (AssertionError, KeyError, ValueError, struct.error) as error:
        raise ValueError(f"{index_file} is not a whole Megatron index ({error})") from error
    if not np.issubdtype(index.dtype, np.integer):
        raise ValueError(f"{index_file} describes values of type {index.dtype.__name__}; expected token ids")
    offsets = np.concatenate([[0], np.cumsum(index.sequence_lengths, dtype=np.int64)])
    size, expected = tokens_file.stat().st_size, int(offsets[-1]) * index.dtype_size
    if size != expected:
        raise ValueError(f"{tokens_file} has {size} bytes, and {index_file} describes {expected}")
    return Corpus(np.memmap(tokens_file, index.dtype, "r") if size else np.zeros(0, index.dtype), np.unique(offsets))
