"""The gradients that come from pairs of rows inside a block: all of v's and beta's, and part of the others."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import launch
from ..segments.kernel import load_span
from . import block, chunk, settings
from .chunk import across, down
from .layout import BLOCK_ROWS, VALUE_TILE, Geometry, Stream


@triton.jit(do_not_specialize=["block_count"])
def pair_gradients_kernel(
    blocks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    out_grad: tl.tensor_descriptor,
    marks: tl.tensor,
    residuals: tl.tensor_descriptor,
    update_grads: tl.tensor_descriptor,
    link_grads: tl.tensor,
    score_grads: tl.tensor,
    v_grad: tl.tensor,
    g_grad: tl.tensor,
    beta_grad: tl.tensor,
    block_count: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    VALUE_TILES: tl.constexpr = S.value_tiles
    index, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    start, count, _segment = load_span(blocks, index)
    if count == 0:
        return
    row, token = tl.arange(0, chunk.BLOCK_ROWS), tl.arange(0, S.block_query_tile)
    rows, live, row_token = block.place_of(row, count, S)
    queries, keys = block.load_inputs(q, k, start, count, group, S)
    key_products, query_products = tl.dot(keys, tl.trans(keys)), tl.dot(keys, tl.trans(queries))
    row_before = row_token[:, None] < token[None, :]
    link_sum, score_sum = tl.zeros_like(key_products), tl.zeros_like(query_products)
    for member in tl.range(S.group_heads, num_stages=STAGES):
        head = group * S.group_heads + member
        at, first_row = head * block_count + index, start * S.householder * S.heads + head
        beta = block.row_mark(marks, at, block.BETA)
        row_decay = block.row_mark(marks, at, block.HIGH), block.row_mark(marks, at, block.LOW)
        token_decay = block.token_mark(marks, at, block.TOKEN_HIGH, S), block.token_mark(marks, at, block.TOKEN_LOW, S)
        links, scores = tl.zeros_like(key_products), tl.zeros_like(query_products)
        for tile in tl.static_range(VALUE_TILES):
            channels = tl.arange(0, chunk.VALUE_TILE) + tile * chunk.VALUE_TILE
            corner = [at * chunk.BLOCK_ROWS, tile * chunk.VALUE_TILE]
            residual, update = residuals.load(corner), update_grads.load(corner)
            links = tl.dot(update, tl.trans(residual), links)
            scores = tl.dot(residual, block.load_out_grads(out_grad, start, head, tile), scores)
            pointers, mask = chunk.vectors_at(
                v_grad + first_row * S.value_dim, rows, live, channels, S.heads, S.value_dim
            )
            tl.store(pointers, update.to(tl.float32) * beta[:, None], mask=mask)
        # Sums with one term that is not zero are exact in any order.
        diagonal = tl.sum(tl.where(row[:, None] == row[None, :], links, 0.0), 1)
        tl.store(beta_grad + first_row + rows * S.heads, diagonal, mask=live)
        links = (
            links
            * chunk.fade_between(down(row_decay, link_sum), across(row_decay, link_sum))
            * (-beta[:, None] * beta[None, :])
        )
        links = tl.where(row[:, None] > row[None, :], links, 0.0)
        scores = (
            scores
            * chunk.fade_between(across(token_decay, score_sum), down(row_decay, score_sum))
            * (beta * scale)[:, None]
        )
        scores = tl.where(row_token[:, None] <= tl.where(token < count, token, -1)[None, :], scores, 0.0)
        link_sum, score_sum = link_sum + links, score_sum + scores
        by_reader = tl.dot((links * key_products).to(tl.bfloat16), block.indicator(row_before))
        by_writer = tl.dot((scores * query_products).to(tl.bfloat16), block.indicator(token[:, None] >= token[None, :]))
        g_pointers, g_mask = block.decay_grads_at(g_grad, start, count, head, S)
        straddling = tl.where(row_before, by_writer, by_reader)
        tl.store(g_pointers, block.add_rows(straddling, tl.zeros(g_mask.shape, tl.float32)), mask=g_mask)
    link_pointers, score_pointers = block.pairs_at(link_grads, score_grads, S)
    tl.store(link_pointers, link_sum)
    tl.store(score_pointers, score_sum)


def pair_gradients(
    blocks: Tensor,
    stream: Stream,
    out_grad: Tensor,
    marks: Tensor,
    residuals: Tensor,
    update_grads: Tensor,
    grads: Stream,
    shape: Geometry,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Write v, g and beta of `grads`, and return the gradients of each block's k.k, below the diagonal, and k.q."""
    programs = len(blocks) * shape.groups
    pairs = (
        out_grad.new_empty(programs, BLOCK_ROWS, BLOCK_ROWS),
        out_grad.new_empty(programs, BLOCK_ROWS, shape.block_query_tile),
    )
    rows = (block.describe(x, BLOCK_ROWS, VALUE_TILE) for x in (residuals, update_grads))
    inputs = (blocks, stream.q, stream.k, block.describe_out_grad(out_grad, shape), marks, *rows)
    arguments = (*inputs, *pairs, *grads[2:], len(blocks))
    launch(pair_gradients_kernel, (programs,), *arguments, scale, shape, **settings.pair_gradients(shape))
    return pairs
