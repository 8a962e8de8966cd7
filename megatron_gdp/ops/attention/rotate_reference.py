"""The eager twins of what comes before attention: the heads' norm, their rotation, and writing the pages.

An angle is a 64-bit fraction of a turn, so that it is as exact at the millionth position as at the first.
"""

import math

import torch
from torch import Tensor

from ..arithmetic import eager
from ..checks import check_tensor
from ..partial_sums import sum_partials_reference
from ..paths.reference import finite_drafts, lineages
from ..segments.reference import Part, split
from .layout import PAGE_TOKENS, ROTATE_TOKENS, SPAN_TOKENS, AttentionShape, HeadNorm, Heads

RADIANS = 2 * math.pi / 2**32
# Taylor's series in the square of an angle of at most pi / 4, highest power first.
COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(4, -1, -1))
SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(4, -1, -1))


def rotary_steps(frequencies: Tensor) -> Tensor:
    """The `rotary` argument of attention, from the radians that each pair of channels turns by in a position."""
    check_tensor("frequencies", frequencies, ["pairs"], [torch.float32, torch.float64])
    if not ((frequencies >= 0) & (frequencies < math.pi)).all():
        raise ValueError(f"frequencies are {frequencies.tolist()}; expected radians from 0 to less than pi")
    return (frequencies.double() * (2**63 / math.pi)).long()


def _series(square: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    total = square * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * square + coefficient
    return total


def _turn(x: Tensor, positions: Tensor, steps: Tensor | None, direction: float) -> Tensor:
    if steps is None:
        return x
    phase = (positions[:, None, None, None] * steps + 2**61) >> 32
    angle = ((phase & (2**30 - 1)) - 2**29).float() * RADIANS
    near, far = _series(angle * angle, COSINE), _series(angle * angle, SINE) * angle
    odd, beyond = (phase & 2**30) != 0, phase < 0
    cosine = torch.where(odd, far, near) * torch.where(odd != beyond, -1.0, 1.0)
    sine = torch.where(odd, near, far) * torch.where(beyond, -direction, direction)
    a, b, rest = x.split([len(steps), len(steps), x.shape[-1] - 2 * len(steps)], -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], -1)


def _mean(x: Tensor) -> Tensor:
    return eager.row_sum(x)[..., None] * (1 / x.shape[-1])


def _gain(norm: HeadNorm, index: int) -> Tensor:
    weight = (norm.q_weight, norm.k_weight)[index].float()
    return weight + 1.0 if norm.zero_centered else weight


def key_rows(part: Part, pages: Tensor | None, first: int = 0) -> Tensor | slice:
    """Where the keys of a sequence lie, from position `first` to the end of `part`."""
    if pages is None:
        return slice(part.start + first, part.start + part.tokens)
    positions = torch.arange(first, part.position + part.tokens, device=pages.device)
    return pages[part.slot, positions // PAGE_TOKENS].long() * PAGE_TOKENS + positions % PAGE_TOKENS


def rotate(
    segments: Tensor,
    spans: Tensor | None,
    heads: Heads,
    into: Heads,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    pages: Tensor | None,
    max_step: int,
    shape: AttentionShape,
    paths: Tensor | None = None,
) -> None:
    """Write `into` for the prefills, or without `spans` for the steps. What would not change is not written."""
    for segment, part in enumerate(split(segments, max_step, 1)[spans is not None]):
        if part.slot < 0 or not part.tokens:
            continue
        rows, keys = slice(part.start, part.start + part.tokens), key_rows(part, pages, part.position)
        positions = part.position + torch.arange(part.tokens, device=segments.device)
        drafted = positions >= part.position + part.confirmed
        if paths is not None:
            positions = positions.new_tensor([part.position + len(line) - 1 for line in lineages(part, paths[segment])])
        for index, (source, target, at) in enumerate([(heads.q, into.q, rows), (heads.k, into.k, keys)]):
            if index or rotary is not None or norm is not None:
                x = source[rows].float()
                if norm is not None:
                    x = x * eager.rsqrt(_mean(x * x) + norm.eps) * _gain(norm, index)
                target[at] = _turn(x, positions, rotary, 1.0).to(target.dtype)
        if pages is not None:
            into.v[keys] = finite_drafts(heads.v[rows], drafted)


def rotate_backward(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    upstream: Heads,
    grads: Heads,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    shape: AttentionShape,
) -> Tensor | None:
    """Write the q and k of `grads`, and return the gradients of the norms' weights, [2, D]."""
    parts = split(segments, 0, 1)[1]
    partials = heads.q.new_zeros(len(spans) * SPAN_TOKENS, shape.groups, 2, shape.head_dim, dtype=torch.float32)
    for segment, part in enumerate(parts):
        rows, positions = slice(part.start, part.start + part.tokens), torch.arange(part.tokens, device=spans.device)
        own = partials[(part.start // SPAN_TOKENS + segment) * SPAN_TOKENS :][: part.tokens]
        for index, (x, dy, dx) in enumerate([(heads.q, upstream.q, grads.q), (heads.k, upstream.k, grads.k)]):
            x, dy = x[rows].float(), _turn(dy[rows].float(), positions, rotary, -1.0)
            if norm is not None:
                scale = eager.rsqrt(_mean(x * x) + norm.eps)
                normed = x * scale
                for product in (dy * normed).unbind(2):
                    own[:, :, index] += product
                dy = dy * _gain(norm, index)
                dy = (dy - normed * _mean(dy * normed)) * scale
            dx[rows] = dy
    if norm is None:
        return None
    tiles = eager.column_sum(partials.view(-1, ROTATE_TOKENS, shape.groups * 2 * shape.head_dim))
    return sum_partials_reference(tiles.view(-1, 2 * shape.head_dim), norm.q_weight.dtype).view(2, -1)
