"""`prefill_kernel` in so few registers that four programs share a multiprocessor, and hide each other's waits.

The merged splits lie in shared memory. Keys that are not yet in the pages are read from the pass's own rows.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from ...arithmetic import device
from ...arithmetic import group as warps
from ...arithmetic.group import add_product, product, result
from ...arithmetic.launch import await_inputs
from .. import softmax
from ..softmax import LOWEST_TOP, MASS_LANES, SPLIT_PAGES
from ..tiles import PAGE_TOKENS, VECTOR, find_tile, in_pages
from .tiles import WIDE, complete, locate

GROUP_TOKENS = gl.constexpr(64)  # the rows of a warp group's product


@gluon.jit
def write_rows(
    fresh: gl.tuple, pools: gl.tuple, table: gl.tensor, run: gl.tuple, group: gl.tensor, S: gl.constexpr
) -> None:
    """Copy the keys and values of a run, which is (first row, tokens, position), to the pages."""
    first, tokens, position = run
    token, channel = warps.axes(GROUP_TOKENS, S.head_dim, WIDE)
    origin, stored, live = in_pages(table, position, (first, token, token < tokens))
    both = [gl.load(locate(source, first, token, group, channel, S), live) for source in fresh]
    for index in gl.static_range(2):
        gl.store(locate(pools[index], origin, stored, group, channel, S), both[index], live)


@gluon.jit
def find_row(table: gl.tensor | None, page: gl.tensor, origin: gl.tensor, cached: gl.tensor) -> gl.tensor:
    """A page's first row: in the pool for the first `cached` pages, and else among the pass's own."""
    row = origin + page * PAGE_TOKENS
    if table is not None:
        row = gl.where(page < cached, gl.load(table + page, page < cached, 0) * PAGE_TOKENS, row)
    return row


@gluon.jit
def copy_page(
    sources: gl.tuple, row: gl.tensor, tiles: gl.tuple, arrival: gl.shared_memory_descriptor, wanted: gl.tensor
) -> None:
    mbarrier.expect(arrival, 4 * tiles[0].numel, pred=wanted)
    for index in gl.static_range(2):
        source, column = sources[index]
        tma.async_copy_global_to_shared(source, [row, column], arrival, tiles[index], pred=wanted)


@gluon.jit
def fetch(
    sources: gl.tuple, ring: gl.tuple, page: gl.tensor, row: gl.tensor, cached: gl.tensor, last: gl.tensor
) -> None:
    """The keys replace those of the page before, whose values are still needed."""
    tiles, arrival = (ring[0].index(0), ring[1].index(page & 1)), ring[2].index(0)
    if len(sources) == 2 or page < cached:
        copy_page(sources[:2], row, tiles, arrival, page < last)
    else:
        copy_page(sources[2:], row, tiles, arrival, page < last)


@gluon.jit(do_not_specialize=["table_width", "rows"])
def group_prefill_kernel(
    segments: gl.tensor,
    spans: gl.tensor,
    q: gl.tuple,
    gate: gl.tuple | None,
    pools: gl.tuple,
    fresh: gl.tuple | None,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    fresh_k: tma.tensor_descriptor | None,
    fresh_v: tma.tensor_descriptor | None,
    pages: gl.tensor | None,
    out: gl.tuple,
    lse: gl.tensor | None,
    table_width: gl.tensor,
    rows: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    D: gl.constexpr = S.head_dim
    ROW: gl.constexpr = gl.SliceLayout(1, result(PAGE_TOKENS))
    OUT: gl.constexpr = gl.SliceLayout(1, result(D))
    dtype: gl.constexpr = k.dtype
    # The last tiles have the most keys, so they start first.
    index, head = (gl.num_programs(0) - 1 - gl.program_id(0)) // S.heads, gl.program_id(0) % S.heads
    await_inputs()
    first, tokens, position, start, count, slot = find_tile(segments, spans, index, GROUP_TOKENS)
    if tokens <= 0:
        return
    group, member, end = head // S.members, head % S.members, position + tokens
    token, channel = warps.axes(GROUP_TOKENS, D, WIDE)
    loaded = gl.load(locate(q, first, token, group, member * D + channel, S), token < tokens, 0.0)
    origin = first.to(gl.int32) - position  # the row that position 0 would have
    last, clear = tl.cdiv(end, PAGE_TOKENS), (position + 1) // PAGE_TOKENS
    if pages is not None:
        pages += slot * table_width
    sources: gl.tuple = ((k, group * pools[0][1] * VECTOR), (v, group * pools[1][1] * VECTOR))
    cached = last
    if fresh is not None:
        before = start.to(gl.int32) - origin
        cached = tl.cdiv(before, PAGE_TOKENS)
        sources += ((fresh_k, group * fresh[0][1] * VECTOR), (fresh_v, group * fresh[1][1] * VECTOR))
        # Every program completes for itself the page in which the segment starts.
        if before % PAGE_TOKENS != 0:
            write_rows(fresh, pools, pages, (start, gl.minimum(count, cached * PAGE_TOKENS - before), before), group, S)
            gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, False, 1)
    ring = warps.tiles(1, PAGE_TOKENS, D, dtype), warps.tiles(2, PAGE_TOKENS, D, dtype), warps.barriers(1)
    warps.publish()
    fetch(sources, ring, last * 0, find_row(pages, last * 0, origin, cached), cached, last)
    if fresh is not None and member == 0:
        write_rows(fresh, pools, pages, (first, tokens, position), group, S)
    # Not in registers: ptxas 12.8 can give those of an operand that outlives the loop to the weights.
    queries = gl.allocate_shared_memory(dtype, (GROUP_TOKENS, D), warps.swizzled(D), loaded)
    warps.publish()

    total = gl.zeros((GROUP_TOKENS, D), gl.float32, result(D))
    kept = gl.allocate_shared_memory(gl.float32, (GROUP_TOKENS, D), gl.SwizzledSharedLayout(8, 1, 4, [1, 0]), total)
    merged = gl.full((GROUP_TOKENS,), LOWEST_TOP, gl.float32, OUT), gl.zeros((GROUP_TOKENS,), gl.float32, OUT)
    for lowest in range(0, last, SPLIT_PAGES):
        top = gl.full((GROUP_TOKENS,), LOWEST_TOP, gl.float32, ROW)
        mass = gl.zeros((GROUP_TOKENS, MASS_LANES), gl.float32, result(PAGE_TOKENS))
        total = gl.zeros((GROUP_TOKENS, D), gl.float32, result(D))
        for page in range(lowest, gl.minimum(lowest + SPLIT_PAGES, last)):
            row, values = find_row(pages, page + 1, origin, cached), ring[1].index(page & 1)
            mbarrier.wait(ring[2].index(0), page & 1)
            scores = warpgroup_mma_wait(0, [product(queries, ring[0].index(0).permute((1, 0)))])
            gl.thread_barrier()
            fetch(sources, ring, page + 1, row, cached, last)
            if page >= clear:
                query, key = warps.axes(GROUP_TOKENS, PAGE_TOKENS, result(PAGE_TOKENS))
                scores = gl.where(key <= query + (position - page * PAGE_TOKENS), scores, -float("inf"))
                if (page + 1) * PAGE_TOKENS > end:
                    complete(values, gl.zeros((1, D), dtype, WIDE), end - page * PAGE_TOKENS, 0)
                    warps.publish()
            top, fade, weights, folded = softmax.weigh(top, scores, scale)
            mass = mass * fade[:, None] + gl.convert_layout(folded, result(PAGE_TOKENS), assert_trivial=True)
            total *= gl.convert_layout(fade, OUT, assert_trivial=True)[:, None]
            total = warpgroup_mma_wait(0, [add_product(weights.to(dtype), values, total)])
        part = gl.convert_layout(top, OUT), gl.convert_layout(device.row_sum(mass), OUT), total
        merged_top, merged_mass, total = softmax.merge((merged[0], merged[1], kept.load(result(D))), part)
        merged = merged_top, merged_mass
        if lowest + SPLIT_PAGES < last:
            kept.store(total)

    total = softmax.normalize(merged[1], total)
    token, channel = warps.axes(GROUP_TOKENS, D, WIDE)
    if gate is not None:
        gates = gl.load(locate(gate, first, token, group, member * D + channel, S), token < tokens, 0.0)
        total *= device.sigmoid(gl.convert_layout(gates, result(D)).to(gl.float32))
    at = locate(out, first, token, group, member * D + channel, S)
    gl.store(at, gl.convert_layout(total.to(dtype), WIDE), token < tokens)
    if lse is not None:
        own = gl.arange(0, GROUP_TOKENS, OUT)
        gl.store(lse + head.to(gl.int64) * rows + first + own, softmax.logarithm(merged), own < tokens)
