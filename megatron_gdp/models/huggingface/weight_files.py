"""A model's weights as safetensors files, in one piece or in shards."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ...ops.checks import FLOATS
from ..files import read_object
from ..hub import Source
from ..model import GDPModel
from .tensors import EMBEDDING, HEAD, places

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# Qwen3.5's vision tower, and a table that old Llama files carry and that follows from config.json.
LEFT_OUT = re.compile(r"model\.visual\..*|.*\.rotary_emb\.inv_freq")
MTP_PREFIX = "mtp."


def _is_read(key: str, mtp: bool) -> bool:
    return mtp if key.startswith(MTP_PREFIX) else not LEFT_OUT.fullmatch(key)


def fetch_weights(source: Source, mtp: bool) -> list[Path]:
    """The files that hold the text model. As in transformers, a single file comes before an index left beside it."""
    names, folder = [WEIGHTS_FILE], source.fetch([WEIGHTS_FILE, INDEX_FILE])
    if (folder / INDEX_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file():
        shards = read_object(folder / INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict) or not all(re.fullmatch(r"\w[\w.-]*", str(name)) for name in shards.values()):
            raise ValueError(f"{INDEX_FILE} is malformed (expected a weight_map from tensors to files in its folder)")
        names = sorted({str(name) for key, name in shards.items() if _is_read(key, mtp)})
        folder = source.fetch(names)
    for name in names:
        if not (folder / name).is_file():
            raise ValueError(f"it has no {name}; weights are read from safetensors only, never from a pickle (*.bin)")
    return [folder / name for name in names]


@contextlib.contextmanager
def _opened(files: list[Path], mtp: bool) -> Iterator[dict[str, tuple[Any, str]]]:
    """By its name in a text model, each tensor's open file and its key there."""
    with contextlib.ExitStack() as stack:
        stored: dict[str, tuple[Any, str]] = {}
        for file in files:
            try:
                opened = stack.enter_context(safe_open(file, "pt"))
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{file.name} is damaged, incomplete or a Git LFS pointer ({error})") from error
            for key in filter(lambda key: _is_read(key, mtp), opened.keys()):
                name = key.replace("model.language_model.", "model.", 1)
                if name in stored:
                    raise ValueError(f"it has the tensor {name} twice")
                stored[name] = opened, key
        yield stored


def holds_mtp(files: list[Path]) -> bool:
    with _opened(files, True) as stored:
        return any(name.startswith(MTP_PREFIX) for name in stored)


@torch.no_grad()
def read_weights(model: GDPModel, files: list[Path]) -> dict[str, str]:
    """Fill `model`, one tensor at a time. Returns the stored dtype of each tensor that the model holds in a wider."""
    mtp = "mtp" in model.model_config.drafters
    wanted = places(model, mtp)
    widened, rounded = {}, []
    for table in (model.embedding.word_embeddings.weight, model.output_weight):
        table[model.model_config.vocab_size :] = 0
    with _opened(files, mtp) as stored:

        def read(name: str) -> torch.Tensor:
            return stored[name][0].get_tensor(stored[name][1])

        if HEAD in stored and HEAD not in wanted:
            stored.setdefault(EMBEDDING, stored[HEAD])  # safetensors may keep a tied table under either name
        if missing := [name for name in wanted if name not in stored]:
            raise ValueError(f"it has no tensor {missing[0]} ({len(missing)} missing in all)")
        if extra := sorted(stored.keys() - wanted.keys() - {HEAD}):
            raise ValueError(f"its configuration has no place for the tensor {extra[0]} ({len(extra)} such in all)")
        if HEAD in stored and HEAD not in wanted and not torch.equal(read(HEAD), read(EMBEDDING)):
            raise ValueError(f"tie_word_embeddings is true, but {HEAD} differs from {EMBEDDING}; set it to false")
        for name, place in wanted.items():
            tensor = read(name)
            if tensor.shape != place.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(place.shape)}")
            if tensor.dtype not in FLOATS:
                raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, FLOATS))}")
            if tensor.itemsize < place.dtype.itemsize:
                widened[name] = str(tensor.dtype).removeprefix("torch.")
            elif not _fits(tensor, place.dtype):
                rounded.append(name)
            place.fill(tensor)
    if rounded:
        warnings.warn(
            f"{len(rounded)} tensors, such as {rounded[0]}, were rounded to {model.model_config.dtype}", stacklevel=2
        )
    return widened


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def write_weights(model: GDPModel, narrow: dict[str, torch.dtype], mtp: bool, folder: Path) -> None:
    """A tensor named in `narrow` is stored in that dtype, unless this would round it."""
    tensors = {name: place.gather() for name, place in places(model, mtp).items()}
    tensors |= {name: tensors[name].to(dtype) for name, dtype in narrow.items() if _fits(tensors[name], dtype)}
    try:
        save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write the weights to {folder}: {error}") from error
    # The library leaves the file private, as a temporary one is.
    (folder / WEIGHTS_FILE).chmod(folder.stat().st_mode & 0o666)
