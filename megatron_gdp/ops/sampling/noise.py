"""Device functions that add the noise and find the best noisy token."""

import triton
import triton.language as tl

from ..arithmetic import device
from ..logprobs.rank import rank_key
from . import reference

BELOW_ONE = tl.constexpr(reference.BELOW_ONE)
PHILOX_ROUNDS = tl.constexpr(reference.PHILOX_ROUNDS)


@triton.jit
def random_bits(
    seed: tl.tensor, sample_index: tl.tensor, position: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """uint32 [TILE], for the tokens from tile * TILE on."""
    quads = (tile * (TILE // 4) + tl.arange(0, TILE // 4)).to(tl.uint32)
    zeros = tl.zeros_like(quads)
    a, b, c, d = tl.philox(
        seed, quads, zeros + position.to(tl.uint32), zeros + sample_index.to(tl.uint32), zeros, PHILOX_ROUNDS
    )
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE)
    return -device.log(-device.log1p(-uniform))


@triton.jit
def noisy_scores(logits: tl.tensor, top: tl.tensor, inverse: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (logits - top) * inverse + gumbel(bits)


@triton.jit
def best_candidate(scores: tl.tensor, tokens: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """The `rank_key` of the best allowed token."""
    scores = tl.where(allowed, scores, float("-inf"))
    best = tl.max(scores, 0)
    return rank_key(best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0))
