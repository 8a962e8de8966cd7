"""The checked entry point."""

import torch
from torch import Tensor

from ..arithmetic.backend import Twins, uses_kernels
from ..checks import HALF, check_tensor
from ..logprobs.checks import check_temperature, check_values, resolve_vocab_size, unpadded
from . import reference, stages

_sample = Twins(stages.sample, reference.sample)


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
    check_tensor("logits", logits, ["rows", "padded_vocab"], HALF)
    rows, device = len(logits), logits.device
    vocab_size = resolve_vocab_size(vocab_size, logits.shape[1])
    check_temperature("temperature", temperature, rows, device)
    check_tensor("top_k", top_k, [rows], [torch.int32], device)
    check_tensor("top_p", top_p, [rows], [torch.float32], device)
    min_p = torch.zeros_like(top_p) if min_p is None else min_p
    check_tensor("min_p", min_p, [rows], [torch.float32], device)
    check_tensor("seeds", seeds, [rows], [torch.int64], device)
    check_tensor("sample_indices", sample_indices, [rows], [torch.int32], device)
    check_tensor("positions", positions, [rows], [torch.int32], device)
    if logprob_temperature is not None:
        check_temperature("logprob_temperature", logprob_temperature, rows, device)
        logprob_temperature = logprob_temperature.detach().contiguous()
    if not uses_kernels(logits):
        check_values("top_k", top_k, top_k >= 0, "a number of tokens, or 0 to keep all")
        for name, share in (("top_p", top_p), ("min_p", min_p)):
            check_values(name, share, (share >= 0) & (share <= 1), "a probability from 0 to 1")
    return _sample(
        unpadded(logits, vocab_size),
        temperature.detach().contiguous(),
        top_k.contiguous(),
        top_p.detach().contiguous(),
        min_p.detach().contiguous(),
        seeds.contiguous(),
        sample_indices.contiguous(),
        positions.contiguous(),
        logprob_temperature,
    )
