"""The checked entry points."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins, uses_kernels
from ..checks import HALF, check_tensor
from ..logprobs.checks import check_temperature, check_values, resolve_vocab_size, unpadded
from . import argmax, reference, stages
from .reference import Draw

_sample = Twins(stages.sample, reference.sample)
_pick = Twins(stages.pick, reference.pick)
_perturb = Twins(stages.perturb, reference.perturb)
_argmax = Twins(argmax.argmax, reference.argmax)


def _checked_logits(logits: Tensor, vocab_size: int | None) -> Tensor:
    check_tensor("logits", logits, ["rows", "padded_vocab"], HALF)
    return unpadded(logits, resolve_vocab_size(vocab_size, logits.shape[1]))


def _checked_draw(draw: Draw, logits: Tensor) -> Draw:
    rows, device = len(logits), logits.device
    check_temperature("temperature", draw.temperature, rows, device)
    dtypes = torch.int32, torch.float32, torch.float32, torch.int64, torch.int32, torch.int32
    for name, setting, dtype in zip(Draw._fields[1:], draw[1:], dtypes, strict=True):
        check_tensor(name, setting, [rows], [dtype], device)
    if not uses_kernels(logits):
        check_values("top_k", draw.top_k, draw.top_k >= 0, "a number of tokens, or 0 to keep all")
        for name, share in (("top_p", draw.top_p), ("min_p", draw.min_p)):
            check_values(name, share, (share >= 0) & (share <= 1), "a probability from 0 to 1")
    return Draw(*(setting.detach().contiguous() for setting in draw))


def sample(
    logits: Tensor,
    *,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    sample_indices: Tensor,
    positions: Tensor,
    min_p: Tensor | None = None,
    vocab_size: int | None = None,
    logprob_temperature: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw a token (int64) from each row of bf16 or fp16 `logits` [rows, padded vocabulary], with its fp32 logprob.

    Every setting is a tensor [rows] beside the logits, so one CUDA graph serves any mix of requests.

    temperature: fp32; 0 takes the largest logit, and the lowest id among equals.
    top_k: int32; keep exactly this many tokens, the lowest ids among equal logits. 0 keeps all.
    top_p: fp32; of those, keep the fewest that hold this share of their tempered probability. 1 keeps all.
    min_p: fp32; of those, keep the ones at least this many times as likely as the first. 0 or None keeps all.
    seeds (int64), sample_indices and positions (int32): with the token id, all that the noise depends on.
    vocab_size: columns from here on are never read.
    logprob_temperature: fp32. Logprobs ignore the filters, and have the bits of `token_logprobs` at this temperature.

    A setting out of range is an error on the CPU. On a GPU, which is not waited for, that row's logprob is NaN, as it
    is anywhere for a row that holds NaN or +inf, or only -inf. Tokens are always in range.
    """
    logits = _checked_logits(logits, vocab_size)
    min_p = logits.new_zeros(len(logits), dtype=torch.float32) if min_p is None else min_p
    draw = _checked_draw(Draw(temperature, top_k, top_p, min_p, seeds, sample_indices, positions), logits)
    if logprob_temperature is not None:
        check_temperature("logprob_temperature", logprob_temperature, len(logits), logits.device)
        logprob_temperature = logprob_temperature.detach().contiguous()
    return _sample(logits, *draw, logprob_temperature)


def pick(logits: Tensor, draw: Draw | None, vocab_size: int | None = None) -> Tensor:
    """The tokens of `sample`, without the softmax that its logprobs need. None is temperature 0, a plain argmax."""
    logits = _checked_logits(logits, vocab_size)
    return _argmax(logits) if draw is None else _pick(logits, _checked_draw(draw, logits))


def perturb(logits: Tensor, draw: Draw, vocab_size: int | None = None) -> Tensor:
    """fp32 [rows, vocab_size], whose argmax `pick` takes: tempered, with noise, and -inf where a filter drops."""
    logits = _checked_logits(logits, vocab_size)
    return _perturb(logits, _checked_draw(draw, logits))
