"""Opening and writing the folder of a Hugging Face model."""

import os
import warnings

import tokenizers
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from ..config import DTYPES
from ..files import json_text, parse_object, read_object, staged
from ..hub import Source
from ..model import GDPModel, Origin, build_model
from ..tokenizer import (
    COMPANION_FILES,
    GENERATION_FILE,
    SETTINGS_FILE,
    TOKENIZER_FILE,
    ByteTokenizer,
    HuggingFaceTokenizer,
    Tokenizer,
    describe_tokenizer,
    end_ids,
)
from ..weight_files import check_whole
from .architectures import ARCHITECTURES
from .settings import MTP_DEPTHS, names_mtp, read_settings, text_settings, write_settings
from .weight_files import fetch_weights, holds_mtp, read_weights, write_weights

CONFIG_FILE = "config.json"
OTHER_TOKENIZERS = ("tokenizer.model", "vocab.json", "tekken.json", SETTINGS_FILE)


def load_huggingface(
    source: Source, groups: ProcessGroupCollection | None = None
) -> tuple[GDPModel, HuggingFaceTokenizer | None]:
    """Weights are fetched only once the architecture is known to be one that we implement."""
    folder = source.fetch([CONFIG_FILE])
    settings = text_settings(read_object(folder / CONFIG_FILE))
    config = read_settings(settings)
    folder = source.fetch([TOKENIZER_FILE, *COMPANION_FILES])
    tokenizer = None
    if (folder / TOKENIZER_FILE).is_file():
        tokenizer = HuggingFaceTokenizer.load(folder, eos_ids=end_ids(CONFIG_FILE, settings))
    elif others := [name for name in OTHER_TOKENIZERS if (folder / name).is_file()]:
        raise ValueError(
            f"it has {others[0]} but no {TOKENIZER_FILE}, the one kind of tokenizer that is read; "
            "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained(...)"
        )
    files = fetch_weights(source, names_mtp(settings))
    # transformers saves a model without its draft head, and leaves the head in config.json.
    if names_mtp(settings) and holds_mtp(files):
        config = config.with_drafter("mtp")
    model = build_model(config, groups=groups, initialize=False)
    model.origin = Origin(settings, read_weights(model, files))
    return model, tokenizer


def _bytes_as_huggingface() -> HuggingFaceTokenizer:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(ByteTokenizer.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    return HuggingFaceTokenizer(tokenizer.to_str())


def _tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, str]:
    """A file is kept as it was read, unless it lacks what the tokenizer has been told since."""
    if isinstance(tokenizer, ByteTokenizer):
        tokenizer = _bytes_as_huggingface()
    _, files = describe_tokenizer(tokenizer)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return files
    if SETTINGS_FILE not in files or tokenizer.special_tokens.get("eos_token") != tokenizer.eos_token:
        # transformers would otherwise rebuild the tokenizer in the way of the model's family.
        settings = parse_object(
            SETTINGS_FILE, files.get(SETTINGS_FILE, '{"tokenizer_class": "PreTrainedTokenizerFast"}')
        )
        files[SETTINGS_FILE] = json_text(settings | {"eos_token": tokenizer.eos_token})
    if GENERATION_FILE not in files and tokenizer.eos_ids:
        files[GENERATION_FILE] = json_text({"eos_token_id": sorted(tokenizer.eos_ids)})
    return files


def save_huggingface(model: GDPModel, tokenizer: Tokenizer | None, folder: str | os.PathLike[str]) -> None:
    """Write `folder` for transformers, whole or not at all. Under torch.distributed every rank calls this."""
    whole, origin = check_whole(model).model_config, model.origin
    config = whole.without_drafters()
    if origin is not None and read_settings(origin.settings) == config:
        dtypes = {key: config.dtype for key in ("dtype", "torch_dtype") if key in origin.settings}
        settings = (
            {"architectures": [ARCHITECTURES[origin.settings["model_type"]].model_class]} | origin.settings | dtypes
        )
        narrow = {name: DTYPES[dtype] for name, dtype in origin.dtypes.items()}
    else:
        settings, narrow = write_settings(config), {}
    with_head = settings | {MTP_DEPTHS: whole.mtp_num_layers}
    mtp = names_mtp(with_head)
    if left_out := [name for name in whole.drafters if not (mtp and name == "mtp")]:
        warnings.warn(
            f"the export leaves out the draft head of {' and '.join(left_out)}: "
            "a Hugging Face folder has a place only for the single MTP depth of qwen3_5_text",
            stacklevel=2,
        )
    files = _tokenizer_files(tokenizer) | {CONFIG_FILE: json_text(with_head if mtp else settings)}
    with staged(folder, files) as staging:
        if dist.get_rank() == 0:
            write_weights(model, narrow, mtp, staging)
