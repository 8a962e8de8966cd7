"""Checkpoint folders: the weights, and beside them what is needed to build the model and its tokenizer."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection

from .config import ModelConfig
from .files import check_unused, json_text, read_object, staged
from .hub import Source
from .huggingface.folder import CONFIG_FILE, load_huggingface, save_huggingface
from .model import GDPModel, Origin, build_model, check_model
from .tokenizer import Tokenizer, describe_tokenizer, restore_tokenizer
from .weight_files import read_weights, write_weights

FORMAT_VERSION = 1
DESCRIPTION_FILE = "megatron_gdp.json"


def step_folder(run: Path, step: int) -> Path:
    """Where a training run keeps the checkpoint of a step; the name is Megatron-LM's."""
    return run / f"iter_{step:07d}"


def latest_step(run: Path) -> Path | None:
    steps = {int(match[1]): path for path in run.glob("iter_*") if (match := re.fullmatch(r"iter_(\d+)", path.name))}
    return steps[max(steps)] if steps else None


def save_checkpoint(
    model: GDPModel,
    tokenizer: Tokenizer | None,
    folder: str | os.PathLike[str],
    training: dict[str, Any] | None = None,
    add_files: Callable[[Path], None] | None = None,
) -> None:
    """Write `folder` whole or not at all. Under torch.distributed every rank calls this.

    `training` is kept as JSON. `add_files` is called on every rank with the unfinished folder.
    """
    check_model(model)
    kind, files = describe_tokenizer(tokenizer)
    description = {
        "format_version": FORMAT_VERSION,
        "model": dataclasses.asdict(model.model_config),
        "tokenizer": kind,
        "origin": model.origin and model.origin._asdict(),
        "training": training,
    }
    with staged(folder, files | {DESCRIPTION_FILE: json_text(description)}) as staging:
        if add_files is not None:
            add_files(staging)
        write_weights(model, staging)  # ends in a collective, so every rank's files are there by now


def load_checkpoint(
    source: str | os.PathLike[str], groups: ProcessGroupCollection | None = None
) -> tuple[GDPModel, Tokenizer | None]:
    """Open a checkpoint, a training run's latest one, or a Hugging Face folder or name, on the GPU if there is one.

    `groups` are as in `build_model`. Every rank reads all the weights by itself.
    """
    located = Source(source)
    found = _find(located.path) if located.path else None
    try:
        if found is None:
            return load_huggingface(located, groups)
        config, tokenizer, origin = _read_description(found)
        model = build_model(config, groups=groups, initialize=False)
        model.origin = origin
        read_weights(model, found)
    except ValueError as error:
        raise ValueError(f"cannot load the checkpoint {found or source}: {error}") from error
    return model, tokenizer


def convert_checkpoint(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> str:
    """Write one of our checkpoints as a Hugging Face folder, or the reverse. Returns the name of the format written."""
    check_unused(Path(target))
    path = Source(source).path
    export = path is not None and _find(path) is not None
    (save_huggingface if export else save_checkpoint)(*load_checkpoint(source), target)
    return "Hugging Face" if export else "megatron-gdp"


def _find(folder: Path) -> Path | None:
    """Our checkpoint at `folder`, or None if that is a Hugging Face folder."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; expected a checkpoint or the --out folder of a training run")
    for candidate in (folder, latest_step(folder)):
        if candidate and (candidate / DESCRIPTION_FILE).is_file():
            return candidate
    if (folder / CONFIG_FILE).is_file():
        return None
    raise ValueError(
        f"{folder} is not a checkpoint: neither it nor a latest iter_* folder in it has {DESCRIPTION_FILE}, "
        f"and it has no Hugging Face {CONFIG_FILE}"
    )


def _read_description(folder: Path) -> tuple[ModelConfig, Tokenizer | None, Origin | None]:
    description = read_object(folder / DESCRIPTION_FILE)
    try:
        if (version := description["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this megatron-gdp reads version {FORMAT_VERSION}")
        origin = Origin(**description["origin"]) if description.get("origin") else None
        return ModelConfig(**description["model"]), restore_tokenizer(description["tokenizer"], folder), origin
    except (KeyError, TypeError) as error:
        raise ValueError(f"{DESCRIPTION_FILE} is malformed ({type(error).__name__}: {error})") from error
