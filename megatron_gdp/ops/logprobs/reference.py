"""The output head's softmax, in eager code.

With c = 1 / temperature, each block of BLOCK absolute token ids is summarised by its largest logit m and by its mass,
the sum of exp(c * (x - m)). Blocks are merged by rescaling their masses to the row's largest logit. Both sums are taken
in fixed point, so no order of summation, register layout or sharding at block boundaries can change a bit.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic import eager

BLOCK = 128  # Megatron pads each rank's share of the vocabulary to a multiple of this
IGNORED_TARGET = -100
LOWEST_TEMPERATURE = 2.0**-100  # keeps 1 / temperature finite
ONE_BITS = 0x3F800000
BLOCK_UNIT = 2.0**23  # a block's largest logit has this mass
MERGE_GAIN = 2.0**16  # fraction bits gained when blocks are merged in int64


def inverse_temperature(temperature: Tensor | None, like: Tensor) -> Tensor:
    """One value for each row of `like`. None and 0 count as 1; a negative or non-finite temperature gives NaN."""
    ones = like.new_ones(len(like), dtype=torch.float32)
    if temperature is None:
        return ones
    inverse = ones / torch.where(temperature == 0, 1.0, temperature).clamp(min=LOWEST_TEMPERATURE)
    return torch.where((temperature >= 0) & (temperature < math.inf), inverse, math.nan)


def ordered(logits: Tensor) -> Tensor:
    """fp32 logits in which NaN has become +inf, so that it survives every maximum."""
    return torch.where(logits.isnan(), math.inf, logits.float())


def relative_weight(logits: Tensor, top: Tensor, inverse: Tensor) -> Tensor:
    return eager.exp2((logits - top) * (inverse * eager.LOG2_E))


def summarize_blocks(logits: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, n] -> the maxima and masses [rows, blocks]. A block whose maximum is not finite has no mass."""
    blocks = F.pad(ordered(logits), (0, -logits.shape[1] % BLOCK), value=-math.inf).unflatten(1, (-1, BLOCK))
    maxima = blocks.amax(2) + 0.0
    weights = relative_weight(blocks, maxima[:, :, None], inverse[:, None, None])
    masses = ((weights + 1.0).view(torch.int32) - ONE_BITS).sum(2)
    return maxima, torch.where(maxima.isfinite() & (inverse[:, None] > 0), masses.float(), 0.0)


def merge_blocks(maxima: Tensor, masses: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit and the log of its mass, which is NaN for a row that has no distribution."""
    top = maxima.amax(1)
    rescaled = torch.where(masses > 0, masses * relative_weight(maxima, top[:, None], inverse[:, None]), 0.0)
    total = (rescaled * MERGE_GAIN).long().sum(1)
    return top, torch.where(total > 0, eager.log(total.float() * (1 / (BLOCK_UNIT * MERGE_GAIN))), math.nan)


def logprob(logits: Tensor, top: Tensor, log_mass: Tensor, inverse: Tensor) -> Tensor:
    return (logits - top) * inverse - log_mass


def summarize(
    logits: Tensor,
    first_token: int,
    targets: Tensor,
    temperature: Tensor | None,
    maxima: Tensor,
    masses: Tensor,
    target_logits: Tensor,
) -> None:
    """Record the blocks of `logits` [rows, n], whose column 0 is `first_token`, and the targets that lie in them."""
    width = logits.shape[1]
    blocks = slice(first_token // BLOCK, math.ceil((first_token + width) / BLOCK))
    maxima[:, blocks], masses[:, blocks] = summarize_blocks(logits, inverse_temperature(temperature, logits))
    columns = targets.long() - first_token
    found = logits.gather(1, columns.clamp(0, width - 1)[:, None])[:, 0].float()
    target_logits.copy_(torch.where((columns >= 0) & (columns < width), found, target_logits))


def normalize(
    maxima: Tensor, masses: Tensor, target_logits: Tensor, targets: Tensor, temperature: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' logprobs, and each row's largest logit and log mass. A NaN target logit spoils both."""
    inverse = inverse_temperature(temperature, maxima)
    top, log_mass = merge_blocks(maxima, masses, inverse)
    log_mass = torch.where(target_logits.isnan(), math.nan, log_mass)
    logprobs = logprob(target_logits, top, log_mass, inverse)
    logprobs = torch.where(logprobs.isnan(), math.nan, logprobs)
    return torch.where(targets == IGNORED_TARGET, 0.0, logprobs), top, log_mass


def rank(
    logits: Tensor, count: int, temperature: Tensor | None, maxima: Tensor, top: Tensor, log_mass: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's `count` most likely tokens, the lowest id first among equals, and their logprobs."""
    logits = ordered(logits if count else logits[:, :0])
    tokens = (logits + 0.0).argsort(dim=1, descending=True, stable=True)[:, :count]
    inverse = inverse_temperature(temperature, logits)
    logprobs = logprob(logits.gather(1, tokens), top[:, None], log_mass[:, None], inverse[:, None])
    return tokens.int(), torch.where(logprobs.isnan(), math.nan, logprobs)


def differentiate(
    logits: Tensor,
    first_token: int,
    targets: Tensor,
    temperature: Tensor | None,
    top: Tensor,
    log_mass: Tensor,
    upstream: Tensor,
) -> None:
    """Overwrite `logits` [rows, n], whose column 0 is `first_token`, with their gradient."""
    inverse = inverse_temperature(temperature, logits)[:, None]
    probabilities = eager.exp(logprob(logits.float(), top[:, None], log_mass[:, None], inverse))
    tokens = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
    gradient = ((tokens == targets[:, None]).float() - probabilities) * (upstream[:, None] * inverse)
    logits.copy_(gradient.masked_fill_(targets[:, None] == IGNORED_TARGET, 0.0))
