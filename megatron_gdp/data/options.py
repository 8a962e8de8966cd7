"""The flags that say how files become documents, which prepare-data and the trainer share."""

from dataclasses import dataclass
from typing import Literal

from ..flags import flag

type Format = Literal["text", "jsonl", "parquet"]


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    tokenizer_model: str | None = None
    """A Hugging Face tokenizer: a tokenizer.json, its folder or a hub name. Without any, a token is a byte."""
    eos_token: str | None = None
    """The token that ends each document. Default: the tokenizer's own."""
    input_format: Literal["text", "jsonl", "parquet"] | None = None
    """How to read every file. Default: by its suffix."""
    encoding: str = "utf-8"
    """The encoding of text and JSON Lines files."""
    document_separator: str = "<|endoftext|>"
    """A line that separates the documents of a text file; '' stands for an empty line."""
    json_key: str = "text"
    """The JSON key, or the Parquet column, that holds a document."""
    parse_special_tokens: bool = False
    """Turn text that spells a special token into that token, as rendered chats need."""

    def check_text_options(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            require("encoding", self.encoding, False, "a text encoding such as utf-8 or cp1252")
        one_line = "\n" not in self.document_separator.strip()
        require("document_separator", self.document_separator, one_line, "the text of one line")


def require(name: str, value: object, valid: bool, wanted: str) -> None:
    if not valid:
        raise ValueError(f"{flag(name)} is {value!r}; expected {wanted}")
