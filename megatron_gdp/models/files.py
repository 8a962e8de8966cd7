"""Reading the text files of a model's folder, and writing a folder whole or not at all."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .groups import distributed


def read_text(file: Path) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.name} is not UTF-8 text ({error}); save it as UTF-8") from error
    except OSError as error:
        raise ValueError(f"cannot read {file.name}: {error.strerror}") from error


def parse_object(name: str, text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is malformed ({error})") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} is malformed (it holds a {type(parsed).__name__}; expected a JSON object)")
    return parsed


def read_object(file: Path) -> dict[str, Any]:
    return parse_object(file.name, read_text(file))


def json_text(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists and is not an empty folder; remove it or choose another")
    if files := [parent for parent in folder.parents if parent.is_file()]:
        raise ValueError(f"{folder} cannot be made, since {files[0]} is a file")


def publish(staging: Path, target: Path) -> None:
    """Flush, then rename: that is atomic, and fails rather than replace a folder that has files in it."""
    for path in (*staging.iterdir(), staging):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    staging.rename(target)


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str], texts: Mapping[str, str]) -> Iterator[Path]:
    """A hidden folder, the same on every rank, that gains `texts` and becomes `folder` if rank 0's block succeeds."""
    check_unused(Path(folder))
    target = Path(folder).resolve()  # a rename cannot replace a link, or the name '.'
    with distributed():
        names = [f".{target.name}.{uuid.uuid4().hex[:8]}.partial"]
        dist.broadcast_object_list(names)
        staging, leader = target.parent / names[0], dist.get_rank() == 0
        try:
            staging.mkdir(parents=True, exist_ok=True)
            yield staging
            if leader:
                for name, text in texts.items():
                    (staging / name).write_bytes(text.encode())
                publish(staging, target)
        finally:
            if leader:
                shutil.rmtree(staging, ignore_errors=True)
        dist.barrier()
