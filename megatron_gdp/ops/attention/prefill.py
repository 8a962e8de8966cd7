"""Attention for long segments: a program takes a tile of one head's queries through all their splits."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..arithmetic import eager
from ..arithmetic.launch import launch
from . import layout, settings, softmax
from .hopper.prefill import GROUP_TOKENS, group_prefill_kernel
from .hopper.tiles import describe, keys_and_values
from .layout import AttentionShape, Heads
from .rotate import rotate
from .softmax import SPLIT_PAGES
from .tiles import PAGE_TOKENS, all_spaced, count_tiles, find_tile, load_heads, spaced


@triton.jit(do_not_specialize=["table_width", "rows"])
def prefill_kernel(
    segments: tl.tensor,
    spans: tl.tensor,
    q: tl.tuple,
    gate: tl.tuple | None,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    pages: tl.tensor | None,
    out: tl.tuple,
    lse: tl.tensor | None,
    table_width: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    D: tl.constexpr = S.head_tile
    # The last tiles have the most keys, so they start first.
    index, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // S.heads, tl.program_id(0) % S.heads
    first, tokens, position, start, _, slot = find_tile(segments, spans, index, TOKENS)
    if tokens <= 0:
        return
    token, group, member = tl.arange(0, TOKENS), head // S.members, head % S.members
    own = first, token, token < tokens
    queries = load_heads(q, own, group, member, S)
    state = softmax.begin(TOKENS, S)
    merged = softmax.close(state)
    end = position + tokens
    bounds = (0, (position + 1) // PAGE_TOKENS, tl.cdiv(end, PAGE_TOKENS))
    for diagonal in tl.static_range(2):
        for page in range(bounds[diagonal], bounds[diagonal + 1]):
            if pages is None:
                at = start.to(tl.int32) + page * PAGE_TOKENS
            else:
                at = tl.load(pages + slot * table_width + page) * PAGE_TOKENS
            keys = k.load([at, group, 0]).reshape(PAGE_TOKENS, D)
            values = v.load([at, group, 0]).reshape(PAGE_TOKENS, D)
            if diagonal:
                key = tl.arange(0, PAGE_TOKENS) + page * PAGE_TOKENS
                scores = softmax.causal_scores(queries, keys, key[None, :] <= (position + token)[:, None])
                # Past the end lie another sequence's values or stale ones, and 0 * Inf is NaN.
                values = tl.where((key < end)[:, None], values, tl.zeros_like(values))
            else:
                scores = softmax.causal_scores(queries, keys, None)
            # Lowering the top is enough to start afresh, since it fades the sums to zero.
            if page // SPLIT_PAGES * SPLIT_PAGES == page:
                merged = softmax.merge(merged, softmax.close(state))
                state = softmax.begin(TOKENS, S)[0], state[1], state[2]
            state = softmax.absorb(state, scores, values, scale)
    merged = softmax.merge(merged, softmax.close(state))
    softmax.finish(softmax.normalize(merged[1], merged[2]), gate, out, own, group, member, S)
    if lse is not None:
        tl.store(lse + head.to(tl.int64) * rows + first + token, softmax.logarithm(merged), token < tokens)


def prefill(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    pages: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    max_step: int,
    shape: AttentionShape,
    scale: float,
    fresh: Heads | None = None,
) -> None:
    if not len(out):
        return
    q, gate = all_spaced(heads)[:2]
    shared = (pages, spaced(out), lse, 0 if pages is None else pages.shape[1], len(out), scale * eager.LOG2_E, shape)
    if settings.on_hopper(settings.GROUP_PREFILL, shape.head_dim, out):
        sources = [heads.k, heads.v, *((None, None) if fresh is None else (fresh.k, fresh.v))]
        launch(
            group_prefill_kernel,
            (count_tiles(spans, GROUP_TOKENS.value) * shape.heads,),
            *(segments, spans, q, gate, keys_and_values(heads), keys_and_values(fresh)),
            *(None if source is None else describe(source) for source in sources),
            *shared,
            early=True,
            maxnreg=settings.GROUP_PREFILL[shape.head_dim],
        )
        return
    if fresh is not None:
        rotate(segments, spans, fresh, heads, None, None, pages, max_step, shape)
    chosen, block = settings.choose(settings.PREFILL, shape.head_tile), [layout.PAGE_TOKENS, 1, shape.head_tile]
    launch(
        prefill_kernel,
        (count_tiles(spans, chosen.rows) * shape.heads,),
        *(segments, spans, q, gate),
        *(TensorDescriptor.from_tensor(x.squeeze(2), block) for x in (heads.k, heads.v)),
        *(*shared, chosen.rows),
        **chosen.options(paged=pages is not None),
    )
