"""The trainer's flags. Those that Megatron-LM has too take its names."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg


@dataclass(frozen=True)
class Recipe:
    """What a preset trains well with."""

    seq_length: int
    micro_batch_size: int
    lr: float


@dataclass(frozen=True)
class Schedule(Recipe):
    """The recipe after the flags, and what follows from it."""

    global_batch_size: int
    min_lr: float
    lr_warmup_iters: int


RECIPES = {"tiny": Recipe(128, 8, 5e-3), "800m": Recipe(4096, 4, 6e-4)}
MAY_BE_ZERO = {"seed", "min_lr", "lr_warmup_iters", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2"}


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Train a gated delta product language model. Flags left at None take the preset's value."""

    data: Annotated[Path, arg(aliases=["--data-path"])]
    """A text file, or a Megatron dataset: its .bin, its .idx or their common prefix."""
    out: Annotated[Path, arg(aliases=["--save"])]
    """A new or empty folder for checkpoints, curves and summary.json."""
    steps: Annotated[int, arg(aliases=["--train-iters"])]
    """Optimizer steps."""
    preset: Literal["tiny", "800m"] = "tiny"
    """The model, and with it the default sequence length, batch size and learning rate."""
    seed: int = 1234
    """Fixes the initial weights and the order of the data."""

    tokenizer_model: Path | None = None
    """A Hugging Face tokenizer.json, or its folder. Without one, a token is a byte."""
    eos_token: str | None = None
    """The token that ends each document of a text file. Default: that of a tokenizer_config.json beside the model."""
    encoding: str = "utf-8"
    """The encoding of a text file."""
    document_separator: str = "<|endoftext|>"
    """What separates the documents of a text file."""
    split: str = "95,5"
    """Shares of the tokens for training and validation, in file order. A third share is left unused."""
    seq_length: int | None = None
    """Tokens in a row."""
    micro_batch_size: int | None = None
    """Rows in one pass of one rank."""
    global_batch_size: int | None = None
    """Rows in a step. Default: one micro-batch a rank."""

    lr: float | None = None
    """The peak learning rate."""
    min_lr: float | None = None
    """The last learning rate. Default: a tenth of the peak."""
    lr_warmup_iters: int | None = None
    """Steps of linear warm-up. Default: 5 in 100."""
    lr_decay_style: Literal["cosine", "linear", "constant"] = "cosine"
    weight_decay: float = 0.1
    """AdamW's weight decay. Norm weights, A_log and dt_bias take none."""
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    clip_grad: float = 1.0
    """The largest gradient norm; 0 turns clipping off."""

    log_interval: int = 10
    """Steps between reports of the training loss."""
    eval_interval: int = 100
    """Steps between validations. The last step is always validated."""
    eval_iters: int = 8
    """Global batches in a validation, at most."""
    save_interval: int | None = None
    """Steps between checkpoints. The last step is always saved."""

    hybrid_layer_pattern: str | None = None
    """The layers: M is GDP and - is an MLP."""
    vocab_size: int | None = None
    """Default: that of --tokenizer-model, or else the preset's."""
    hidden_size: int | None = None
    ffn_hidden_size: int | None = None
    mamba_num_heads: int | None = None
    mamba_num_groups: int | None = None
    mamba_state_dim: int | None = None
    """The width of a key."""
    mamba_head_dim: int | None = None
    """The width of a value."""
    gdp_num_householder: int | None = None
    gdp_g_clamp_value: float | None = None
    """A floor on each token's log decay, as a positive number."""
    negative_eigenvalues: bool | None = None
    """Let beta reach 2, as state tracking needs."""

    tensor_model_parallel_size: int = 1
    """Only 1 is supported."""
    pipeline_model_parallel_size: int = 1
    """Only 1 is supported."""
    context_parallel_size: int = 1
    """Only 1 is supported."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_parallel_size"):
                _require(name, value, value == 1, "1, since only data parallelism is supported")
            elif type(value) in (int, float) and name in MAY_BE_ZERO:
                _require(name, value, 0 <= value < math.inf, "0 or a positive number")
            elif type(value) in (int, float):
                _require(name, value, 0 < value < math.inf, "a positive number")
        _require("seed", self.seed, self.seed < 2**32, "less than 2**32")
        _require("adam_beta1", self.adam_beta1, self.adam_beta1 < 1, "less than 1")
        _require("adam_beta2", self.adam_beta2, self.adam_beta2 < 1, "less than 1")
        _require("document_separator", self.document_separator, self.document_separator != "", "some text")
        if self.tokenizer_model is None:
            _require("eos_token", self.eos_token, self.eos_token is None, "--tokenizer-model with it")

    def shares(self) -> list[float]:
        """The fractions of the tokens that go to training and to validation."""
        wanted = "two or three shares such as 95,5, the first above 0"
        _require("split", self.split, re.fullmatch(r"\d+(\.\d+)?(, ?\d+(\.\d+)?){1,2}", self.split) is not None, wanted)
        weights = [float(weight) for weight in self.split.split(",")]
        _require("split", self.split, weights[0] > 0, wanted)
        return [weight / sum(weights) for weight in weights[:2]]

    def schedule(self, ranks: int) -> Schedule:
        recipe = RECIPES[self.preset]
        length, rows = self.seq_length or recipe.seq_length, self.micro_batch_size or recipe.micro_batch_size
        lr, step_rows = self.lr or recipe.lr, self.global_batch_size or rows * ranks
        min_lr = lr / 10 if self.min_lr is None else self.min_lr
        warmup = self.steps // 20 if self.lr_warmup_iters is None else self.lr_warmup_iters
        multiple = f"a multiple of {rows * ranks}, which is --micro-batch-size times the number of ranks"
        _require("global_batch_size", step_rows, step_rows % (rows * ranks) == 0, multiple)
        _require("seq_length", length, length >= 2, "at least 2")
        _require("min_lr", min_lr, min_lr <= lr, f"at most --lr, {lr}")
        _require("lr_warmup_iters", warmup, warmup < self.steps, f"less than --steps, {self.steps}")
        return Schedule(length, rows, lr, step_rows, min_lr, warmup)


def _require(name: str, value: object, valid: bool, wanted: str) -> None:
    if not valid:
        raise ValueError(f"--{name.replace('_', '-')} is {value!r}; expected {wanted}")
