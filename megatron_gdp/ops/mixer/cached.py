"""The mixer core from a cache. One long prompt goes through in pieces, which overlap."""

import math
from functools import partial

import torch
from torch import Tensor

from .. import convolution
from ..arithmetic.launch import PROCESSORS
from ..batch import Batch
from ..convolution.layout import Weights
from ..gdp import twins as gdp
from ..gdp.layout import Geometry, Stream
from ..norm import gated_norm_forward
from ..segments import cut_piece
from .config import MixerCache
from .plan import Plan
from .relay import Relay

FEWEST_PIECES = 3
ROW_MULTIPLE = 16  # keeps a piece's tensors as aligned as the whole's


def piece_rows(rows: int, batch: Batch, shape: Geometry) -> int:
    """A sequence's scan takes a multiprocessor for each head, and leaves the others to the pieces before and after.

    More pieces hide more of that work, but each restarts the scan, and outside a graph costs the host its launches.
    """
    alone = batch.alone or len(batch.segments) == 1
    if not alone or 4 * shape.heads * shape.value_tiles > PROCESSORS or not batch.segments.is_cuda:
        return rows
    count = math.isqrt(rows // 256) if torch.cuda.is_current_stream_capturing() else rows // 8192
    return -(-rows // (count * ROW_MULTIPLE)) * ROW_MULTIPLE if count >= FEWEST_PIECES else rows


def continue_sequences(
    projected: Tensor, weights: Weights, norm_weight: Tensor, plan: Plan, batch: Batch, cache: MixerCache
) -> Tensor:
    """Steps run first: they bring each prefill to a chunk boundary."""
    shape, at, scale, norm = plan
    segments, max_step, rows, memory = batch.segments, batch.max_step, projected.shape[0], cache.memory
    kept = memory, None if weights.conv is None else cache.history
    stream = Stream.empty(rows, shape, projected.dtype, projected.device)
    out = projected.new_empty(rows, shape.heads, shape.value_dim)
    convolution.forward(segments, None, projected, weights, stream, *kept, max_step, shape, at, batch.paths)
    gdp.step(segments, stream.q, out, memory, max_step, shape, scale, batch.paths)
    values, gate = out.flatten(1), projected[:, : at.v]
    size = piece_rows(rows, batch, shape) if batch.has_prefill else rows
    if size >= rows:
        if batch.has_prefill:
            blocks = gdp.plan_blocks(segments, rows, max_step, shape)
            convolution.forward(segments, blocks, projected, weights, stream, *kept, max_step, shape, at)
            gdp.prefill(segments, blocks, stream, out, memory, max_step, shape, scale)
        return gated_norm_forward(values, gate, norm_weight, *norm)

    normed, done = torch.empty_like(values), 0
    with Relay(projected.device, -(-rows // size)) as relay:
        for first in range(0, rows, size):
            with relay.leg():
                piece = cut_piece(segments, first, first + size, max_step, shape.chunk_tokens)
                reach = slice(first, first + size + shape.chunk_tokens)
                stream = Stream.empty(len(out[reach]), shape, projected.dtype, projected.device)
                blocks = gdp.plan_blocks(piece, len(stream.q), 0, shape)
                relay.take("history")
                convolution.forward(piece, blocks, projected[reach], weights, stream, *kept, 0, shape, at)
                relay.give("history")
                # This leg's stream has finished the piece before last. Any sooner, its norm would hold up a scan.
                old = slice(done, done := max(first - size, 0))
                gated_norm_forward(values[old], gate[old], norm_weight, *norm, out=normed[old])
                gdp.prefill(piece, blocks, stream, out[reach], memory, 0, shape, scale, partial(relay.take, "state"))
                relay.give("state")
    gated_norm_forward(values[done:], gate[done:], norm_weight, *norm, out=normed[done:])
    return normed
