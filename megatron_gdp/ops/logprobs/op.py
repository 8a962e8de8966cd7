"""The checked entry points, and the autograd of the one that has it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..arithmetic.backend import Twins, uses_kernels
from ..checks import FLOATS, INTEGERS, check_tensor
from ..gemm import main_grad_of, mark_accumulated, matmul
from . import reference
from .checks import check_temperature, check_values, resolve_vocab_size, unpadded
from .differentiate import differentiate
from .normalize import normalize
from .rank import MAX_RANKS, rank
from .reference import BLOCK, IGNORED_TARGET
from .summarize import summarize

# Tokens whose logits one GEMM makes. Slicing the vocabulary, not the rows, finishes each slice of the weight's
# gradient in one GEMM. The width fixes the bits of the hidden states' gradient, and of nothing else.
SLICE = 16384
MAX_KEPT_BYTES = 4 << 30

_summarize = Twins(summarize, reference.summarize)
_normalize = Twins(normalize, reference.normalize)
_differentiate = Twins(differentiate, reference.differentiate)
_rank = Twins(rank, reference.rank)


class Ranking(NamedTuple):
    logprobs: Tensor  # fp32 [rows], of the targets
    top_tokens: Tensor  # int32 [rows, count], the most likely first, and the lowest id first among equals
    top_logprobs: Tensor  # fp32 [rows, count]


def _summaries(rows: int, vocab_size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the blocks' maxima and masses, and for the targets' logits."""
    maxima = torch.empty(rows, -(-vocab_size // BLOCK), dtype=torch.float32, device=device)
    # An out-of-range target is in no slice, so its logit stays NaN.
    return maxima, torch.empty_like(maxima), maxima.new_full((rows,), torch.nan)


def _checked_rows(
    targets: Tensor, temperature: Tensor | None, like: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor | None]:
    """The target and the temperature of each row of `like`, as the kernels take them."""
    check_tensor("targets", targets, [len(like)], INTEGERS, like.device)
    if not uses_kernels(targets):
        valid = (targets >= 0) & (targets < vocab_size) | (targets == IGNORED_TARGET)
        check_values("targets", targets, valid, f"a token id from 0 to {vocab_size - 1}, or {IGNORED_TARGET}")
    if temperature is not None:
        check_temperature("temperature", temperature, len(like), like.device)
        temperature = temperature.detach().contiguous()
    return targets.long().contiguous(), temperature


def _slices(vocab_size: int) -> list[slice]:
    return [slice(start, min(start + SLICE, vocab_size)) for start in range(0, vocab_size, SLICE)]


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    # Rows stay aligned when the vocabulary's size is odd.
    width = len(weight)
    return matmul(hidden, weight.T, out=hidden.new_empty(len(hidden), width + -width % BLOCK)[:, :width])


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: Tensor | None,
        vocab_size: int,
        accumulate_main_grad: bool,
        max_kept_bytes: int,
    ) -> Tensor:
        maxima, masses, target_logits = _summaries(len(hidden), vocab_size, hidden.device)
        ctx.kept = {}
        for tokens in _slices(vocab_size):
            logits = _logits(hidden, weight[tokens])
            _summarize(logits, tokens.start, targets, temperature, maxima, masses, target_logits)
            if len(hidden) * tokens.stop * hidden.element_size() <= max_kept_bytes:
                ctx.kept[tokens.start] = logits
            del logits
        logprobs, top, log_mass = _normalize(maxima, masses, target_logits, targets, temperature)
        ctx.save_for_backward(hidden, weight, targets, temperature, top, log_mass)
        ctx.vocab_size = vocab_size
        ctx.main_grad_owner = weight if accumulate_main_grad else None
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, temperature, top, log_mass = ctx.saved_tensors
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        owner = ctx.main_grad_owner
        upstream = upstream.contiguous()
        hidden_grad = weight_grad = None
        if wants_weight and owner is None:
            weight_grad = weight.new_empty(weight.shape)
            weight_grad[ctx.vocab_size :] = 0
        for tokens in _slices(ctx.vocab_size):
            # Kept logits are overwritten, so a second backward through this graph recomputes them.
            grad = ctx.kept.pop(tokens.start) if tokens.start in ctx.kept else _logits(hidden, weight[tokens])
            _differentiate(grad, tokens.start, targets, temperature, top, log_mass, upstream)
            if wants_hidden:
                hidden_grad = matmul(grad, weight[tokens], addend=hidden_grad, out=hidden_grad, out_dtype=torch.float32)
            if weight_grad is not None:
                matmul(grad.T, hidden, out=weight_grad[tokens])
            elif wants_weight:
                total = main_grad_of(owner)[tokens]
                matmul(grad.T, hidden, addend=total, out=total)
            del grad
        if wants_weight and owner is not None:
            weight_grad = mark_accumulated(owner)
        return None if hidden_grad is None else hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None, None


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab_size: int | None = None,
    temperature: Tensor | None = None,
    accumulate_main_grad: bool = False,
    max_kept_bytes: int = MAX_KEPT_BYTES,
) -> Tensor:
    """fp32 [rows]: log_softmax(linear(hidden, weight) / temperature) at each row's target. Differentiable.

    hidden: [rows, d]. Logits are rounded to its dtype, and never stored in a wider one.
    weight: [padded vocabulary, d]. Rows from `vocab_size` on are never read.
    targets: [rows]. A target of -100 has logprob 0 and no gradient. Any other that is out of range is an error on the
        CPU; on a GPU, which is not waited for, its logprob and gradient are NaN. So it is with a bad temperature.
    temperature: fp32 [rows], where 0 counts as 1. It gets no gradient.
    accumulate_main_grad: add the weight's gradient to `weight.main_grad`, as `linear` does.
    max_kept_bytes: how much of the logits is kept for the backward, which recomputes the rest. Keeping all of them
        takes three GEMM passes and keeping none takes four; the bits are the same.
    """
    check_tensor("hidden", hidden, ["rows", "d"], FLOATS)
    check_tensor("weight", weight, ["padded_vocab", hidden.shape[1]], [hidden.dtype], hidden.device)
    vocab_size = resolve_vocab_size(vocab_size, len(weight))
    targets, temperature = _checked_rows(targets, temperature, hidden, vocab_size)
    if max_kept_bytes < 0:
        raise ValueError(f"max_kept_bytes is {max_kept_bytes}; expected 0 or more")
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        max_kept_bytes = 0
    elif accumulate_main_grad and weight.requires_grad:
        main_grad_of(weight)
    return _TokenLogprobs.apply(hidden, weight, targets, temperature, vocab_size, accumulate_main_grad, max_kept_bytes)


def rank_logits(
    logits: Tensor, targets: Tensor, count: int, *, vocab_size: int | None = None, temperature: Tensor | None = None
) -> Ranking:
    """The logprobs of each row's target and of its `count` most likely tokens, from `logits` [rows, padded vocabulary].

    The other arguments, and the bits, are those of `token_logprobs`, but there is no gradient. A row that has no
    distribution gets NaN logprobs and tokens in range.
    """
    check_tensor("logits", logits, ["rows", "padded_vocab"], FLOATS)
    vocab_size = resolve_vocab_size(vocab_size, logits.shape[1])
    targets, temperature = _checked_rows(targets, temperature, logits, vocab_size)
    if type(count) is not int or not 0 <= count <= min(MAX_RANKS, vocab_size):
        raise ValueError(f"count is {count!r}; expected an integer from 0 to {min(MAX_RANKS, vocab_size)}")
    logits = unpadded(logits, vocab_size)
    maxima, masses, target_logits = _summaries(len(logits), vocab_size, logits.device)
    _summarize(logits, 0, targets, temperature, maxima, masses, target_logits)
    logprobs, top, log_mass = _normalize(maxima, masses, target_logits, targets, temperature)
    return Ranking(logprobs, *_rank(logits, count, temperature, maxima, top, log_mass))
