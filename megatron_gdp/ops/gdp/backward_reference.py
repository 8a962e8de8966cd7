"""The backward in eager PyTorch: the specification of the backward kernels, and the CPU back end.

A reverse scan gives the gradient of each row's update and of the state at each block's end. With those and the
forward's residuals the layer is plain linear attention, so every block finds its other gradients on its own: from the
pairs of rows inside it, and from the states at its two ends.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic.eager import dot
from ..segments.reference import split
from .layout import BLOCK_ROWS, VALUE_TILE, Geometry, Saved, Stream
from .reference import Chunks, Mixing, advance, fade, mix, product, running_decay, token_of_row


def reverse_scan(stream: Stream, mixing: Mixing, out_grad: Tensor, state_grad: Tensor, chunks: Chunks) -> Saved:
    """The gradients of the blocks' end states and of the updates. `state_grad` goes from final to initial in place."""
    shape, dtype = chunks.shape, out_grad.dtype
    grads = Saved(
        out_grad.new_empty(len(out_grad) // shape.block_chunks, *state_grad.shape[1:]), torch.empty_like(stream.v)
    )
    for n, (active, chunk) in reversed(list(enumerate(chunks.rounds()))):
        keys, mixed, after, outs = stream.k[chunk], mixing.select(chunk), state_grad[active], out_grad[chunk].mT
        rounded = after.to(dtype)
        direct = dot(outs, mixed.scores, dot(rounded, keys.mT) * mixed.read)
        updates = product((direct.to(dtype),), mixed.solve)
        before = dot((outs.float() * mixed.token_fade).to(dtype), stream.q[chunk], after * mixed.total_fade)
        state_grad[active] = advance(before, updates * mixed.write, keys, shape.precise)
        grads.residuals[chunk] = updates.to(dtype).mT
        if (n + 1) % shape.block_chunks == 0:
            grads.states[chunk // shape.block_chunks] = rounded
    return grads


class Blocks:
    """The inputs with each block's chunks joined, and the masks that say which decays lie between two places."""

    def __init__(self, stream: Stream, beta: Tensor, out_grad: Tensor, shape: Geometry) -> None:
        self.shape, device = shape, beta.device
        self.q, self.k, self.beta, self.out_grad = map(self.join, (stream.q, stream.k, beta, out_grad))
        token = torch.arange(shape.block_tokens, device=device)
        row_token = (token[:: shape.chunk_tokens, None] + token_of_row(shape, device)).flatten()
        self.token_decay = running_decay(self.join(stream.g))
        self.row_decay = self.token_decay[..., row_token]
        self.row_before = row_token[:, None] < token
        self.row_visible = row_token[:, None] <= token
        self.token_not_before = (token[:, None] >= token).bfloat16()

    def join(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.shape.block_chunks)).movedim(1, 3).flatten(3, 4)

    def cut(self, x: Tensor) -> Tensor:
        return x.unflatten(3, (self.shape.block_chunks, -1)).movedim(3, 1).flatten(0, 1)


def add_rows(x: Tensor, total: Tensor | None = None) -> Tensor:
    return dot(x.new_ones(1, x.shape[-2], dtype=torch.bfloat16), x.bfloat16(), total)[..., 0, :]


def pair_gradients(block: Blocks, residuals: Tensor, updates: Tensor, scale: float) -> Stream:
    """What pairs of rows inside a block contribute. For q and k, the gradients of k.q and k.k."""
    dtype, beta = block.k.dtype, block.beta
    agreement = dot(updates, residuals.mT)
    links = agreement * fade(block.row_decay[..., :, None] - block.row_decay[..., None, :])
    links = (links * -(beta[..., :, None] * beta[..., None, :])).tril(-1)
    scores = dot(residuals, block.out_grad.mT) * fade(block.token_decay[..., None, :] - block.row_decay[..., :, None])
    scores = torch.where(block.row_visible, scores * (beta * scale)[..., None], 0.0)
    # A token's decay acts on each pair that straddles it. Summing just those leaves nothing to cancel.
    by_reader = dot((links * dot(block.k, block.k.mT)).bfloat16(), block.row_before.bfloat16())
    by_writer = dot((scores * dot(block.k, block.q.mT)).bfloat16(), block.token_not_before)
    link_sum, score_sum = torch.zeros_like(links[:, :, :1]), torch.zeros_like(scores[:, :, :1])
    for head in range(block.shape.group_heads):
        link_sum, score_sum = link_sum + links[:, :, head, None], score_sum + scores[:, :, head, None]
    return Stream(
        score_sum.to(dtype),
        link_sum.to(dtype),
        updates.float() * beta[..., None],
        add_rows(torch.where(block.row_before, by_writer, by_reader)),
        agreement.diagonal(dim1=-2, dim2=-1),
    )


def state_gradients(block: Blocks, saved: Saved, grads: Saved, pairs: Stream, scale: float) -> Stream:
    """Add what the states at the block's ends contribute."""
    dtype, total = block.k.dtype, block.token_decay[..., -1:]
    reads = grads.residuals.float() * -(fade(block.row_decay) * block.beta)[..., None]
    writes = saved.residuals.float() * (fade(total - block.row_decay) * block.beta)[..., None]
    asks = block.out_grad.float() * (fade(block.token_decay) * scale)[..., None]
    tiles = list(
        zip(
            *(x.split(VALUE_TILE, -1) for x in (reads, writes, asks)),
            *(x.split(VALUE_TILE, -2) for x in (saved.states, grads.states)),
            strict=True,
        )
    )
    q_grad, k_grad, g_grad = None, None, pairs.g
    for head in range(block.shape.group_heads):
        for read, write, ask, state, state_grad in ([x[:, :, head, None] for x in tile] for tile in tiles):
            k_grad = dot(write.to(dtype), state_grad, dot(read.to(dtype), state, k_grad))
            q_grad = dot(state.mT, ask.mT.to(dtype), q_grad)
    q_grad = dot(block.k.mT, pairs.q, q_grad)
    k_grad = dot(pairs.q, block.q, dot(pairs.k.mT, block.k, dot(pairs.k, block.k, k_grad)))
    for read, write, ask, state, state_grad in tiles:
        ones = read.new_ones(read.shape[-1], 1, dtype=torch.bfloat16)
        by_reader = dot((read * dot(block.k, state.mT)).bfloat16(), ones)
        by_writer = dot((write * dot(block.k, state_grad.mT)).bfloat16(), ones)
        carried = dot(state[..., None, :], state_grad[..., None])[..., 0] * fade(total)[..., None]
        by_channel = dot((ask.mT * dot(state, block.q.mT)).bfloat16(), block.token_not_before, carried)
        by_channel = F.pad(by_channel, (0, 0, 0, BLOCK_ROWS - read.shape[-1]))
        g_grad = add_rows(torch.where(block.row_before, by_writer, by_reader) + by_channel, g_grad[..., None, :])
    return pairs._replace(q=q_grad.mT, k=k_grad, g=g_grad)


def backward(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    saved: Saved,
    out_grad: Tensor,
    final_grad: Tensor | None,
    shape: Geometry,
    scale: float,
    initial: bool,
) -> tuple[Stream, Tensor | None]:
    """The gradients of the stream and, if asked, of the initial states."""
    chunks = Chunks(split(segments, 0, shape.chunk_tokens)[1], shape, out_grad.device)
    result = Stream.empty(len(out_grad), shape, out_grad.dtype, out_grad.device)
    stream, out_grad = chunks.gather_stream(stream), chunks.gather(out_grad, by_row=False)
    if final_grad is None:
        final_grad = stream.g.new_zeros(len(segments), shape.heads, shape.value_dim, shape.key_dim)
    state_grad = final_grad.unflatten(1, (shape.groups, -1)).clone()
    mixing, beta = mix(stream, chunks, scale, backward=True)
    grads = reverse_scan(stream, mixing, out_grad, state_grad, chunks)
    block = Blocks(stream, beta, out_grad, shape)
    saved, grads = (Saved(x.states, block.join(x.residuals)) for x in (saved, grads))
    pairs = pair_gradients(block, saved.residuals, grads.residuals, scale)
    joined = state_gradients(block, saved, grads, pairs, scale)
    for grad, out, by_row in zip(joined, result, (False, True, True, False, True), strict=True):
        chunks.scatter(block.cut(grad), out, by_row)
    return result, state_grad.flatten(1, 2) if initial else None
