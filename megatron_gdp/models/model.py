"""The language model: a HybridModel whose embedding gradient and output head are reproducible too."""

import reprlib
from typing import Any, NamedTuple

import torch
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import ensure_params_ready, get_pg_rank
from torch import Tensor

from ..layers.context import PassContext, describe_pass
from ..layers.drafts import MTP, DraftHead, DSpark, Eagle
from ..layers.embedding import embed
from ..layers.limits import check_config
from ..layers.parallel import share
from ..layers.stack import Features
from ..layers.vocabulary import split_embed, split_logits, split_logprobs
from ..layers.weights import has_main_grad
from ..ops.batch import Batch
from ..ops.checks import INTEGERS, check_tensor
from ..ops.gemm import linear
from ..ops.logprobs import token_logprobs
from ..ops.logprobs.reference import IGNORED_TARGET
from .config import ModelConfig, check_drafter
from .groups import distributed, group_sizes, lone_groups, splits
from .heads import build_heads, missing_head
from .inputs import check_ids, check_whole_sequences
from .shards import WHOLE_ROWS, copy_shards, split_settings, stage_pattern

# HybridModel asks for one, and uses it only for learned position embeddings. RoPE comes with the spec.
MAX_SEQUENCE_LENGTH = 2**31 - 1


class Origin(NamedTuple):
    """What a Hugging Face checkpoint said beyond its ModelConfig, kept so that an export says it again."""

    settings: dict[str, Any]  # the text model's config.json
    dtypes: dict[str, str]  # of the tensors that it stored in 16 bits and we hold in fp32


class GDPModel(HybridModel):
    """Made by `build_model` or `load_checkpoint`, on torch's default device."""

    # Only those of `model_config.drafters` exist: Megatron's schedules take any attribute `mtp` for a head.
    mtp: MTP
    eagle: Eagle
    dspark: DSpark

    def __init__(
        self,
        model_config: ModelConfig,
        groups: ProcessGroupCollection,
        initialize: bool = True,
        sequence_parallel: bool = False,
    ) -> None:
        sizes = group_sizes(groups)
        settings = split_settings(model_config, sizes, sequence_parallel)
        stages, stage = sizes["pipeline_model_parallel_size"], get_pg_rank(groups.pp)
        # With use_cpu_initialization Megatron draws from torch's generator, and not from its global RNG tracker.
        super().__init__(
            model_config.transformer_config(use_cpu_initialization=True, perform_initialization=initialize, **settings),
            model_config.stack_spec(),
            vocab_size=model_config.padded_vocab_size,
            max_sequence_length=MAX_SEQUENCE_LENGTH,
            hybrid_layer_pattern=stage_pattern(model_config.hybrid_layer_pattern, stages),
            pre_process=stage == 0,
            post_process=stage == stages - 1,
            share_embeddings_and_output_weights=model_config.share_embeddings_and_output_weights,
            pg_collection=groups,
        )
        # Both uses of a tied weight add to main_grad themselves, so DistributedDataParallel has nothing to add.
        if stages == 1:
            vars(self.output_weight).pop("zero_out_wgrad", None)
        self.model_config, self.split, self.is_split = model_config, self.decoder.split, splits(groups)
        self.origin: Origin | None = None
        # Last, so that the target draws the same random weights with and without them.
        for name, head in build_heads(model_config, self.config, groups):
            self.add_module(name, head)

    @property
    def output_weight(self) -> Tensor:
        """[padded vocabulary, hidden], or this tensor-parallel rank's rows of it."""
        tied = self.share_embeddings_and_output_weights and self.pre_process
        return (self.embedding.word_embeddings if tied else self.output_layer).weight

    def hidden_states(self, tokens: Tensor, context: PassContext) -> Tensor:
        """[rows] -> [rows, hidden] after the final norm. The ids are trusted, so that nothing waits for the GPU."""
        return self.decoder(self.embed(tokens).unsqueeze(1), None, context).squeeze(1)

    def embed(self, tokens: Tensor) -> Tensor:
        """[rows] -> [rows, hidden]. The ids are trusted."""
        weight = self.embedding.word_embeddings.weight
        ensure_params_ready([weight])
        check_tensor("tokens", tokens, ["rows"], INTEGERS, weight.device)
        return embed(tokens, weight) if self.split.tp_size == 1 else split_embed(tokens, weight, self.split)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, padded vocabulary]."""
        weight = self.output_weight
        ensure_params_ready([weight])
        if self.split.tp_size > 1:
            return split_logits(hidden, weight, self.split)
        return linear(hidden, weight, accumulate_main_grad=has_main_grad(weight))

    def require_whole_rows(self, user: str) -> None:
        """Refuse any parallelism under which a rank lacks some of the tokens or layers."""
        if self.is_split:
            check_config(user, WHOLE_ROWS, self.config, None)

    def features(self, tokens: Tensor, context: PassContext, drafter: str | None = None) -> Features:
        """The bits of `hidden_states`, and beside them only what the head of `drafter` reads."""
        if drafter is None:
            return self.decoder.features(self.embed(tokens), context)
        head = self.draft_head(drafter)
        return self.decoder.features(self.embed(tokens), context, head.taps, head.reads_streams)

    def draft_head(self, drafter: str) -> DraftHead:
        check_drafter(drafter)
        if not hasattr(self, drafter):
            raise ValueError(missing_head(drafter))
        return getattr(self, drafter)

    def logprobs(self, tokens: Tensor, targets: Tensor, batch: Batch, temperature: Tensor | None = None) -> Tensor:
        """The training forward: fp32 [rows], the logprob of each row's target, and 0 where that is -100."""
        self.require_whole_rows("logprobs(), unlike forward(),")
        check_tensor("tokens", tokens, ["rows"], INTEGERS, self.output_weight.device)
        check_tensor("targets", targets, tokens.shape, INTEGERS, tokens.device)
        self._check_ids("tokens", tokens)
        self._check_ids("targets", targets.masked_fill(targets == IGNORED_TARGET, 0))
        check_whole_sequences(batch, tokens)
        return self._logprobs(self.hidden_states(tokens, PassContext(batch)), targets, temperature)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        inference_context: PassContext | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        loss_mask: Tensor | None = None,
    ) -> Tensor:
        """[b, s] -> each token's fp32 cross-entropy [b, s], or without `labels` the logits [b, s, vocab_size].

        As in HybridModel, positions and `attention_mask` play no part, and applying `loss_mask` is up to the caller.
        Context-parallel rank r takes and gives the r-th of equal parts of s. A pipeline stage but the last gives the
        next one's input.
        """
        check_tensor("input_ids", input_ids, ["batch", "sequence"], INTEGERS, next(self.parameters()).device)
        sequences, length = input_ids.shape
        self._check_ids("input_ids", input_ids)
        if labels is not None:
            check_tensor("labels", labels, input_ids.shape, INTEGERS, input_ids.device)
            self._check_ids("labels", labels.masked_fill(labels == IGNORED_TARGET, 0))
        if self.is_split and inference_context is None:
            return self._split_forward(input_ids, labels, packed_seq_params)
        self.require_whole_rows("inference_context")
        context = describe_pass(sequences, length, input_ids.device, inference_context, packed_seq_params)
        return self._head(self.hidden_states(input_ids.flatten(), context), labels, (sequences, length))

    def _split_forward(self, input_ids: Tensor, labels: Tensor | None, packed: PackedSeqParams | None) -> Tensor:
        """In Megatron's [s, b, h] order, since that is what sequence parallelism and the pipeline divide."""
        sequences, length = input_ids.shape
        if self.config.sequence_parallel:
            share(
                "with sequence_parallel, the length of input_ids", length, tensor_model_parallel_size=self.split.tp_size
            )
        embedded = self.embed(input_ids.T.flatten()).unflatten(0, (-1, sequences)) if self.pre_process else None
        hidden = self.decoder(embedded, packed_seq_params=packed)
        if not self.post_process:
            return hidden
        output = self._head(hidden.flatten(0, 1), None if labels is None else labels.T, (length, sequences))
        return output.transpose(0, 1).contiguous()

    def _head(self, hidden: Tensor, labels: Tensor | None, shape: tuple[int, int]) -> Tensor:
        if labels is not None:
            return -self._logprobs(hidden, labels.flatten(), None).view(shape)
        return self.logits(hidden)[:, : self.model_config.vocab_size].unflatten(0, shape)

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: Tensor | None) -> Tensor:
        ensure_params_ready([self.output_weight])
        if self.split.tp_size > 1:
            size = self.model_config.vocab_size
            return split_logprobs(hidden, self.output_weight, targets, size, temperature, self.split)
        return token_logprobs(
            hidden,
            self.output_weight,
            targets,
            vocab_size=self.model_config.vocab_size,
            temperature=temperature,
            accumulate_main_grad=has_main_grad(self.output_weight),
        )

    def _check_ids(self, name: str, ids: Tensor) -> None:
        check_ids(name, ids, self.model_config.vocab_size)


def check_model(model: object) -> GDPModel:
    if not isinstance(model, GDPModel):
        raise ValueError(
            f"model is a {type(model).__name__}; expected a GDPModel. Take a wrapper's .module, "
            "or load a stock HybridModel's state_dict into build_model(config)"
        )
    return model


def build_model(
    config: ModelConfig, seed: int = 0, groups: ProcessGroupCollection | None = None, *, initialize: bool = True
) -> GDPModel:
    """A model with random weights, on the current GPU if there is one. The caller's random state is left alone.

    Without `groups` the model belongs to this process alone, and torch.distributed need not be running. With them
    it is this rank's part of the same model, whatever their sizes.
    """
    if not isinstance(config, ModelConfig):
        raise ValueError(f"config is {reprlib.repr(config)}; expected a ModelConfig, such as preset('tiny')")
    if groups is not None and splits(groups):
        return split_model(build_model(config, seed), groups) if initialize else _build(config, seed, groups, False)
    return _build(config, seed, groups, initialize)


def split_model(
    model: GDPModel, groups: ProcessGroupCollection, *, sequence_parallel: bool = False, keep_heads: bool = True
) -> GDPModel:
    """This rank's part of a whole `model`, as a copy. Every rank of `groups` calls this with the same weights.

    Draft heads cannot be split, so a model that has any needs `keep_heads=False`.
    """
    if check_model(model).is_split:
        raise ValueError("model is split already; expected a whole one, such as load_checkpoint gives without groups")
    config = model.model_config if keep_heads else model.model_config.without_drafters()
    part = _build(config, 0, groups, False, sequence_parallel)
    part.origin = model.origin
    copy_shards(model, part)
    return part


def _build(
    config: ModelConfig,
    seed: int,
    groups: ProcessGroupCollection | None,
    initialize: bool,
    sequence_parallel: bool = False,
) -> GDPModel:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    with distributed(), torch.random.fork_rng(gpus):
        groups = groups or lone_groups()
        (torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator).manual_seed(seed)
        with device:
            return GDPModel(config, groups, initialize, sequence_parallel)
