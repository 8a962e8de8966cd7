"""The documents of text, JSON Lines and Parquet files, as a stream in which no item is large."""

import io
import itertools
import json
import logging
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .files import format_of, read_lines
from .options import TextOptions

PIECE_CHARACTERS = 1 << 20
PARQUET_ROWS = 256
SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    """A document, or a part of one that has more than PIECE_CHARACTERS."""

    text: str
    ends_document: bool


def read_documents(
    files: Sequence[Path], options: TextOptions, progress: Callable[[int], object] = lambda _: None
) -> Iterator[Piece]:
    """Blank documents are left out. `progress` gets the bytes of the files that have been read so far."""
    done = 0
    for path in files:
        with path.open("rb") as file:
            for piece in READERS[options.input_format or format_of(path) or "text"](file, path, options):
                yield piece
                if not file.closed and file.seekable():
                    progress(done + file.tell())
        done += path.stat().st_size
        progress(done)


def _cut(lines: Iterable[str]) -> Iterator[Piece]:
    """One document, in pieces of as many whole lines as fit."""
    held: list[str] = []
    size = 0
    for line in lines:
        if held and size + len(line) > PIECE_CHARACTERS:
            yield Piece("".join(held), False)
            held, size = [], 0
        held.append(line)
        size += len(line)
    if held:
        yield Piece("".join(held), True)


def trim(lines: Iterable[str]) -> Iterator[str]:
    """Without the blank lines at either end."""
    blanks: list[str] = []
    for line in itertools.dropwhile(str.isspace, lines):
        if line.isspace():
            blanks.append(line)
        else:
            yield from blanks
            yield line
            blanks.clear()


def _read_text(file: BinaryIO, path: Path, options: TextOptions) -> Iterator[Piece]:
    separator, warned = options.document_separator.strip(), False

    def separates(numbered: tuple[int, str]) -> bool:
        nonlocal warned
        number, line = numbered
        if separator not in line:
            return False
        if separator and line.strip() != separator and not warned:
            warned = True
            message = "%s, line %d: %r stays text here; it separates documents only on a line of its own"
            logging.getLogger(__name__).warning(message, path, number, separator)
        return line.strip() == separator

    for between, lines in itertools.groupby(read_lines(file, path, options.encoding, PIECE_CHARACTERS), separates):
        if not between:
            yield from _cut(trim(line for _, line in lines))


def _read_value(value: object, key: str, place: str) -> Iterator[Piece]:
    """A record's text is taken as it is."""
    if not isinstance(value, str):
        raise ValueError(f"{place}: {key!r} is {reprlib.repr(value)}; expected a string")
    if not value.isascii() and (half := SURROGATE.search(value)):
        raise ValueError(f"{place}: {key!r} holds {half[0]!r}, which is half of a character")
    if len(value) > PIECE_CHARACTERS:
        text = io.StringIO(value)
        yield from _cut(iter(lambda: text.readline(PIECE_CHARACTERS), ""))
    elif value.strip():
        yield Piece(value, True)


def _missing(key: str, present: Iterable[str]) -> str:
    return f"there is no {key!r} among {list(present)}; name the one that holds the text with --json-key"


def _read_json_lines(file: BinaryIO, path: Path, options: TextOptions) -> Iterator[Piece]:
    key, wanted = options.json_key, "expected one JSON object on each line"
    for number, line in read_lines(file, path, options.encoding):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line[:-1])
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}, column {error.colno}: not JSON ({error.msg}); {wanted}") from None
        except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
            raise ValueError(f"{place}: it cannot be read as JSON ({error})") from None
        if not isinstance(record, dict):
            raise ValueError(f"{place}: found {reprlib.repr(record)}; {wanted}")
        if key not in record:
            raise ValueError(f"{place}: {_missing(key, record)}")
        yield from _read_value(record[key], key, place)


def _read_parquet(file: BinaryIO, path: Path, options: TextOptions) -> Iterator[Piece]:
    import pyarrow.parquet

    key, row = options.json_key, 1
    try:
        # With a buffer, a row group is read page by page and not whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if key not in table.schema_arrow.names:
            raise ValueError(f"{path}: {_missing(key, table.schema_arrow.names)}")
        for batch in table.iter_batches(PARQUET_ROWS, columns=[key], use_threads=False):
            for value in batch[key]:
                yield from _read_value(value.as_py(), key, f"{path}, row {row}")
                row += 1
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path}, row {row}: it cannot be read as Parquet ({cause})") from error


READERS = {"text": _read_text, "jsonl": _read_json_lines, "parquet": _read_parquet}
