"""Token ids from files of text or a Megatron .bin/.idx dataset, with the boundaries of their documents."""

import hashlib
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import _IndexReader

from ..data.dataset import indexed_prefix
from ..data.documents import read_documents
from ..data.encoder import encode_documents, token_type
from ..data.files import find_files
from ..data.options import TextOptions
from ..models import Tokenizer

SCAN_BLOCK = 1 << 24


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

    def survey(self, vocab_size: int) -> tuple[np.ndarray, str]:
        """How often each id occurs, and a digest of ids and boundaries. This one pass over them also checks the ids."""
        counts, digest = np.zeros(vocab_size, np.int64), hashlib.sha256(self.offsets.astype(np.int64))
        for start in range(0, len(self.tokens), SCAN_BLOCK):
            block = self.tokens[start : start + SCAN_BLOCK]
            if block.min() < 0 or block.max() >= vocab_size:
                place = start + int(np.argmax((block < 0) | (block >= vocab_size)))
                raise ValueError(
                    f"--data has token id {self.tokens[place]} at position {place}, and the vocabulary has ids 0 to "
                    f"{vocab_size - 1}; pass the --tokenizer-model that made the data, or a larger --vocab-size"
                )
            counts += np.bincount(block.astype(np.int64), minlength=vocab_size)
            digest.update(block.astype(np.int32))
        return counts, digest.hexdigest()


def unigram_entropy(counts: np.ndarray) -> float:
    """In nats: the loss of a model that knows only how common each token is."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def read_corpus(path: Path, tokenizer: Tokenizer | None, options: TextOptions) -> Corpus:
    if prefix := indexed_prefix(path):
        return _read_indexed(prefix)
    files = find_files([path], options.input_format is not None)
    if tokenizer is None:
        raise ValueError(f"--data {path} is text, and the checkpoint has no tokenizer; pass --tokenizer-model")
    blocks = list(encode_documents(read_documents(files, options), tokenizer, options.parse_special_tokens))
    tokens = np.concatenate([np.zeros(0, token_type(tokenizer)), *(block.tokens for block in blocks)])
    return Corpus(tokens, np.concatenate([[0], *(block.lengths for block in blocks)]).cumsum())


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
