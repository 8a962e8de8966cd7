"""The embedding and the output head, where each tensor-parallel rank holds a range of the vocabulary."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import mappings
from torch import Tensor
from torch.autograd import Function

from ..ops.gemm import linear, mark_accumulated
from ..ops.logprobs import IGNORED_TARGET, token_logprobs
from .embedding import embed
from .parallel import Split
from .weights import has_main_grad


def split_embed(tokens: Tensor, weight: Tensor, split: Split) -> Tensor:
    """[rows] -> [rows, hidden], or this rank's part of the rows under sequence parallelism."""
    own = tokens - split.tp.rank() * len(weight)
    inside = own.clamp(0, len(weight) - 1)
    # Adding -0.0 changes no bit of any number, so the ranks' sum only selects.
    rows = embed(inside, weight).masked_fill((own != inside)[:, None], -0.0)
    if split.config.sequence_parallel:
        return mappings.reduce_scatter_to_sequence_parallel_region(rows, split.tp)
    return mappings.reduce_from_tensor_model_parallel_region(rows, split.tp)


def split_logits(hidden: Tensor, weight: Tensor, split: Split) -> Tensor:
    """The whole padded vocabulary's logits for the rows of all tensor-parallel ranks."""
    if split.config.sequence_parallel:
        hidden = mappings.gather_from_sequence_parallel_region(hidden, group=split.tp)
    else:
        hidden = mappings.copy_to_tensor_model_parallel_region(hidden, split.tp)
    logits = linear(hidden, weight, accumulate_main_grad=has_main_grad(weight))
    return mappings.gather_from_tensor_model_parallel_region(logits, split.tp)


class _GatherWeight(Function):
    """Megatron's gather would give autograd a gradient that DistributedDataParallel drops for a tied weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.weight, ctx.group = weight, group
        return mappings.gather_from_sequence_parallel_region(weight, group=group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        own = mappings.reduce_scatter_to_sequence_parallel_region(gradient, ctx.group)
        if not has_main_grad(ctx.weight):
            return own, None
        ctx.weight.main_grad.add_(own)
        return mark_accumulated(ctx.weight), None


def split_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, temperature: Tensor | None, split: Split
) -> Tensor:
    """`token_logprobs` of all `targets`. Each rank gathers the weight and takes a part of the rows."""
    count, padding = len(targets), -len(targets) % split.tp_size

    def own(rows: Tensor, fill: int) -> Tensor:
        padded = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, padding), value=fill)
        return mappings.scatter_to_sequence_parallel_region(padded, split.tp)

    logprobs = token_logprobs(
        hidden if split.config.sequence_parallel else own(hidden, 0),
        _GatherWeight.apply(weight, split.tp),
        own(targets, IGNORED_TARGET),
        vocab_size=vocab_size,
        temperature=None if temperature is None else own(temperature, 1),
    )
    return mappings.gather_from_sequence_parallel_region(logprobs, False, split.tp)[:count]
