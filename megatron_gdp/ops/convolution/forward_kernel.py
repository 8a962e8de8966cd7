"""One launch activates v, k, q and the gates, for spans of a prefill or for the steps of many requests."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device
from ..arithmetic.launch import await_inputs, launch, prefetch
from ..gdp.layout import Geometry, Memory, Stream
from ..paths.kernel import finite_drafts, load_node, offset_at
from ..segments.kernel import COLUMNS, SLOT, load_span, prefill_part, step_part
from . import channels as shared
from .layout import Front, Weights

SPAN_SETTINGS = {"TILE": 256, "num_warps": 1, "AHEAD": 2}  # more ahead slows a scan that runs beside it
DECODE_SETTINGS = {"TILE": 256, "num_warps": 1, "AHEAD": 1}
VERIFY_SETTINGS = {"TILE": 512, "num_warps": 2, "AHEAD": 4}
GATE_TOKENS = tl.constexpr(8)


@triton.jit
def recall(
    history: tl.tensor, position: tl.tensor, inside: tl.tensor, F: tl.constexpr, HISTORY: tl.constexpr
) -> tl.tensor:
    pointers = history + (position + HISTORY) % HISTORY * (F.b - F.v)
    return tl.load(pointers, mask=inside & (position >= 0), other=0.0).to(tl.float32)


@triton.jit
def fetch_window(
    slot: tl.tensor,
    first: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Bring a tile's taps and history to the cache. The slot may not be written yet: a wrong guess only loses time."""
    guess, part = tl.maximum(tl.load(slot, volatile=True), 0).to(tl.int64), tl.arange(0, TILE // 8)
    prefetch(weight + tl.minimum(first + part * 8, CHANNELS - 1) * 4)
    row, channel = part // (TILE // 32) % HISTORY, first + part % (TILE // 32) * 32
    prefetch(history + (guess * HISTORY + row) * CHANNELS + tl.minimum(channel, CHANNELS - 1))


@triton.jit
def ancestors(
    tree: tl.tuple, token: tl.tensor, x: tl.tensor, opening: tl.tuple, live: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    """The window of a token of a tree. `opening` is that of the segment's first token."""
    paths, segment, confirmed = tree
    route, length, _ = load_node(paths, segment, token - confirmed)
    window: tl.tuple = ()
    for tap in tl.static_range(3):
        row = confirmed + offset_at(route, length - 4 + tap)
        recent = tl.load(x + row * F.width, mask=live & (row >= 0), other=0.0).to(tl.float32)
        older = tl.where(row == -1, opening[2], tl.where(row == -2, opening[1], opening[0]))
        window += (tl.where(row >= 0, recent, older),)
    return window


@triton.jit
def activate_vectors(
    span: tl.tuple,
    confirmed: tl.tensor | None,
    tree: tl.tuple | None,
    tile: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    ring: tl.tensor,
    F: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    RING: tl.constexpr,
    HISTORY: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Columns FIRST to END of the projection, as vectors of WIDTH."""
    start, count, before, remaining, slot, position, kept_from = span
    channels, inside = shared.tile_channels(tile, END - FIRST, WIDTH, PADDED, TILE)
    x = projected + start * F.width + FIRST + channels
    if history is not None:
        past = history + slot * (HISTORY * (F.b - F.v)) + (FIRST - F.v) + channels
    if weight is not None:
        taps = shared.load_taps(weight + (FIRST - F.v) * 4, channels, inside)
        if history is not None and before == 0:
            window = (
                recall(past, position - 3, inside, F, HISTORY),
                recall(past, position - 2, inside, F, HISTORY),
                recall(past, position - 1, inside, F, HISTORY),
            )
        else:
            window = shared.load_window(x, before, inside, F.width)
    upcoming = shared.load_ahead(x, 0, count, inside, F.width, AHEAD)
    for done in tl.range(0, count, AHEAD, num_stages=1):
        rows, upcoming = upcoming, shared.load_ahead(x, done + AHEAD, count, inside, F.width, AHEAD)
        for ahead in tl.static_range(AHEAD):
            token, mixed = done + ahead, rows[ahead].to(tl.float32)
            if weight is not None and tree is not None:
                mixed = shared.convolve(ancestors(tree, token, x, window, inside & (token < count), F), mixed, taps)
            elif weight is not None:
                mixed, window = shared.convolve(window, mixed, taps), (window[1], window[2], mixed)
            active, live = device.silu(mixed), inside & (token < count)
            if FIRST != F.v:
                active *= shared.inverse_length(active)
            if confirmed is not None:
                active = finite_drafts(active.to(rows[ahead].dtype).to(tl.float32), token < confirmed)
            if out is not None:
                tl.store(out + (start + token) * (END - FIRST) + channels, active, mask=live)
            if ring is not None:
                place = slot * RING + (position + token) % RING
                tl.store(ring + place * (END - FIRST) + channels, active, mask=live & (position + token >= kept_from))
    if history is not None and before == 0:
        # The one program that read the history rewrites it, so no other can race with it.
        tl.debug_barrier()
        for done in tl.range(tl.maximum(remaining - HISTORY, 0), remaining, AHEAD, num_stages=1):
            latest = shared.load_ahead(x, tl.cast(done, tl.int64), remaining, inside, F.width, AHEAD)
            for ahead in tl.static_range(AHEAD):
                place = (position + done + ahead) % HISTORY * (F.b - F.v)
                tl.store(past + place, latest[ahead], mask=inside & (done + ahead < remaining))


@triton.jit
def store_gate(
    gate: tl.tensor,
    span: tl.tuple,
    confirmed: tl.tensor | None,
    token: tl.tensor,
    out: tl.tensor,
    ring: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    start, count, _, _, slot, position, kept_from = span
    column = tl.arange(0, gate.shape[1])[None, :]
    inside = (token < count) & (column < WIDTH)
    if confirmed is not None:
        gate = finite_drafts(gate, token < confirmed)
    if out is not None:
        tl.store(out + (start + token) * WIDTH + column, gate, mask=inside)
    if ring is not None:
        place = slot * RING + (position + token) % RING
        tl.store(ring + place * WIDTH + column, gate, mask=inside & (position + token >= kept_from))


@triton.jit(do_not_specialize=["max_step"])
def activate_kernel(
    segments: tl.tensor,
    blocks: tl.tensor,
    paths: tl.tensor | None,
    projected: tl.tensor,
    weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    k_ring: tl.tensor,
    v_ring: tl.tensor,
    g_ring: tl.tensor,
    beta_ring: tl.tensor,
    history: tl.tensor,
    max_step: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
    RING: tl.constexpr,
    HISTORY: tl.constexpr,
    V_TILES: tl.constexpr,
    K_TILES: tl.constexpr,
    Q_TILES: tl.constexpr,
    DRAFTS: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    TILES: tl.constexpr = V_TILES + K_TILES + Q_TILES + 1
    index, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    if blocks is None and weight is not None:
        fetch_window(segments + index * COLUMNS + SLOT, tile * TILE, weight, history, F.b - F.v, HISTORY, TILE)
    await_inputs()
    if blocks is None:
        start, count, slot, position, _, confirmed = step_part(segments, index, max_step, S.chunk_tokens)
        span = (start, count, count * 0, count, slot, position, position)
    else:
        start, count, segment = load_span(blocks, index)
        first, total, slot, position = prefill_part(segments, segment, max_step, S.chunk_tokens)
        before, open_chunk = (start - first).to(tl.int32), (position + total) // S.chunk_tokens * S.chunk_tokens
        span = (start, count, before, total - before, slot, position + before, open_chunk)
    tree = None if paths is None else (paths, index, confirmed)
    sure = confirmed if DRAFTS else None
    if count == 0 or slot < 0:
        return
    if tile < V_TILES:
        activate_vectors(
            span, sure, tree, tile, projected, weight, history, v, v_ring,
            F, F.v, F.k, S.value_dim, F.value_tile, RING, HISTORY, TILE, AHEAD,
        )  # fmt: skip
    elif tile < V_TILES + K_TILES:
        activate_vectors(
            span, sure, tree, tile - V_TILES, projected, weight, history, k, k_ring,
            F, F.k, F.q, S.key_dim, S.key_tile, RING, HISTORY, TILE, AHEAD,
        )  # fmt: skip
    elif tile < TILES - 1:
        activate_vectors(
            span, sure, tree, tile - V_TILES - K_TILES, projected, weight, history, q, None,
            F, F.q, F.b, S.key_dim, S.key_tile, RING, HISTORY, TILE, AHEAD,
        )  # fmt: skip
    else:
        head, column = tl.arange(0, F.head_tile)[None, :], tl.arange(0, F.beta_tile)[None, :]
        for done in tl.range(0, count, GATE_TOKENS, num_stages=1):
            token = done + tl.arange(0, GATE_TOKENS)[:, None]
            row = projected + (start + token) * F.width
            b = tl.load(row + F.b + column, mask=(token < count) & (column < F.a - F.b), other=0.0).to(tl.float32)
            decay = tl.zeros((GATE_TOKENS, head.shape[1]), tl.float32)
            if a_log is not None:
                rate, bias = shared.load_decay(a_log, dt_bias, head, S.heads)
                a = tl.load(row + F.a + head, mask=(token < count) & (head < S.heads), other=0.0).to(tl.float32)
                decay = rate * device.softplus(a + bias)
                decay = tl.where(decay < -F.decay_floor, -F.decay_floor, decay)
            store_gate(device.sigmoid(b) * F.max_beta, span, sure, token, beta, beta_ring, F.a - F.b, RING)
            store_gate(decay, span, sure, token, g, g_ring, S.heads, RING)


def forward(
    segments: Tensor,
    blocks: Tensor | None,
    projected: Tensor,
    weights: Weights,
    out: Stream,
    memory: Memory | None,
    history: Tensor | None,
    max_step: int,
    shape: Geometry,
    at: Front,
    paths: Tensor | None = None,
) -> None:
    options = SPAN_SETTINGS if blocks is not None else DECODE_SETTINGS if max_step == 1 else VERIFY_SETTINGS
    tiles = shared.tile_counts(shape, at, options["TILE"])
    outputs = (out.q, None, None, None, None) if blocks is None else out
    rings = (None,) * 4 if memory is None else memory[2:]
    sizes = (0 if memory is None else memory.ring, 0 if history is None else history.shape[1])
    grid = (len(segments if blocks is None else blocks) * (sum(tiles) + 1),)
    tensors = (segments, blocks, paths, projected, *weights, *outputs, *rings, history)
    constants = (shape, at, *sizes, *tiles, blocks is None and max_step > 1)
    launch(activate_kernel, grid, *tensors, max_step, *constants, early=blocks is None, **options)
