"""The eager twins of the hyper-connections' backward kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic import eager
from .layout import DOT_LANES, GATE_EPS, Mixing, padded_logits
from .reference import in_turn, lane_sum, scaled_logits, sinkhorn_steps, softmax, weighted_sum


def overlaps_reference(
    streams: Tensor, vector: Tensor, others: Tensor | None, mix: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of gates: each streams_j · vector, and then, if there are others, each others_i · streams_j.

    With `mix`, also Σ_j post_j streams_j.
    """
    left = vector[:, None] if others is None else torch.cat([vector[:, None], others], 1)
    overlaps = lane_sum(left.float()[:, :, None] * streams[:, None], DOT_LANES).flatten(1)
    return overlaps, None if mix is None else weighted_sum(streams, mix[:, : streams.shape[1]]).to(streams.dtype)


def _centered(gradient: Tensor, result: Tensor) -> Tensor:
    return gradient - eager.row_sum(gradient * result)[..., None]


def _sinkhorn_gradient(logits: Tensor, gradient: Tensor, iterations: int) -> Tensor:
    weights = softmax(logits)
    for result, factor in reversed(sinkhorn_steps(weights, iterations)):
        gradient = _centered(gradient.mT, result) * factor
    return _centered(gradient.mT, weights) * weights


def gates_backward_reference(
    logits: Tensor, dpre: Tensor, dmix: Tensor | None, mixing: Mixing, iterations: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Per row: the gradient of W x, padded and in `dtype`; factors; and the terms of bias's and scales' gradients."""
    count, (size, length) = dpre.shape[1], mixing.weight.shape
    scaled = scaled_logits(logits, mixing, count)
    pre = eager.sigmoid(scaled[0])
    gradients = [dpre * (pre * (1.0 - pre))]
    if dmix is not None:
        post, square = eager.sigmoid(scaled[1]), (count, count)
        dmatrix = _sinkhorn_gradient(scaled[2].unflatten(1, square), dmix[:, count:].unflatten(1, square), iterations)
        gradients += [dmix[:, :count] * 2.0 * (post * (1.0 - post)), dmatrix.flatten(1)]
    *values, inverse_rms = logits.split([*(gradient.shape[1] for gradient in gradients), 1], 1)
    dscales = [eager.row_sum(gradient * value)[:, None] for gradient, value in zip(gradients, values, strict=True)]
    dlogits = torch.cat([gradient * scale for gradient, scale in zip(gradients, mixing.scales, strict=True)], 1)
    along = in_turn(dscale * scale for dscale, scale in zip(dscales, mixing.scales, strict=True)) + 0.0
    factors = torch.cat([pre + GATE_EPS, along * inverse_rms * inverse_rms * (1.0 / length)], 1)
    dproducts = F.pad(dlogits * inverse_rms, (0, padded_logits(size) - size)).to(dtype)
    return dproducts, factors, torch.cat(gradients + dscales, 1)


def streams_backward_reference(
    streams: Tensor,
    dcollapsed: Tensor,
    dproducts: Tensor,
    factors: Tensor,
    weight: Tensor,
    dnext: Tensor | None,
    mix: Tensor | None,
) -> Tensor:
    """The streams' whole gradient: through the logits, through the collapse and, from `dnext`, through C."""
    count = streams.shape[1]
    weights = F.pad(weight, (0, 0, 0, dproducts.shape[1] - len(weight))).to(streams.dtype)
    gradient = factors[:, :count, None] * dcollapsed[:, None] - factors[:, count:, None] * streams
    if dnext is not None and mix is not None:
        gradient += weighted_sum(dnext[:, None], mix[:, count:].unflatten(1, (count, count)))
    return eager.dot(dproducts, weights, gradient.flatten(1)).view(streams.shape).to(streams.dtype)
