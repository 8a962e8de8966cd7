"""Prompts from files, which are read as documents are."""

from collections.abc import Iterator
from pathlib import Path

from .documents import read_documents, trim
from .files import format_of, read_lines
from .options import TextOptions


def _lines(path: Path, options: TextOptions) -> Iterator[str]:
    with path.open("rb") as file:
        yield from (line for _, line in read_lines(file, path, options.encoding))


def _records(path: Path, options: TextOptions) -> Iterator[str]:
    held: list[str] = []
    for piece in read_documents([path], options):
        held.append(piece.text)
        if piece.ends_document:
            yield "".join(held)
            held.clear()


def read_prompts(path: Path, options: TextOptions, whole: bool = False) -> list[str]:
    """One for each line of text or each record, or with `whole` the file's text, without blank lines at its ends."""
    options.check_text_options()
    if path.is_dir() or not path.exists():
        raise ValueError(f"{path} is not a file; expected one that holds {'a prompt' if whole else 'prompts'}")
    if whole or format_of(path) in (None, "text"):
        texts = ["".join(trim(_lines(path, options)))] if whole else _lines(path, options)
        prompts = [text.removesuffix("\n") for text in texts if text.strip()]
    else:
        prompts = list(_records(path, options))
    if not prompts:
        raise ValueError(f"{path} holds no text")
    return prompts
