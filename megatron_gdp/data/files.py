"""Which files a command was given, the format of each, and their lines."""

import codecs
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from .options import Format

FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
ENCODING_ADVICE = "save it as UTF-8, or name its encoding with --encoding"
NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def _mark(error: UnicodeError) -> tuple[str, int]:
    """A decoder fails on a whole buffer. A mark in the bad byte's place lets the error name its line."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("megatron_gdp.mark", _mark)


def format_of(path: Path) -> Format | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(name.suffix.lower())


def find_files(inputs: Sequence[Path], any_suffix: bool) -> list[Path]:
    """The inputs in their order, each folder replaced by its data files in the order of their paths."""
    found: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise ValueError(f"{path} does not exist; expected a text, JSON Lines or Parquet file, or a folder of them")
        if not path.is_dir():
            found.append(path)
            continue
        files = sorted(_walk(path))
        # In a folder, a plain .json file more often describes the data than holds it.
        taken = [file for file in files if any_suffix or (format_of(file) and file.suffix.lower() != ".json")]
        hint = "name other files one by one, or pass --input-format to take them all"
        if not taken:
            raise ValueError(f"{path} has no .txt, .jsonl or .parquet file; {hint}")
        if skipped := sorted(set(files) - set(taken)):
            logging.getLogger(__name__).warning("skipping %d file(s) such as %s; %s", len(skipped), skipped[0], hint)
        found += taken
    return found


def _walk(folder: Path, around: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links and leaves out hidden names. Unlike rglob, it fails on a folder that it cannot read."""
    if (real := folder.resolve()) in around:
        raise ValueError(f"{folder} leads back to {real}, whose files would be read again and again; remove that link")
    for name in os.listdir(folder):
        if not name.startswith("."):
            yield from _walk(folder / name, (*around, real)) if (folder / name).is_dir() else [folder / name]


def read_lines(
    file: BinaryIO, path: Path, encoding: str, limit: int = -1, advice: str = ENCODING_ADVICE
) -> Iterator[tuple[int, str]]:
    """Numbered lines that end in a newline and have no byte-order mark. One beyond `limit` comes in parts."""
    if codec := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow  # a tenth of a second, which plain text need not wait for

        file = pyarrow.CompressedInputStream(file, codec)
    number = 1
    try:
        with io.TextIOWrapper(file, encoding, "megatron_gdp.mark") as text:
            while line := text.readline(limit):
                if bad := NOT_TEXT.search(line):
                    cause = f"byte {ord(bad[0]) & 0xFF:#04x} is not valid {encoding}"
                    if bad[0] == "\0":
                        cause = "a NUL character, as in UTF-16 or a binary file"
                    raise ValueError(f"{path}, line {number}: {cause}; {advice}")
                if line[-1] != "\n" and len(line) != limit:
                    line += "\n"
                yield number, line.removeprefix("\ufeff")
                number += line[-1] == "\n"
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path}, line {number}: it cannot be read ({error})") from error
