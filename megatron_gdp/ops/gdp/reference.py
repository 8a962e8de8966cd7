"""The chunk arithmetic in eager PyTorch: the specification of the forward and step kernels, and the CPU back end.

With S the [V, K] state at a chunk's start, gamma the running log decay and i, j rows of the expanded stream:

    L = strictly_lower(exp(gamma_i - gamma_j) * k_i.k_j)
    residuals = (I + L diag(beta))^-1 (v - exp(gamma) * S k)          row i's v - S_i k, just before its update
    o_t = exp(gamma_t) * S q_t + sum over j in tokens <= t of exp(gamma_t - gamma_j) * q_t.k_j * beta_j * residual_j
    S' = exp(gamma_end) * S + sum over j of exp(gamma_end - gamma_j) * beta_j * residual_j (x) k_j
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arithmetic import eager
from ..arithmetic.eager import dot
from ..paths.reference import unfold
from ..segments.reference import Part, split
from .layout import DECAY_FRACTION_BITS, DECAY_LIMIT, ROUNDED_KEY_SLACK, Geometry, Memory, Saved, Stream


class Chunks:
    """Cuts parts of a pack into zero-padded chunks, in whole blocks. Heads become two axes: group, head in group."""

    def __init__(self, parts: Sequence[Part], shape: Geometry, device: torch.device) -> None:
        self.shape = shape
        size = shape.chunk_tokens
        lengths = [-(-part.tokens // shape.block_tokens) * shape.block_chunks for part in parts]
        table = [
            (part.start + chunk * size, min(size, max(0, part.tokens - chunk * size)))
            for part, length in zip(parts, lengths, strict=True)
            for chunk in range(length)
        ]
        first, count = torch.tensor(table, dtype=torch.int64, device=device).view(-1, 2, 1).unbind(1)
        token, row = torch.arange(size, device=device), torch.arange(shape.chunk_rows, device=device)
        self.tokens, self.live_tokens = first + token, token < count
        self.rows, self.live_rows = first * shape.householder + row, row < count * shape.householder
        self.lengths = torch.tensor(lengths, dtype=torch.int64, device=device)

    def rounds(self) -> list[tuple[Tensor, Tensor]]:
        """For each n, the parts that have an n-th chunk and those chunks."""
        first = self.lengths.cumsum(0) - self.lengths
        having = [(self.lengths > n).nonzero()[:, 0] for n in range(max(self.lengths.tolist(), default=0))]
        return [(parts, first[parts] + n) for n, parts in enumerate(having)]

    def gather(self, x: Tensor, by_row: bool) -> Tensor:
        """[tokens or rows, heads or groups, ...] -> [chunks, G, heads in group or 1, tokens or rows, ...]"""
        index, live = (self.rows, self.live_rows) if by_row else (self.tokens, self.live_tokens)
        padded = x.new_zeros(*live.shape, *x.shape[1:])
        padded[live] = x[index[live]]
        return padded.unflatten(2, (self.shape.groups, -1)).movedim(1, 3)

    def gather_stream(self, stream: Stream) -> Stream:
        return Stream(*map(self.gather, stream, (False, True, True, False, True)))

    def scatter(self, x: Tensor, out: Tensor, by_row: bool) -> None:
        index, live = (self.rows, self.live_rows) if by_row else (self.tokens, self.live_tokens)
        out[index[live]] = x.movedim(3, 1).flatten(2, 3)[live].to(out.dtype)


class Mixing(NamedTuple):
    """All of a chunk that does not depend on the state."""

    solve: tuple[Tensor, ...]
    scores: Tensor
    read: Tensor  # multiplies what the keys read from the state
    write: Tensor  # multiplies what they write to it
    token_fade: Tensor
    total_fade: Tensor

    def select(self, chunks: Tensor) -> "Mixing":
        return Mixing(tuple(term[chunks] for term in self.solve), *(x[chunks] for x in self[1:]))


def running_decay(g: Tensor) -> Tensor:
    """Running log2 decay in fixed point, whose sums are exact in any order."""
    limited = (g * eager.LOG2_E).nan_to_num(0.0).clamp(-DECAY_LIMIT, DECAY_LIMIT)
    return (limited * 2.0**DECAY_FRACTION_BITS).long().cumsum(-1)


def fade(decay: Tensor) -> Tensor:
    return eager.exp2(decay.float() * 2.0**-DECAY_FRACTION_BITS)


def token_of_row(shape: Geometry, device: torch.device) -> Tensor:
    return (torch.arange(shape.chunk_rows, device=device) // shape.householder).clamp(max=shape.chunk_tokens - 1)


def terms(x: Tensor, dtype: torch.dtype, precise: bool) -> tuple[Tensor, ...]:
    """x as one 16-bit term, or as two, the small one first."""
    high = x.to(dtype)
    return ((x - high.float()).to(dtype), high) if precise else (high,)


def product(a: tuple[Tensor, ...], b: tuple[Tensor, ...], total: Tensor | None = None) -> Tensor:
    if len(a) == 2:
        total = dot(a[0], b[-1], total)
    if len(b) == 2:
        total = dot(a[-1], b[0], total)
    return dot(a[-1], b[-1], total)


def invert(lower: Tensor, live: Tensor, precise: bool) -> Tensor:
    """(I + lower)^-1 on the live rows by block doubling; repeated squaring would explode on repeated keys."""
    size = lower.shape[-1]
    index = torch.arange(size, device=lower.device)
    apart = index[:, None] ^ index
    inverse = torch.where(apart == 0, live[..., None].float(), torch.where(apart == 1, -lower, 0.0))
    for level in range(1, size.bit_length() - 1):
        blocks = terms(inverse, torch.float16, precise)
        corner = terms(torch.where(apart >> level == 1, -lower, 0.0), torch.float16, precise)
        inverse = product(terms(product(blocks, corner), torch.float16, precise), blocks, inverse)
    return inverse


def strength(stream: Stream, key_products: Tensor, shape: Geometry) -> Tensor:
    """beta, lowered where the rounding of a unit key alone would make its update expand the state."""
    beta = torch.where(stream.g.isnan()[..., token_of_row(shape, stream.g.device)], torch.nan, stream.beta)
    if not shape.precise:
        return beta
    length = key_products.diagonal(dim1=-2, dim2=-1)
    gain = beta * length
    return torch.where(
        (gain > 2.0) & (gain <= 2.0 + 2.0 * ROUNDED_KEY_SLACK), torch.full_like(length, 2) / length, beta
    )


def mix(stream: Stream, chunks: Chunks, scale: float, backward: bool = False) -> tuple[Mixing, Tensor]:
    """The mixing of every chunk, and the beta that it used. The backward has beta on the other side of L."""
    shape, dtype, device = chunks.shape, stream.k.dtype, stream.k.device
    row_token = token_of_row(shape, device)
    token_decay = running_decay(stream.g)
    row_decay, total = token_decay[..., row_token], token_decay[..., -1:]
    key_products = dot(stream.k, stream.k.mT)
    beta = strength(stream, key_products, shape)
    row_fade, tail_fade = fade(row_decay), fade(total - row_decay)
    links = key_products * fade(row_decay[..., :, None] - row_decay[..., None, :])
    scores = dot(stream.q, stream.k.mT) * fade(token_decay[..., :, None] - row_decay[..., None, :])
    if backward:
        links, scores, read, write = links * beta[..., :, None], scores * scale, tail_fade, -(row_fade * beta)
    else:
        links, scores = links * beta[..., None, :], scores * (beta * scale)[..., None, :]
        read, write = row_fade, tail_fade * beta
    visible = row_token <= torch.arange(shape.chunk_tokens, device=device)[:, None]
    inverse = invert(links.tril(-1), chunks.live_rows[:, None, None], shape.precise)
    token_fade = torch.where(chunks.live_tokens[:, None, None], fade(token_decay) * scale, 0.0)
    factors = (factor[..., None, :] for factor in (read, write, token_fade, fade(total)))
    return Mixing(terms(inverse, dtype, shape.precise), torch.where(visible, scores, 0.0).to(dtype), *factors), beta


def advance(state: Tensor, updates: Tensor, keys: Tensor, precise: bool) -> Tensor:
    return product(terms(updates, keys.dtype, precise), (keys,), state)


def scan(
    stream: Stream,
    out: Tensor,
    parts: Sequence[Part],
    initial: Tensor,
    kept: Sequence[int],
    shape: Geometry,
    scale: float,
) -> tuple[Tensor, Saved]:
    """Write the parts' outputs. Return each one's state after `kept` chunks, and what a backward needs."""
    dtype, chunks = out.dtype, Chunks(parts, shape, out.device)
    stream = chunks.gather_stream(stream)
    mixing, _ = mix(stream, chunks, scale)
    state = initial.unflatten(1, (shape.groups, -1)).clone()
    final, wanted = state.clone(), torch.tensor(kept, device=out.device)
    outs = out.new_empty(*stream.g.shape, shape.value_dim)
    saved = Saved(out.new_empty(len(outs) // shape.block_chunks, *state.shape[1:]), torch.empty_like(stream.v))
    for n, (active, chunk) in enumerate(chunks.rounds()):
        keys, mixed, before = stream.k[chunk], mixing.select(chunk), state[active]
        rounded = before.to(dtype)
        errors = (stream.v[chunk].mT.float() - dot(rounded, keys.mT) * mixed.read).to(dtype)
        residuals = product((errors,), tuple(term.mT for term in mixed.solve))
        recalled = dot(rounded, stream.q[chunk].mT) * mixed.token_fade
        outs[chunk] = dot(residuals.to(dtype), mixed.scores.mT, recalled).to(dtype).mT
        state[active] = advance(before * mixed.total_fade, residuals * mixed.write, keys, shape.precise)
        final[wanted == n + 1] = state[wanted == n + 1]
        saved.residuals[chunk] = residuals.to(dtype).mT
        if n % shape.block_chunks == 0:
            saved.states[chunk // shape.block_chunks] = rounded
    chunks.scatter(outs, out, by_row=False)
    return final.flatten(1, 2), saved


def forward(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    initial: Tensor | None,
    shape: Geometry,
    scale: float,
    final: bool,
    save: bool,
) -> tuple[Tensor, Tensor | None, Saved | None]:
    """Whole sequences: the output [tokens, H, V], and if asked the final states [sequences, H, V, K] and `Saved`."""
    parts = split(segments, 0, shape.chunk_tokens)[1]
    if initial is None:
        initial = stream.g.new_zeros(len(parts), shape.heads, shape.value_dim, shape.key_dim)
    out = stream.v.new_empty(len(stream.q), shape.heads, shape.value_dim)
    kept = [-(-part.tokens // shape.chunk_tokens) for part in parts]
    state, saved = scan(stream, out, parts, initial, kept, shape, scale)
    return out, state if final else None, saved if save else None


def resume(stream: Stream, out: Tensor, parts: Sequence[Part], memory: Memory, shape: Geometry, scale: float) -> None:
    """Scan parts that start on a chunk boundary from their slots, and keep each state at its last confirmed one."""
    slots = torch.tensor([part.slot for part in parts], device=out.device)
    fresh = torch.tensor([part.position == 0 for part in parts], device=out.device)
    initial = memory.state[slots].masked_fill(fresh[:, None, None, None], 0.0)
    kept = [part.confirmed // shape.chunk_tokens for part in parts]
    state, _ = scan(stream, out, parts, initial, kept, shape, scale)
    moved = torch.tensor(kept, device=out.device) > 0
    memory.state[slots[moved]] = state[moved]
    memory.rounded_state[slots[moved]] = state[moved].to(out.dtype)


def prefill(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    out: Tensor,
    memory: Memory,
    max_step: int,
    shape: Geometry,
    scale: float,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Write the outputs of the prefill parts. `ready` is called before the states are read."""
    ready()
    if parts := [part for part in split(segments, max_step, shape.chunk_tokens)[1] if part.tokens]:
        resume(stream, out, parts, memory, shape, scale)


def step(
    segments: Tensor,
    q: Tensor,
    out: Tensor,
    memory: Memory,
    max_step: int,
    shape: Geometry,
    scale: float,
    paths: Tensor | None = None,
) -> None:
    """Write the outputs of the step parts, whose other inputs are in the rings, by replaying their open chunks."""
    replays: list[Part] = []
    places: list[tuple[int, int, int]] = []
    for part, offsets, shared in unfold(split(segments, max_step, shape.chunk_tokens)[0], paths):
        if part.slot < 0:
            out[part.start : part.start + part.tokens] = 0
        elif part.tokens:
            base = part.settled // shape.chunk_tokens * shape.chunk_tokens
            old = part.position - base
            replays.append(Part(len(places), old + len(offsets), part.slot, base, base, old + part.confirmed))
            places += [
                (part.slot, (part.position + offset) % memory.ring, part.start + offset if t >= shared else -1)
                for t, offset in enumerate([*range(-old, 0), *offsets], -old)
            ]
    if replays:
        slot, index, row = torch.tensor(places, device=out.device).T
        new = row >= 0
        k, v, g, beta = (ring[slot, index] for ring in memory[2:])
        queries = q[row].masked_fill(~new[:, None, None], 0.0)
        replayed = out.new_empty(len(row), *out.shape[1:])
        resume(
            Stream(queries, k.flatten(0, 1), v.flatten(0, 1), g, beta.flatten(0, 1)),
            replayed,
            replays,
            memory,
            shape,
            scale,
        )
        out[row[new]] = replayed[new]
