"""`megatron-gdp prepare-data`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from .options import TextOptions, require


@dataclass(frozen=True, kw_only=True)
class PrepareData(TextOptions):
    """Tokenize text, JSON Lines or Parquet files into a dataset for the trainer and for Megatron-LM."""

    inputs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="INPUT [INPUT ...]")]
    """Files, or folders to search for .txt, .jsonl and .parquet files."""
    out: Path
    """A new or empty folder for tokens.bin, tokens.idx and the tokenizer."""
    workers: int | None = None
    """Threads that tokenize. Default: one a CPU. The output does not depend on it."""

    def run(self) -> int:
        from .files import find_files

        self.check_text_options()
        require("workers", self.workers, self.workers is None or self.workers > 0, "a positive number")
        if not self.inputs:
            raise ValueError("no input was given; expected files or folders")
        files = find_files(self.inputs, self.input_format is not None)
        # Imported here so that --help and a mistyped path do not wait for PyTorch.
        from .dataset import write_dataset
        from .documents import read_documents
        from .encoder import encode_documents, open_tokenizer
        from .progress import show_progress

        tokenizer, start = open_tokenizer(self), time.perf_counter()
        with show_progress(sum(file.stat().st_size for file in files)) as progress:
            pieces = read_documents(files, self, progress)
            blocks = encode_documents(pieces, tokenizer, self.parse_special_tokens, self.workers)
            documents, tokens = write_dataset(blocks, tokenizer, self.out)
        ending = "" if tokenizer.eos_id is not None else ", with no end-of-text token,"
        print(
            f"wrote {tokens:,} tokens in {documents:,} document(s){ending} from {len(files):,} file(s) "
            f"in {time.perf_counter() - start:.1f} s; train with --data {self.out}"
        )
        return 0
