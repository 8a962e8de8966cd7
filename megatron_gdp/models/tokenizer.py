"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer.json."""

import codecs
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import tokenizers

REPLACEMENT = "\ufffd"
TOKENIZER_FILE = "tokenizer.json"
MAX_LEAD_IN = 8  # tokens; a character takes at most four


class TextStream(Protocol):
    """Decodes one token at a time. The pieces never split a character."""

    def step(self, token_id: int) -> str: ...

    def flush(self) -> str:
        """What was held back, with U+FFFD for an unfinished character."""


@runtime_checkable
class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_id(self) -> int | None: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        """Decodes the tokens that follow `after`, whose own text it leaves out."""


def _as_bytes(ids: Sequence[int]) -> bytes:
    # A model's vocabulary may be larger than 256. UTF-8 never uses 0xFF, so those ids decode to U+FFFD.
    return bytes(min(token, 0xFF) for token in ids)


class _ByteStream:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, token_id: int) -> str:
        return self._decoder.decode(_as_bytes([token_id]))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class ByteTokenizer:
    """A token is a byte of UTF-8. There is no end-of-text token."""

    vocab_size = 256
    eos_id = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return _as_bytes(ids).decode(errors="replace")

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        return _ByteStream()


class _WindowStream:
    """Decodes new tokens after those of the last piece, since a token's text may depend on the one before it."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._shown: list[int] = []
        self._held: list[int] = []
        # Decoders drop the space before a text's first word, so start from the last whole characters of `after`.
        for count in range(1, min(len(after), MAX_LEAD_IN) + 1):
            if (text := self._decode(after[-count:])) and REPLACEMENT not in text:
                self._shown = list(after[-count:])
                break

    def step(self, token_id: int) -> str:
        self._held.append(token_id)
        text = self._held_text()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._shown, self._held = self._held, []
        return text

    def flush(self) -> str:
        text = self._held_text()
        self._shown, self._held = self._shown + self._held, []
        return text

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]


class HuggingFaceTokenizer:
    """`definition` is the text of a tokenizer.json. Special tokens decode to nothing."""

    def __init__(self, definition: str, eos_token: str | None = None) -> None:
        try:
            # A file's own truncation would silently cut every document short.
            parsed = tokenizers.Tokenizer.from_str(
                json.dumps(json.loads(definition) | {"truncation": None, "padding": None})
            )
            # From 1.0 on, only a compiled tokenizer encodes.
            self._tokenizer = parsed if tokenizers.__version__.startswith("0.") else parsed.compile()
        except Exception as error:  # the library raises bare Exceptions
            raise ValueError(f"not a Hugging Face tokenizer.json ({error})") from error
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        if eos_token is not None and eos_token not in vocabulary:
            raise ValueError(f"the end-of-text token {eos_token!r} is not in the vocabulary")
        self.definition, self.eos_token = definition, eos_token
        self.vocab_size = max(vocabulary.values(), default=-1) + 1
        self.eos_id = None if eos_token is None else vocabulary[eos_token]

    @classmethod
    def load(cls, path: str | os.PathLike[str], eos_token: str | None = None) -> "HuggingFaceTokenizer":
        """From a tokenizer.json or its folder. `eos_token` defaults to that of a tokenizer_config.json beside it."""
        file = Path(path, TOKENIZER_FILE) if Path(path).is_dir() else Path(path)
        settings = file.with_name("tokenizer_config.json")
        try:
            if eos_token is None and settings.is_file():
                named = json.loads(settings.read_bytes()).get("eos_token")
                eos_token = named["content"] if isinstance(named, dict) else named
            return cls(file.read_text("utf-8-sig"), eos_token)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the tokenizer {file}: {getattr(error, 'strerror', error)}") from error

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token < self.vocab_size])

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        return _WindowStream(self, after)
