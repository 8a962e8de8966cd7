"""What a single token is, for logprobs. A token may hold part of a character."""

import re
from collections.abc import Sequence

from ..models import ByteTokenizer, HuggingFaceTokenizer, Tokenizer


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as the characters from 256 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Spelling(dict[int, tuple[str, list[int] | None]]):
    """A token id's name and bytes. An id that the tokenizer lacks has no bytes."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._added = tokenizer.backend.get_added_tokens_decoder()
            self._decoder = decoder = tokenizer.backend.decoder
            # Each kind of decoder is known by what it makes of the two bytes of an é.
            self._byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
            self._byte_fallback = decoder is not None and decoder.decode(["<0xC3>", "<0xA9>"]) == "é"

    def __missing__(self, token: int) -> tuple[str, list[int] | None]:
        if (raw := self._bytes(token)) is None:
            self[token] = f"token_id:{token}", None
        else:
            try:
                self[token] = raw.decode(), list(raw)
            except UnicodeDecodeError:
                self[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), list(raw)
        return self[token]

    def _bytes(self, token: int) -> bytes | None:
        tokenizer = self._tokenizer
        if tokenizer is None or token >= tokenizer.vocab_size:
            return None
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return bytes([token]) if isinstance(tokenizer, ByteTokenizer) else tokenizer.decode([token]).encode()
        if (piece := tokenizer.backend.id_to_token(token)) is None:
            return None
        if token in self._added or self._decoder is None:
            return piece.encode()
        if self._byte_level and all(character in _ALPHABET for character in piece):
            return bytes(_ALPHABET[character] for character in piece)
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        return self._decoder.decode(["a", piece])[1:].encode()  # a text's first token loses its leading space


class Offsets:
    """Where in a text each of its tokens starts. The tokens of one character all start at it."""

    def __init__(self, tokenizer: Tokenizer | None, after: Sequence[int] = (), start: int = 0) -> None:
        self._stream, self._length = tokenizer.stream(after) if tokenizer else None, start

    def extend(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._length += len(self._stream.step(token)) if self._stream else 0
        return offsets
