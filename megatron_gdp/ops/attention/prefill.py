"""Attention for long segments: a program takes a tile of one head's queries through all their splits."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..arithmetic import device, eager
from ..arithmetic.launch import launch
from . import layout, settings, softmax
from .layout import AttentionShape, Heads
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
    softmax.finish(merged, gate, out, own, group, member, S)
    if lse is not None:
        logs = merged[0] + device.log(merged[1]) * device.LOG2_E
        tl.store(lse + head.to(tl.int64) * rows + first + token, logs, token < tokens)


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
) -> None:
    if not len(out):
        return
    chosen, block = settings.choose(settings.PREFILL, shape.head_tile), [layout.PAGE_TOKENS, 1, shape.head_tile]
    launch(
        prefill_kernel,
        (count_tiles(spans, chosen.rows) * shape.heads,),
        *(segments, spans, *all_spaced(heads)[:2]),
        *(TensorDescriptor.from_tensor(x.squeeze(2), block) for x in (heads.k, heads.v)),
        *(pages, spaced(out), lse, 0 if pages is None else pages.shape[1], len(out)),
        *(scale * eager.LOG2_E, shape, chosen.rows),
        **chosen.options(paged=pages is not None),
    )
