"""Finding and reading a checkpoint that Megatron-LM wrote, without running code from its files."""

import io
import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..config import ModelConfig
from ..files import read_object
from ..tokenizer import TOKENIZER_FILE, HuggingFaceTokenizer, Tokenizer
from ..weight_files import read_index
from .arguments import config_from_arguments

TRACKER_FILE, RELEASE = "latest_checkpointed_iteration.txt", "release"
BACKEND_FILE, BACKEND = "metadata.json", {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
NEWEST_VERSION = 3.1


def is_megatron_folder(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (".metadata", "*.distcp", "mp_rank_*"))


def describe_megatron(folder: Path) -> tuple[ModelConfig, Tokenizer | None]:
    _check_format(folder)
    state = _common_state(folder)
    if not isinstance(state, dict) or not isinstance(state.get("args"), Namespace):
        raise ValueError("it has neither Megatron-LM's arguments nor a megatron_gdp.json to describe its model")
    if (version := state.get("checkpoint_version", 0)) > NEWEST_VERSION:
        raise ValueError(f"it has checkpoint_version {version}, and this megatron-gdp reads up to {NEWEST_VERSION}")
    args = vars(state["args"])
    tokenizer = _tokenizer(folder, args)
    # Megatron keeps the size of a real tokenizer only with its padding, and any other --vocab-size is ignored.
    given = args.get("vocab_size") if args.get("tokenizer_type") == "NullTokenizer" else None
    size: Any = tokenizer.vocab_size if tokenizer else given or args.get("padded_vocab_size") or args.get("vocab_size")
    return config_from_arguments(args, size), tokenizer


def _check_format(folder: Path) -> None:
    resave = "load it in Megatron-LM, and save it with --ckpt-format torch_dist"
    if any(folder.glob("mp_rank_*")):
        raise ValueError(f"it has Megatron's 'torch' format of a pickle for each rank; {resave}")
    if not (folder / BACKEND_FILE).is_file():
        raise ValueError(f"it has no {BACKEND_FILE}, so it is unfinished or in another format; if the latter, {resave}")
    stored = read_object(folder / BACKEND_FILE)
    for key, known in BACKEND.items():
        if stored.get(key) != known:
            raise ValueError(f"its {key} is {stored.get(key)!r}, and this megatron-gdp reads {known!r}")


def _common_state(folder: Path) -> object:
    """Megatron's own reader has torch unpickle this freely. weights_only allows plain data and Megatron's enums."""
    places = [
        place for index, place in read_index(folder).storage_data.items() if index.fqn.startswith("common_state/")
    ]
    try:
        if not places:  # before Megatron-Core kept it among the tensors
            older = folder / "common.pt"
            return torch.load(older, "cpu", weights_only=True) if older.is_file() else None
        with (folder / places[0].relative_path).open("rb") as file:
            file.seek(places[0].offset)
            return torch.load(io.BytesIO(file.read(places[0].length)), "cpu", weights_only=True)[0]
    except Exception as error:  # a damaged pickle can raise nearly anything
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"its arguments hold a {foreign[1]}, which is not safe to unpickle") from error
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"its arguments are damaged or incomplete ({cause})") from error


def _tokenizer(folder: Path, args: Mapping[str, Any]) -> Tokenizer | None:
    """Only the copy in the checkpoint is sure to be the one that was trained with."""
    kind, copy = args.get("tokenizer_type"), folder / "tokenizer"
    if kind == "HuggingFaceTokenizer" and (copy / TOKENIZER_FILE).is_file():
        return HuggingFaceTokenizer.load(copy)
    if kind != "NullTokenizer":
        warnings.warn(
            f"the checkpoint's tokenizer_type is {kind}, and only a HuggingFaceTokenizer with its "
            f"tokenizer/{TOKENIZER_FILE} can be rebuilt; the model takes token ids",
            stacklevel=2,
        )
    return None
