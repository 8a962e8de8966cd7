"""Train a model with an MTP head on the Python code at hand, and then all three draft heads on the frozen model."""

import json
import random
import re
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tokenizers
import torch
import tyro

from megatron_gdp.data.command import PrepareData
from megatron_gdp.layers.drafts import DRAFTERS
from megatron_gdp.training.command import main as train

END = "<|endoftext|>"
HELD_OUT_SHARE = 10  # one file in this many
PROMPTS, PROMPT_CHARACTERS = 256, 320
PROMPT_PLACES = 1 / 2, 1 / 4, 3 / 4, 0, 7 / 8, 3 / 8  # among a file's definitions; later ones are used if files are few
TOKENIZER_FILES = 100
FILE_BYTES = range(2_000, 200_000)  # larger ones are mostly generated tables


@dataclass(frozen=True)
class Size:
    files: int
    model_steps: int
    drafter_steps: int
    model_flags: str
    drafter_flags: str


SIZES = {
    "gpu": Size(
        1200,
        400,
        400,
        "--hybrid-layer-pattern=M-M-M-*-M-M-M-*-M-M-M-*- --hidden-size=512 --ffn-hidden-size=2048 --mamba-num-heads=8 "
        "--mamba-num-groups=2 --mamba-state-dim=128 --mamba-head-dim=64 --gdp-num-householder=3 "
        "--num-attention-heads=8 --num-query-groups=2 --kv-channels=64 "
        "--seq-length=512 --micro-batch-size=32 --lr=2e-3",
        "--dspark-num-layers=2 --dspark-anchors=128 --seq-length=512 --micro-batch-size=16 --lr=2e-3",
    ),
    "cpu": Size(
        60,
        200,
        150,
        "--seq-length=64 --micro-batch-size=8",
        "--dspark-num-layers=1 --dspark-markov-rank=64 --seq-length=64 --micro-batch-size=8 --lr=5e-3",
    ),
}


def read_sources(count: int) -> list[str]:
    """So many modules of the standard library and of torch, drawn at random."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in library.rglob("*.py") if "-packages" not in str(path.relative_to(library))]
    paths = sorted(
        path for path in [*paths, *Path(torch.__file__).parent.rglob("*.py")] if path.stat().st_size in FILE_BYTES
    )
    random.Random(0).shuffle(paths)
    return list(dict.fromkeys(path.read_text("utf-8", "replace") for path in paths[:count]))


def cut_prompt(source: str, place: float) -> str | None:
    """Whole lines from a definition on."""
    starts = [match.start() for match in re.finditer(r"^(def|class) ", source[: -2 * PROMPT_CHARACTERS], re.MULTILINE)]
    start = starts[int(len(starts) * place)] if starts else None
    return None if start is None else source[start : source.find("\n", start + PROMPT_CHARACTERS)]


def write_texts(texts: list[str], file: Path) -> None:
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepare(out: Path, files: int, vocab_size: int) -> int:
    sources = read_sources(files)
    held_out, training = sources[: len(sources) // HELD_OUT_SHARE], sources[len(sources) // HELD_OUT_SHARE :]
    out.mkdir(parents=True, exist_ok=True)
    prompts = dict.fromkeys(cut_prompt(source, place) for place in PROMPT_PLACES for source in held_out)
    write_texts([prompt for prompt in prompts if prompt][:PROMPTS], out / "prompts.jsonl")
    write_texts(training, text := out / "training.jsonl")
    tokenizer, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(training[:TOKENIZER_FILES], trainer)
    tokenizer.save(definition := str(out / "tokenizer.json"))
    status = PrepareData(inputs=(text,), out=out / "data", tokenizer_model=definition, eos_token=END).run()
    text.unlink()
    return status


def main(
    out: Path = Path("runs/drafters"),
    size: Literal["gpu", "cpu"] | None = None,
    model_steps: int | None = None,
    drafter_steps: int | None = None,
    vocab_size: int = 1024,
) -> int:
    """Prepare the data, train the model, and train its drafters. The same command resumes where it was stopped.

    Args:
        out: Gets `drafters`, the checkpoint with all three heads, and `prompts.jsonl`, from files that were held out.
        size: A model of 62 million parameters, or the tiny preset on a few files. Default: by the device.
        model_steps: Steps of the model and its MTP head. 0 stops once the data is prepared.
        drafter_steps: Steps of the three heads on the frozen model. 0 stops before them.
        vocab_size: Tokens of the byte-pair encoding.
    """
    chosen, began = SIZES[size or ("gpu" if torch.cuda.is_available() else "cpu")], time.perf_counter()
    if not (out / "data").exists() and (status := prepare(out, chosen.files, vocab_size)):
        return status
    model = [*chosen.model_flags.split(), "--mtp-num-layers=1"]
    drafters = [*chosen.drafter_flags.split(), f"--pretrained-checkpoint={out / 'model'}", "--drafters", *DRAFTERS]
    for name, steps, flags in (
        ("model", chosen.model_steps if model_steps is None else model_steps, model),
        ("drafters", chosen.drafter_steps if drafter_steps is None else drafter_steps, drafters),
    ):
        if steps == 0:
            return 0
        print(f"\nTraining the {name}, from {time.perf_counter() - began:.0f} s", flush=True)
        run = [f"--data={out / 'data'}", f"--out={out / name}", f"--load={out / name}", f"--steps={steps}"]
        if status := train([*run, *flags, "--log-interval=50", f"--eval-interval={steps}", "--eval-iters=2"]):
            return status
    print(f"\nDone in {time.perf_counter() - began:.0f} s. Try LLM({str(out / 'drafters')!r}, drafter='eagle')")
    return 0


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
