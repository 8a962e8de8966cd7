"""The trainer's flags. Those that Megatron-LM has too take its names."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from ..data.options import TextOptions, require
from ..flags import flag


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


RECIPES = {"tiny": Recipe(128, 8, 5e-3), "tiny-mhc": Recipe(128, 8, 5e-3), "800m": Recipe(4096, 4, 6e-4)}
FINE_TUNING = Recipe(1024, 4, 5e-5)
DRAFTING = Recipe(1024, 4, 1e-3)
MAY_BE_ZERO = {"seed", "min_lr", "lr_warmup_iters", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2"}
MAY_BE_ZERO |= {"mtp_loss_scaling_factor"}


@dataclass(frozen=True, kw_only=True)
class _Run:
    """A class of its own, so that --help lists these before the text options."""

    data: Annotated[Path, arg(aliases=["--data-path"])]
    """A folder from prepare-data, a Megatron dataset's .bin or .idx, or text: a file or a folder of files."""
    out: Annotated[Path, arg(aliases=["--save"])]
    """A folder for checkpoints, curves and summary.json. It must be new or empty, unless --load names it too."""
    steps: Annotated[int, arg(aliases=["--train-iters"])]
    """Optimizer steps of the whole run."""
    config: Path | None = None
    """A YAML or JSON file of flags, such as `steps: 400` on each line. The command line overrides it."""
    preset: Literal["tiny", "tiny-mhc", "800m"] | None = None
    """The model, and with it the default sequence length, batch size and learning rate. Default: tiny."""
    pretrained_checkpoint: str | None = None
    """Start from these weights and their tokenizer: a checkpoint, a Hugging Face folder or a hub name."""
    drafters: tuple[Literal["mtp", "eagle", "dspark"], ...] = ()
    """Train only these heads, and leave the rest of --pretrained-checkpoint exactly as it is."""
    load: Path | None = None
    """Resume this run or checkpoint exactly. If it is --out and has no checkpoint yet, the run starts."""
    seed: int = 1234
    """Fixes the initial weights and the order of the data."""


@dataclass(frozen=True, kw_only=True)
class Arguments(TextOptions, _Run):
    """Train a gated delta product language model. Flags left at None take the preset's value."""

    split: str = "95,5"
    """Shares of the tokens for training and validation, in file order. A third share is left unused."""
    seq_length: int | None = None
    """Tokens in a row."""
    micro_batch_size: int | None = None
    """Rows in one pass of one rank."""
    global_batch_size: int | None = None
    """Rows in a step. Default: one micro-batch a data-parallel rank."""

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
    use_distributed_optimizer: bool = False
    """Give each rank a share of the optimizer's state, and not a copy."""

    log_interval: int = 10
    """Steps between reports of the training loss."""
    eval_interval: int = 100
    """Steps between validations. The last step is always validated."""
    eval_iters: int = 8
    """Global batches in a validation, at most."""
    save_interval: int | None = None
    """Steps between checkpoints. The last step is always saved."""
    exit_interval: int | None = None
    """Save and exit at the next step that is a multiple of this."""

    hybrid_layer_pattern: str | None = None
    """The layers: M is GDP, * is attention and - is an MLP."""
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
    num_attention_heads: int | None = None
    num_query_groups: int | None = None
    kv_channels: int | None = None
    """The width of an attention head."""
    qk_layernorm: bool | None = None
    attention_output_gate: bool | None = None
    position_embedding_type: Literal["none", "rope"] | None = None
    rotary_base: float | None = None
    rotary_percent: float | None = None
    max_position_embeddings: int | None = None
    """The longest sequence that the model is meant for."""
    share_embeddings_and_output_weights: bool | None = None
    enable_mhc_connections: bool | None = None
    """Hyper-connections: the residual is several streams."""
    mhc_num_residual_streams: int | None = None
    mhc_sinkhorn_iterations: int | None = None

    mtp_num_layers: int | None = None
    """Depths of a multi-token prediction head, which is trained with the model."""
    mtp_loss_scaling_factor: float | None = None
    """The weight of its loss beside the model's; 0 leaves the head as it is. Default: 0.1."""
    unroll_steps: int | None = None
    """Drafts in a row that --drafters eagle or mtp learns. Default: 4."""
    eagle_taps: tuple[int, ...] | None = None
    """The layers whose output EAGLE reads, from 0. Default: the last of each third."""
    dspark_taps: tuple[int, ...] | None = None
    """The same for DSpark."""
    dspark_num_layers: int | None = None
    """Default: a third of the model's layers, and at most 5."""
    dspark_block_size: int | None = None
    """Drafts in a block, at most 8. Default: 7."""
    dspark_markov_rank: int | None = None
    """Default: 256."""
    dspark_anchors: int | None = None
    """Blocks that are trained in each row. Default: one for every 8 tokens."""

    tensor_model_parallel_size: int = 1
    """Ranks that share each weight and its heads."""
    sequence_parallel: bool = False
    """Those ranks share the residual's tokens too."""
    pipeline_model_parallel_size: int = 1
    """Ranks that share the layers."""
    context_parallel_size: int = 1
    """Ranks that share a micro-batch's tokens, and exchange them for heads."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and name in MAY_BE_ZERO:
                require(name, value, 0 <= value < math.inf, "0 or a positive number")
            elif type(value) in (int, float):
                require(name, value, 0 < value < math.inf, "a positive number")
        require("seed", self.seed, self.seed < 2**32, "less than 2**32")
        require("adam_beta1", self.adam_beta1, self.adam_beta1 < 1, "less than 1")
        require("adam_beta2", self.adam_beta2, self.adam_beta2 < 1, "less than 1")
        if self.pretrained_checkpoint is not None:
            require("preset", self.preset, self.preset is None, "none, since --pretrained-checkpoint gives the model")
        self._check_drafters()
        self.check_text_options()

    def _check_drafters(self) -> None:
        drafters, factor = " ".join(self.drafters), self.mtp_loss_scaling_factor
        if drafters:
            wanted = "--pretrained-checkpoint with it, as the model to draft for"
            require("drafters", drafters, self.pretrained_checkpoint is not None, wanted)
            require("mtp_loss_scaling_factor", factor, factor is None, "none, since --drafters freezes the model")
        unrolls, blocks = not {"eagle", "mtp"}.isdisjoint(self.drafters), "dspark" in self.drafters
        steps, anchors = self.unroll_steps, self.dspark_anchors
        require("unroll_steps", steps, steps is None or unrolls, "--drafters eagle or mtp with it")
        require("dspark_anchors", anchors, anchors is None or blocks, "--drafters dspark with it")

    @property
    def preset_name(self) -> str | None:
        return (self.preset or "tiny") if self.pretrained_checkpoint is None else None

    def shares(self) -> list[float]:
        """The fractions of the tokens that go to training and to validation."""
        wanted = "two or three shares such as 95,5, the first above 0"
        require("split", self.split, re.fullmatch(r"\d+(\.\d+)?(, ?\d+(\.\d+)?){1,2}", self.split) is not None, wanted)
        weights = [float(weight) for weight in self.split.split(",")]
        require("split", self.split, weights[0] > 0, wanted)
        return [weight / sum(weights) for weight in weights[:2]]

    @property
    def parallel_sizes(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if name.endswith("_parallel_size")}

    def schedule(self, world_size: int) -> Schedule:
        ranks, left = divmod(world_size, sharing := math.prod(self.parallel_sizes.values()))
        if left:
            sizes = " and ".join(f"{flag(name)} is {size}" for name, size in self.parallel_sizes.items() if size > 1)
            raise ValueError(f"{sizes}, which needs a multiple of {sharing} ranks; torchrun started {world_size}")
        pretrained = DRAFTING if self.drafters else FINE_TUNING
        recipe = pretrained if self.preset_name is None else RECIPES[self.preset_name]
        length, rows = self.seq_length or recipe.seq_length, self.micro_batch_size or recipe.micro_batch_size
        lr, step_rows = self.lr or recipe.lr, self.global_batch_size or rows * ranks
        min_lr = lr / 10 if self.min_lr is None else self.min_lr
        warmup = self.steps // 20 if self.lr_warmup_iters is None else self.lr_warmup_iters
        multiple = f"a multiple of {rows * ranks}, which is --micro-batch-size times the data-parallel ranks"
        require("global_batch_size", step_rows, step_rows % (rows * ranks) == 0, multiple)
        require("seq_length", length, length >= 2, "at least 2")
        parts = self.context_parallel_size * (self.tensor_model_parallel_size if self.sequence_parallel else 1)
        wanted = f"it times --micro-batch-size, {rows}, to be a multiple of the {parts} ranks that share the tokens"
        require("seq_length", length, length * rows % parts == 0, wanted)
        anchors = self.dspark_anchors
        require("dspark_anchors", anchors, (anchors or 0) <= length, f"at most --seq-length, {length}")
        require("min_lr", min_lr, min_lr <= lr, f"at most --lr, {lr}")
        require("lr_warmup_iters", warmup, warmup < self.steps, f"less than --steps, {self.steps}")
        return Schedule(length, rows, lr, step_rows, min_lr, warmup)
