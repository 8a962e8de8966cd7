"""The gated delta product as it is defined, token by token: in float64, the yardstick for rounding errors."""

import torch
from torch import Tensor


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, m: int
) -> tuple[Tensor, Tensor]:
    """The output and the final state, in the shapes of `gated_delta_product`."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outs = []
    for t in range(q.shape[1]):
        state = state * g[:, t].exp()[..., None, None]
        for r in range(t * m, t * m + m):
            key = k[:, r, :, :, None]
            state = state + key * (beta[:, r, :, None] * (v[:, r] - (state * key).sum(2)))[:, :, None]
        outs.append((state * q[:, t, :, :, None]).sum(2) * q.shape[-1] ** -0.5)
    return torch.stack(outs, 1), state
