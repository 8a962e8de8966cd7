"""Checkpoint folders: the weights, and beside them what is needed to build the model and its tokenizer."""

import dataclasses
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .config import ModelConfig
from .groups import distributed
from .model import GDPModel, build_model, check_model
from .tokenizer import TOKENIZER_FILE, ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from .weight_files import read_weights, write_weights

FORMAT_VERSION = 1
DESCRIPTION_FILE = "megatron_gdp.json"


def step_folder(run: Path, step: int) -> Path:
    """Where a training run keeps the checkpoint of a step; the name is Megatron-LM's."""
    return run / f"iter_{step:07d}"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists and is not an empty folder; remove it or choose another")


def save_checkpoint(
    model: GDPModel, tokenizer: Tokenizer | None, folder: str | os.PathLike[str], training: dict[str, Any] | None = None
) -> None:
    """Write `folder` whole or not at all. Under torch.distributed every rank calls this. `training` is kept as JSON."""
    check_model(model)
    if tokenizer is None:
        kind, files = None, {}
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        kind, files = {"type": "huggingface", "eos_token": tokenizer.eos_token}, {TOKENIZER_FILE: tokenizer.definition}
    elif isinstance(tokenizer, ByteTokenizer):
        kind, files = {"type": "bytes"}, {}
    else:
        raise ValueError(
            f"tokenizer is a {type(tokenizer).__name__}; expected ByteTokenizer, HuggingFaceTokenizer or None"
        )
    description = {
        "format_version": FORMAT_VERSION,
        "model": dataclasses.asdict(model.model_config),
        "tokenizer": kind,
        "training": training,
    }
    files[DESCRIPTION_FILE] = json.dumps(description, indent=2) + "\n"
    target = Path(folder).resolve()  # a rename cannot replace a link, or the name '.'
    check_unused(target)
    with distributed():
        names = [f".{target.name}.{uuid.uuid4().hex[:8]}.partial"]
        dist.broadcast_object_list(names)
        staging, leader = target.parent / names[0], dist.get_rank() == 0
        try:
            staging.mkdir(parents=True, exist_ok=True)
            write_weights(model, staging)
            if leader:
                for name, text in files.items():
                    (staging / name).write_text(text, "utf-8")
                _publish(staging, target)
        finally:
            if leader:
                shutil.rmtree(staging, ignore_errors=True)
        dist.barrier()


def _publish(staging: Path, target: Path) -> None:
    """Flush, then rename: that is atomic, and fails rather than replace a folder that has files in it."""
    for path in (*staging.iterdir(), staging):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    staging.rename(target)


def load_checkpoint(folder: str | os.PathLike[str]) -> tuple[GDPModel, Tokenizer | None]:
    """Open a checkpoint, or the latest one of a training run, on the GPU if there is one."""
    found = _find(Path(folder))
    try:
        config, tokenizer = _read_description(found)
        model = build_model(config, initialize=False)
        read_weights(model, found)
    except ValueError as error:
        raise ValueError(f"cannot load the checkpoint {found}: {error}") from error
    return model, tokenizer


def _find(folder: Path) -> Path:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; expected a checkpoint or the --out folder of a training run")
    steps = {int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(r"iter_(\d+)", path.name))}
    for candidate in (folder, steps[max(steps)]) if steps else (folder,):
        if (candidate / DESCRIPTION_FILE).is_file():
            return candidate
    raise ValueError(
        f"{folder} is not a checkpoint: neither it nor a latest iter_* folder in it has {DESCRIPTION_FILE}"
    )


def _read_description(folder: Path) -> tuple[ModelConfig, Tokenizer | None]:
    try:
        description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        if (version := description["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this megatron-gdp reads version {FORMAT_VERSION}")
        config = ModelConfig(**description["model"])
        match description["tokenizer"]:
            case None:
                return config, None
            case {"type": "bytes"}:
                return config, ByteTokenizer()
            case {"type": "huggingface", "eos_token": eos_token}:
                return config, HuggingFaceTokenizer.load(folder / TOKENIZER_FILE, eos_token)
            case other:
                raise ValueError(f"its tokenizer is {other!r}; expected null, or the type 'bytes' or 'huggingface'")
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{DESCRIPTION_FILE} is malformed ({type(error).__name__}: {error})") from error
