"""Checkpoint folders: the weights, and beside them what is needed to build the model and its tokenizer."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection

from .config import ModelConfig
from .files import check_unused, json_text, read_object, read_text, staged
from .groups import splits
from .hub import Source
from .huggingface.folder import CONFIG_FILE, load_huggingface, save_huggingface
from .megatron_lm.arguments import megatron_flags
from .megatron_lm.folder import RELEASE, TRACKER_FILE, describe_megatron, is_megatron_folder
from .model import GDPModel, Origin, build_model, check_model, split_model
from .tokenizer import Tokenizer, describe_tokenizer, restore_tokenizer
from .weight_files import Layout, check_whole, read_weights, write_weights

FORMAT_VERSION = 1
DESCRIPTION_FILE = "megatron_gdp.json"
FLAGS_FILE = "flags.txt"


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
    with staged(folder, _text_files(check_model(model), tokenizer, training)) as staging:
        if add_files is not None:
            add_files(staging)
        write_weights(model, staging)  # ends in a collective, so every rank's files are there by now


def _text_files(model: GDPModel, tokenizer: Tokenizer | None, training: dict[str, Any] | None) -> dict[str, str]:
    kind, files = describe_tokenizer(tokenizer)
    description = {
        "format_version": FORMAT_VERSION,
        "model": dataclasses.asdict(model.model_config),
        "tokenizer": kind,
        "origin": model.origin and model.origin._asdict(),
        "training": training,
    }
    return files | {DESCRIPTION_FILE: json_text(description)}


def save_megatron(
    model: GDPModel, tokenizer: Tokenizer | None, folder: str | os.PathLike[str], layout: Layout = "te"
) -> None:
    """Write a folder for Megatron-LM's --pretrained-checkpoint, with the flags that build the model in flags.txt.

    `layout` is "local" for a spec that stores its norms by themselves. Under torch.distributed every rank calls this.
    """
    if layout not in ("te", "local"):
        raise ValueError(f"layout is {layout!r}; expected 'te' or 'local'")
    flags = megatron_flags(check_whole(model).model_config)
    with (
        staged(folder, {TRACKER_FILE: RELEASE, FLAGS_FILE: "\n".join(flags) + "\n"}) as run,
        staged(run / RELEASE, _text_files(model, tokenizer, None)) as staging,
    ):
        write_weights(model, staging, layout)


def load_checkpoint(
    source: str | os.PathLike[str], groups: ProcessGroupCollection | None = None
) -> tuple[GDPModel, Tokenizer | None]:
    """Open our checkpoint or Megatron-LM's, a run's latest, or a Hugging Face folder or name, on the GPU if any.

    `groups` are as in `build_model`. Every rank reads all the weights by itself, and keeps its part.
    """
    if groups is not None and splits(groups):
        model, tokenizer = load_checkpoint(source)
        return split_model(model, groups), tokenizer
    located = Source(source)
    found = _find(located.path) if located.path else None
    try:
        if found is None:
            return load_huggingface(located, groups)
        config, tokenizer, origin = _read_description(found) if _is_ours(found) else (*describe_megatron(found), None)
        model = build_model(config, groups=groups, initialize=False)
        model.origin = origin
        read_weights(model, found)
    except ValueError as error:
        raise ValueError(f"cannot load the checkpoint {found or source}: {error}") from error
    return model, tokenizer


FORMATS: dict[str, tuple[str, Callable[..., None]]] = {
    "megatron-gdp": ("megatron-gdp", save_checkpoint),
    "huggingface": ("Hugging Face", save_huggingface),
    "megatron-lm": ("Megatron-LM", save_megatron),
    "megatron-lm-local": ("Megatron-LM", functools.partial(save_megatron, layout="local")),
}


def convert_checkpoint(source: str | os.PathLike[str], target: str | os.PathLike[str], to: str | None = None) -> str:
    """By default ours becomes a Hugging Face folder, and any other ours. Returns the name of the format written."""
    if to is not None and to not in FORMATS:
        raise ValueError(f"to is {to!r}; expected {' or '.join(map(repr, FORMATS))}")
    check_unused(Path(target))
    name, save = FORMATS[to or ("huggingface" if checkpoint_format(source) == "megatron-gdp" else "megatron-gdp")]
    save(*load_checkpoint(source), target)
    return name


def checkpoint_format(source: str | os.PathLike[str]) -> str:
    """A key of FORMATS. What `save_megatron` wrote is still ours."""
    path = Source(source).path
    found = _find(path) if path else None
    return "huggingface" if found is None else "megatron-gdp" if _is_ours(found) else "megatron-lm"


def _is_ours(folder: Path) -> bool:
    return (folder / DESCRIPTION_FILE).is_file()


def _tracked_step(run: Path) -> Path | None:
    """Megatron-LM saves in place, so its last folder may be unfinished. Its tracker names a whole one."""
    if not (run / TRACKER_FILE).is_file():
        return None
    name = read_text(run / TRACKER_FILE).strip()
    step = step_folder(run, int(name)) if name.isdecimal() else run / RELEASE
    if not (name.isdecimal() or name == RELEASE) or not step.is_dir():
        raise ValueError(f"{run / TRACKER_FILE} says {name[:40]!r}, which is not there; give an iter_* folder itself")
    return step


def _find(folder: Path) -> Path | None:
    """Our checkpoint or Megatron-LM's at `folder`, or None if that is a Hugging Face folder."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; expected a checkpoint or the --out folder of a training run")
    for candidate in (folder, _tracked_step(folder) or latest_step(folder)):
        if candidate and (_is_ours(candidate) or is_megatron_folder(candidate)):
            return candidate
    if (folder / CONFIG_FILE).is_file():
        return None
    raise ValueError(
        f"{folder} is not a checkpoint: neither it nor a latest iter_* folder in it has {DESCRIPTION_FILE} "
        f"or Megatron-LM's files, and it has no Hugging Face {CONFIG_FILE}"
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
