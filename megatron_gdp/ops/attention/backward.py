"""The attention backward. Queries and keys each get a pass of their own, so no gradient is added by two programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic import device, eager
from ..arithmetic.launch import launch
from . import settings
from .layout import AttentionShape, Heads
from .softmax import causal_scores
from .tiles import all_spaced, count_tiles, find_tile, load_heads, spaced, store_heads


@triton.jit
def score_gradients(
    scores: tl.tensor, weight_grads: tl.tensor, logs: tl.tensor, expected: tl.tensor, log2_scale: tl.tensor
) -> tl.tuple:
    weights = device.exp2(device.fma(scores, log2_scale, logs * -1.0))
    return weights, weights * (weight_grads - expected)


@triton.jit(do_not_specialize=["rows"])
def query_gradients_kernel(
    segments: tl.tensor,
    spans: tl.tensor,
    heads: tl.tuple,
    grads: tl.tuple,
    upstream: tl.tuple,
    lse: tl.tensor,
    means: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    out: tl.tuple,
    out_grad: tl.tuple,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Also takes the gradient through the gate, and leaves it in `upstream`, beside `means`, for the other kernel."""
    index, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // S.heads, tl.program_id(0) % S.heads
    first, tokens, position, start, _, _ = find_tile(segments, spans, index, TOKENS)
    if tokens <= 0:
        return
    token, group, member = tl.arange(0, TOKENS), head // S.members, head % S.members
    live, end, at = token < tokens, position + tokens, head.to(tl.int64) * rows + first + token
    own, inner = (first, token, live), tl.arange(0, KEYS)
    queries, above = (
        load_heads(heads[0], own, group, member, S),
        load_heads(out_grad, own, group, member, S),
    )
    products = above.to(tl.float32) * load_heads(out, own, group, member, S).to(tl.float32)
    if S.gated:
        opening = device.sigmoid(load_heads(heads[1], own, group, member, S).to(tl.float32))
        store_heads(grads[1], own, group, member, products * (1.0 - opening), S)
        above = (above.to(tl.float32) * opening).to(queries.dtype)
        store_heads(upstream, own, group, member, above, S)
    expected, logs = device.row_sum(products), tl.load(lse + at, live, 0.0)
    tl.store(means + at, expected, live)
    total = tl.zeros(queries.shape, tl.float32)
    bounds = (0, position, end)
    for diagonal in tl.static_range(2):
        for lowest in range(bounds[diagonal], bounds[diagonal + 1], KEYS):
            key = lowest + inner
            theirs = start + lowest, inner, key < end
            keys, values = load_heads(heads[2], theirs, group, 0, S), load_heads(heads[3], theirs, group, 0, S)
            scores = causal_scores(queries, keys, key[None, :] <= (position + token)[:, None] if diagonal else None)
            weight_grads = tl.dot(above, tl.trans(values))
            _weights, slopes = score_gradients(scores, weight_grads, logs[:, None], expected[:, None], log2_scale)
            total = tl.dot(slopes.to(keys.dtype), keys, total)
    store_heads(grads[0], own, group, member, total * scale, S)


@triton.jit(do_not_specialize=["rows"])
def key_gradients_kernel(
    segments: tl.tensor,
    spans: tl.tensor,
    heads: tl.tuple,
    grads: tl.tuple,
    upstream: tl.tuple,
    lse: tl.tensor,
    means: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    first, tokens, position, start, count, _ = find_tile(segments, spans, index, TOKENS)
    if tokens <= 0:
        return
    token, inner = tl.arange(0, TOKENS), tl.arange(0, QUERIES)
    own = first, token, token < tokens
    keys, values = load_heads(heads[2], own, group, 0, S), load_heads(heads[3], own, group, 0, S)
    key_total, value_total = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
    bounds = (position, position + tokens, count)
    for member in range(S.members):
        at = (group * S.members + member).to(tl.int64) * rows + start
        for below in tl.static_range(2):
            for lowest in range(bounds[below], bounds[below + 1], QUERIES):
                query = lowest + inner
                theirs = start + lowest, inner, query < count
                queries = load_heads(heads[0], theirs, group, member, S)
                above = load_heads(upstream, theirs, group, member, S)
                logs = tl.load(lse + at + lowest + inner, query < count, 0.0)
                expected = tl.load(means + at + lowest + inner, query < count, 0.0)
                scores = causal_scores(keys, queries, None if below else (position + token)[:, None] <= query[None, :])
                weight_grads = tl.dot(values, tl.trans(above))
                weights, slopes = score_gradients(scores, weight_grads, logs[None, :], expected[None, :], log2_scale)
                value_total = tl.dot(weights.to(keys.dtype), above, value_total)
                key_total = tl.dot(slopes.to(keys.dtype), queries, key_total)
    store_heads(grads[2], own, group, 0, key_total * scale, S)
    store_heads(grads[3], own, group, 0, value_total, S)


def backward(
    segments: Tensor,
    spans: Tensor,
    heads: Heads,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    grads: Heads,
    shape: AttentionShape,
    scale: float,
) -> None:
    upstream = torch.empty_like(out) if shape.gated else out_grad
    shared = (segments, spans, all_spaced(heads), all_spaced(grads), spaced(upstream), lse, torch.empty_like(lse))
    for kernel, table, programs, own in (
        (query_gradients_kernel, settings.QUERY_GRADIENTS, shape.heads, (spaced(out), spaced(out_grad))),
        (key_gradients_kernel, settings.KEY_GRADIENTS, shape.groups, ()),
    ):
        chosen = settings.choose(table, shape.head_tile)
        assert chosen.rows % chosen.others == 0
        arguments = (*shared, len(out), scale, scale * eager.LOG2_E, *own, shape, chosen.rows, chosen.others)
        launch(kernel, (count_tiles(spans, chosen.rows) * programs,), *arguments, **chosen.options())
