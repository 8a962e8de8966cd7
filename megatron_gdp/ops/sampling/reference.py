"""The definition of sampling, in eager code.

Tokens are ranked by logit, and equal logits by lowest id. Top-k keeps exactly the first k. Top-p then keeps the
shortest run of those whose mass reaches ceil(p * their total), and at least one; a token's mass is the integer
part of 2**32 * exp((logit - largest logit) / temperature). Min-p then drops the tokens for which
(logit - largest logit) / temperature is below log(min_p). Of the kept tokens, the one for which that plus the noise is
highest is drawn, the lowest id among equals.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..arithmetic import eager
from ..logprobs import reference as softmax

MASS_UNIT = 2.0**32
BELOW_ONE = 1 - 2.0**-24
WORD = 0xFFFFFFFF
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(seeds: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Philox4x32-10 of the counter (a, b, c, d): four 32-bit words on a new last axis. All are held in int64."""
    low_key, high_key = seeds, seeds >> 32
    for _ in range(PHILOX_ROUNDS):
        first, second = (a & WORD) * PHILOX_MULTIPLIERS[0], (c & WORD) * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ low_key, second, (first >> 32) ^ d ^ high_key, first
        low_key, high_key = low_key + PHILOX_KEY_STEPS[0], high_key + PHILOX_KEY_STEPS[1]
    return torch.stack((a, b, c, d), -1) & WORD


def random_bits(seeds: Tensor, sample_indices: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size]: token t gets word t % 4 of the counter (t // 4, position, sample index, 0)."""
    quads = torch.arange(-(-vocab_size // 4), device=seeds.device)
    counter = quads, positions.long()[:, None], sample_indices.long()[:, None], torch.zeros_like(quads)
    return philox(seeds[:, None], *counter).flatten(1)[:, :vocab_size]


def gumbel(bits: Tensor) -> Tensor:
    """Noise from -2.9 to 22.9. Small `bits`, which fp32 holds exactly, make the upper tail that rare tokens win by."""
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=BELOW_ONE)
    return -eager.log(-eager.log1p(-uniform))


def kept_tokens(logits: Tensor, top: Tensor, inverse: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """bool [rows, vocab_size], for fp32 logits; the other arguments are [rows, 1]."""
    ranked, tokens = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    kept = (torch.arange(logits.shape[1], device=logits.device) < top_k) | (top_k == 0)
    masses = (softmax.relative_weight(ranked, top, inverse) * MASS_UNIT).long() * kept
    running = masses.cumsum(1)
    goal = (top_p.double() * running[:, -1:].double()).ceil().long().clamp(min=1)
    kept &= (running - masses < goal) | (top_p == 1)
    return torch.empty_like(kept).scatter_(1, tokens, kept)


class Draw(NamedTuple):
    """The settings of `sample` that decide each row's token."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    sample_indices: Tensor
    positions: Tensor


def _valid(logits: Tensor, draw: Draw) -> Tensor:
    shares = (draw.top_p >= 0) & (draw.top_p <= 1) & (draw.min_p >= 0) & (draw.min_p <= 1)
    return (softmax.inverse_temperature(draw.temperature, logits) > 0) & (draw.top_k >= 0) & shares


def perturb(logits: Tensor, draw: Draw) -> Tensor:
    """The fp32 scores whose argmax is drawn. A row with bad settings or no distribution keeps its logits."""
    temperature, top_k, top_p, min_p, seeds, sample_indices, positions = draw
    logits = softmax.ordered(logits)
    top, inverse = logits.amax(1) + 0.0, softmax.inverse_temperature(temperature, logits)
    noisy = _valid(logits, draw) & (temperature > 0) & top.isfinite()
    scores = logits.clone()
    if noisy.any():
        noise = gumbel(random_bits(seeds[noisy], sample_indices[noisy], positions[noisy], logits.shape[1]))
        tempered = (logits[noisy] - top[noisy, None]) * inverse[noisy, None]
        scores[noisy] = torch.where(tempered >= eager.log(min_p[noisy, None]), tempered + noise, -math.inf)
    filtered = noisy & ((top_k > 0) | (top_p < 1))
    if filtered.any():
        kept = kept_tokens(logits[filtered], *(values[filtered, None] for values in (top, inverse, top_k, top_p)))
        scores[filtered] = torch.where(kept, scores[filtered], -math.inf)
    return scores


def argmax(logits: Tensor) -> Tensor:
    return softmax.ordered(logits).argmax(1)


def pick(logits: Tensor, draw: Draw) -> Tensor:
    return perturb(logits, draw).argmax(1)


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    sample_indices: Tensor,
    positions: Tensor,
    logprob_temperature: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs, for unpadded logits."""
    draw = Draw(temperature, top_k, top_p, min_p, seeds, sample_indices, positions)
    tokens, logits = pick(logits, draw), softmax.ordered(logits)
    inverse = softmax.inverse_temperature(logprob_temperature, logits)
    top, log_mass = softmax.merge_blocks(*softmax.summarize_blocks(logits, inverse), inverse)
    logprobs = softmax.logprob(logits.gather(1, tokens[:, None])[:, 0], top, log_mass, inverse)
    return tokens, torch.where(_valid(logits, draw) & ~logprobs.isnan(), logprobs, math.nan)
