"""`split_kernel` for a few rows, with the keys along the long side of the products, and several pages at a time.

Only the sums of values then wait for each other. New keys go straight into the fetched pages, in shared memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...arithmetic import device
from ...arithmetic import group as warps
from ...arithmetic.launch import await_inputs
from ...paths.kernel import finite_drafts
from ...segments.kernel import step_part
from .. import softmax
from ..softmax import LOWEST_TOP, MASS_LANES, SPLIT_PAGES
from ..tiles import PAGE_TOKENS, in_pages
from .tiles import WIDE, WIDE_ROWS, complete, locate

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, PRODUCT.value, 2)) for side in range(2))
SCORES = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 8, [1, 0]))
WEIGHTS = gl.constexpr(warps.swizzled(PAGE_TOKENS.value))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def find_homes(table: gl.tensor, lowest: gl.tensor, last: gl.tensor, PAGES: gl.constexpr) -> gl.tuple:
    """The pages past the last lie outside the pool, where the copy engine gives zeros."""
    homes: gl.tuple = ()
    for index in gl.static_range(PAGES):
        homes += (gl.load(table + lowest + index, lowest + index < last, -1) * PAGE_TOKENS,)
    return homes


@gluon.jit
def fetch(pool: tma.tensor_descriptor, homes: gl.tuple, column: gl.tensor, block: gl.tuple) -> None:
    tiles, arrival = block[0], block[1].index(0)
    mbarrier.expect(arrival, 2 * tiles.numel)
    for index in gl.static_range(len(homes)):
        tma.async_copy_global_to_shared(pool, [homes[index], column], arrival, tiles.index(index))


@gluon.jit
def complete_block(
    tiles: gl.shared_memory_descriptor, new: gl.tensor, lowest: gl.tensor, known: gl.tensor, end: gl.tensor
) -> None:
    beyond = gl.minimum(tl.cdiv(end, PAGE_TOKENS), lowest + tiles.shape[0])
    for page in range(gl.maximum(known // PAGE_TOKENS, lowest), beyond):
        complete(tiles.index(page - lowest), new, known - page * PAGE_TOKENS, end - page * PAGE_TOKENS)


@gluon.jit
def score(tiles: gl.shared_memory_descriptor, queries: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """[rows, keys] for each page. Loads, products and stores each come together, so that the pages overlap."""
    PAGES: gl.constexpr = tiles.shape[0]
    ROWS: gl.constexpr = queries.shape[1]
    loaded: gl.tuple = ()
    for index in gl.static_range(PAGES):
        loaded += (tiles.index(index).load(LEFT),)
    turned = [mma_v2(keys, queries, gl.zeros((PAGE_TOKENS, ROWS), gl.float32, PRODUCT)) for keys in loaded]
    stored = [gl.allocate_shared_memory(gl.float32, (ROWS, PAGE_TOKENS), SCORES, x.permute((1, 0))) for x in turned]
    return [page.load(LAYOUT) for page in stored]


@gluon.jit(do_not_specialize=["table_width"])
def group_split_kernel(
    segments: gl.tensor,
    q: gl.tuple,
    pools: gl.tuple,
    fresh: gl.tuple | None,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    pages: gl.tensor,
    parts: gl.tuple,
    table_width: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
    MAX_STEP: gl.constexpr,
    ROWS: gl.constexpr,
    BIDIRECTIONAL: gl.constexpr,
    PAGES: gl.constexpr,
) -> None:
    D: gl.constexpr = S.head_dim
    SOFTMAX: gl.constexpr = gl.BlockedLayout([1, 2], [ROWS // 4, 128 // ROWS], [4, 1], [1, 0])
    dtype: gl.constexpr = k.dtype
    segment, group = gl.program_id(0) // S.groups, gl.program_id(0) % S.groups
    keys = warps.tiles(PAGES, PAGE_TOKENS, D, dtype), warps.barriers(1)
    values = warps.tiles(PAGES, PAGE_TOKENS, D, dtype), warps.barriers(1)
    warps.publish()
    await_inputs()  # before the tables too: a caller may have just written them
    start, tokens, slot, position, _, confirmed = step_part(segments, segment, MAX_STEP, 1)
    end, table, column = position + tokens, pages + slot * table_width, group * D
    last = tl.cdiv(end, PAGE_TOKENS)
    if (slot < 0) | (tokens <= 0) | (gl.program_id(1) * SPLIT_PAGES >= last):
        return
    homes = find_homes(table, gl.program_id(1) * SPLIT_PAGES, last, PAGES)
    # A new token takes the row of its position, modulo WIDE_ROWS, so that one tile serves any page.
    row, channel = warps.axes(WIDE_ROWS, D, WIDE)
    token = (row - position) & (WIDE_ROWS - 1)
    origin, stored, live = in_pages(table, position, (start, token, token < tokens))
    asked = gl.load(
        locate(q, start, row // S.members, group, row % S.members * D + channel, S), row < tokens * S.members, 0.0
    )
    if fresh is None:
        new_values, known = gl.zeros((WIDE_ROWS, D), dtype, WIDE), end
    else:
        new_keys, new_values = [gl.load(locate(source, start, token, group, channel, S), live, 0.0) for source in fresh]
        known = position
    fetch(k, homes, column, keys)
    fetch(v, homes, column, values)
    if fresh is not None:
        new_values = finite_drafts(new_values.to(gl.float32), token < confirmed).to(dtype)
        gl.store(locate(pools[0], origin, stored, group, channel, S), new_keys, live & (gl.program_id(1) == 0))
        gl.store(locate(pools[1], origin, stored, group, channel, S), new_values, live & (gl.program_id(1) == 0))
    staged = gl.allocate_shared_memory(dtype, (WIDE_ROWS, D), warps.swizzled(D), asked)
    queries = staged.slice(0, ROWS).permute((1, 0)).load(RIGHT)

    own, inner = warps.axes(ROWS, PAGE_TOKENS, SOFTMAX)
    reach = end if BIDIRECTIONAL else gl.minimum(position + own // S.members + 1, end)
    splits, block = tl.cdiv(table_width, SPLIT_PAGES), 0
    for split in range(gl.program_id(1), tl.cdiv(last, SPLIT_PAGES), gl.num_programs(1)):
        top = gl.full((ROWS,), LOWEST_TOP, gl.float32, gl.SliceLayout(1, SOFTMAX))
        mass, total = gl.zeros((ROWS, MASS_LANES), gl.float32, SOFTMAX), gl.zeros((D, ROWS), gl.float32, PRODUCT)
        for lowest in range(split * SPLIT_PAGES, gl.minimum((split + 1) * SPLIT_PAGES, last), PAGES):
            following = lowest + PAGES
            following += gl.where(following % SPLIT_PAGES == 0, (gl.num_programs(1) - 1) * SPLIT_PAGES, 0)
            homes = find_homes(table, following, last, PAGES)
            warps.wait(keys[1], block)
            if fresh is not None:
                complete_block(keys[0], new_keys, lowest, known, end)
            scores = score(keys[0], queries, SOFTMAX)
            if following < last:
                fetch(k, homes, column, keys)
            weights: gl.tuple = ()
            fades: gl.tuple = ()
            for index in gl.static_range(PAGES):
                visible = gl.where(inner < reach - (lowest + index) * PAGE_TOKENS, scores[index], -float("inf"))
                top, fade, weighed, folded = softmax.weigh(top, visible, scale)
                mass = mass * fade[:, None] + gl.convert_layout(folded, SOFTMAX, assert_trivial=True)
                weights += (gl.allocate_shared_memory(dtype, (ROWS, PAGE_TOKENS), WEIGHTS, weighed.to(dtype)),)
                fades += (gl.allocate_shared_memory(gl.float32, (ROWS,), PLAIN, fade),)
            warps.wait(values[1], block)
            complete_block(values[0], new_values, lowest, known, end)
            for index in gl.static_range(PAGES):
                channels = values[0].index(index).permute((1, 0)).load(LEFT)
                total *= warps.across(fades[index], PRODUCT)
                total = mma_v2(channels, weights[index].permute((1, 0)).load(RIGHT), total)
            if following < last:
                gl.thread_barrier()
                fetch(v, homes, column, values)
            block += 1
        at = (gl.program_id(0).to(gl.int64) * splits + split) * (MAX_STEP * S.members)
        own_row = gl.arange(0, ROWS, top.type.layout)
        gl.store(parts[0] + at + own_row, top, own_row < tokens * S.members)
        masses = gl.convert_layout(device.row_sum(mass), top.type.layout)
        gl.store(parts[1] + at + own_row, masses, own_row < tokens * S.members)
        out_channel, out_row = warps.axes(D, ROWS, PRODUCT)
        gl.store(parts[2] + at * D + (out_row * D + out_channel), total, out_row < tokens * S.members)
