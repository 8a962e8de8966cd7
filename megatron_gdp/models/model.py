"""The language model: a HybridModel whose embedding gradient and output head are reproducible too."""

import reprlib
from typing import Any, NamedTuple

import torch
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..layers.context import PassContext, describe_pass
from ..layers.drafts import MTP, DraftHead, DSpark, Eagle
from ..layers.embedding import embed
from ..layers.stack import Features
from ..layers.weights import has_main_grad
from ..ops.batch import Batch, Column
from ..ops.checks import INTEGERS, check_tensor
from ..ops.gemm import linear
from ..ops.logprobs import token_logprobs
from ..ops.logprobs.reference import IGNORED_TARGET
from .config import ModelConfig, check_drafter
from .groups import distributed, lone_groups
from .heads import build_heads, missing_head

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

    def __init__(self, model_config: ModelConfig, groups: ProcessGroupCollection, initialize: bool = True) -> None:
        # With use_cpu_initialization Megatron draws from torch's generator, and not from its global RNG tracker.
        super().__init__(
            model_config.transformer_config(use_cpu_initialization=True, perform_initialization=initialize),
            model_config.stack_spec(),
            vocab_size=model_config.padded_vocab_size,
            max_sequence_length=MAX_SEQUENCE_LENGTH,
            hybrid_layer_pattern=model_config.hybrid_layer_pattern,
            share_embeddings_and_output_weights=model_config.share_embeddings_and_output_weights,
            pg_collection=groups,
        )
        # Both uses of a tied weight add to main_grad themselves, so DistributedDataParallel has nothing to add.
        vars(self.output_weight).pop("zero_out_wgrad", None)
        self.model_config = model_config
        self.origin: Origin | None = None
        # Last, so that the target draws the same random weights with and without them.
        for name, head in build_heads(model_config, self.config, groups):
            self.add_module(name, head)

    @property
    def output_weight(self) -> Tensor:
        """[padded vocabulary, hidden]."""
        return (
            self.embedding.word_embeddings if self.share_embeddings_and_output_weights else self.output_layer
        ).weight

    def hidden_states(self, tokens: Tensor, context: PassContext) -> Tensor:
        """[rows] -> [rows, hidden] after the final norm. The ids are trusted, so that nothing waits for the GPU."""
        return self.decoder(self.embed(tokens).unsqueeze(1), None, context).squeeze(1)

    def embed(self, tokens: Tensor) -> Tensor:
        """[rows] -> [rows, hidden]. The ids are trusted."""
        check_tensor("tokens", tokens, ["rows"], INTEGERS, self.output_weight.device)
        return embed(tokens, self.embedding.word_embeddings.weight)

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
        check_tensor("tokens", tokens, ["rows"], INTEGERS, self.output_weight.device)
        check_tensor("targets", targets, tokens.shape, INTEGERS, tokens.device)
        self._check_ids("tokens", tokens)
        self._check_ids("targets", targets.masked_fill(targets == IGNORED_TARGET, 0))
        _check_whole_sequences(batch, tokens)
        return self._logprobs(tokens, targets, PassContext(batch), temperature)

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
        """
        check_tensor("input_ids", input_ids, ["batch", "sequence"], INTEGERS, self.output_weight.device)
        sequences, length = input_ids.shape
        context = describe_pass(sequences, length, input_ids.device, inference_context, packed_seq_params)
        self._check_ids("input_ids", input_ids)
        if labels is not None:
            check_tensor("labels", labels, input_ids.shape, INTEGERS, input_ids.device)
            self._check_ids("labels", labels.masked_fill(labels == IGNORED_TARGET, 0))
            return -self._logprobs(input_ids.flatten(), labels.flatten(), context, None).view(sequences, length)
        hidden = self.hidden_states(input_ids.flatten(), context)
        logits = linear(hidden, self.output_weight, accumulate_main_grad=has_main_grad(self.output_weight))
        return logits[:, : self.model_config.vocab_size].unflatten(0, (sequences, length))

    def _logprobs(self, tokens: Tensor, targets: Tensor, context: PassContext, temperature: Tensor | None) -> Tensor:
        return token_logprobs(
            self.hidden_states(tokens, context),
            self.output_weight,
            targets,
            vocab_size=self.model_config.vocab_size,
            temperature=temperature,
            accumulate_main_grad=has_main_grad(self.output_weight),
        )

    def _check_ids(self, name: str, ids: Tensor) -> None:
        """Waits for the GPU, except in a capture: there, a bad id would end the process with a device-side assert."""
        if _capturing(ids):
            return
        size = self.model_config.vocab_size
        outside = (ids < 0) | (ids >= size)
        if outside.any():
            raise ValueError(f"{name} has token id {int(ids[outside][0])}; expected ids from 0 to {size - 1}")


def _capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _check_whole_sequences(batch: Batch, tokens: Tensor) -> None:
    """The kernels trust the table: they would leave a row that it omits unwritten, and read past the last."""
    if not isinstance(batch, Batch):
        raise ValueError(f"batch is a {type(batch).__name__}; expected Batch.uniform(...) or Batch.packed(...)")
    check_tensor("batch.segments", batch.segments, ["segments", len(Column)], [torch.int32], tokens.device)
    if _capturing(tokens):
        return
    table = batch.segments.cpu()
    starts, counts = table[:, Column.START], table[:, Column.COUNT]
    if counts.sum() != len(tokens) or (counts < 0).any() or (starts != counts.cumsum(0) - counts).any():
        raise ValueError(
            f"batch has sequences of lengths {reprlib.repr(counts.tolist())} at rows {reprlib.repr(starts.tolist())}; "
            f"expected them to cover the {len(tokens)} tokens in order"
        )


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

    Without `groups` the model belongs to this process alone, and torch.distributed need not be running.
    """
    if not isinstance(config, ModelConfig):
        raise ValueError(f"config is {reprlib.repr(config)}; expected a ModelConfig, such as preset('tiny')")
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    with distributed(), torch.random.fork_rng(gpus):
        groups = groups or lone_groups()
        (torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator).manual_seed(seed)
        with device:
            return GDPModel(config, groups, initialize)
