"""`chunk.mix` for a single warp, whose matrices go from product to product without leaving its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .. import chunk

RESULT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, RESULT.value, 2)) for side in range(2))
ACROSS, DOWN = (gl.constexpr(gl.SliceLayout(axis, RESULT.value)) for axis in range(2))
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def as_left(x: gl.tuple) -> gl.tuple:
    return [gl.convert_layout(term, LEFT, assert_trivial=True) for term in x]


@gluon.jit
def as_right_transposed(x: gl.tuple) -> gl.tuple:
    return [gl.convert_layout(term.permute(1, 0), RIGHT, assert_trivial=True) for term in x]


@gluon.jit
def _moved(x: gl.tensor) -> gl.tensor:
    # The instruction transposes each 8 x 8 block, and renaming the axes undoes that.
    x = gl.inline_asm_elementwise("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [x], x.dtype, True, 2)
    return gl.convert_layout(x.reshape(2, 8, 2, 8).permute(0, 3, 2, 1).reshape(16, 16), RIGHT, assert_trivial=True)


@gluon.jit
def as_right(x: gl.tuple) -> gl.tuple:
    return [_moved(term) for term in x]


@gluon.jit
def product(a: gl.tuple, b: gl.tuple, total: gl.tensor) -> gl.tensor:
    if len(a) == 2:
        total = mma_v2(a[0], b[len(b) - 1], total)
    if len(b) == 2:
        total = mma_v2(a[len(a) - 1], b[0], total)
    return mma_v2(a[len(a) - 1], b[len(b) - 1], total)


@gluon.jit
def dot(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return mma_v2(a, b, gl.zeros((a.shape[0], b.shape[1]), gl.float32, RESULT))


@gluon.jit
def couple(left: gl.tensor, corner: gl.tensor, right: gl.tensor, total: gl.tensor, PRECISE: gl.constexpr) -> gl.tensor:
    corners, rights = chunk.terms(corner, gl.float16, PRECISE), chunk.terms(right, gl.float16, PRECISE)
    reach = product(as_left(chunk.terms(left, gl.float16, PRECISE)), as_right(corners), gl.zeros_like(total))
    return product(as_left(chunk.terms(reach, gl.float16, PRECISE)), as_right(rights), total)


@gluon.jit
def invert_half(minus_links: gl.tensor, live: gl.tensor, PRECISE: gl.constexpr) -> gl.tensor:
    row, column = gl.arange(0, 16, DOWN)[:, None], gl.arange(0, 16, ACROSS)[None, :]
    apart, lower = row ^ column, gl.where(row > column, minus_links, 0.0)
    inverse = gl.where(apart == 0, (row < live).to(gl.float32), gl.where(apart == 1, lower, 0.0))
    for level in gl.static_range(1, 4):
        inverse = couple(inverse, gl.where(apart >> level == 1, lower, 0.0), inverse, inverse, PRECISE)
    return inverse


@gluon.jit
def quarters(x: gl.tensor) -> gl.tuple:
    """The three 16 x 16 tiles on and below the diagonal."""
    left, right = gl.split(x.reshape(2, 16, 2, 16).permute(1, 3, 0, 2))
    first, corner = gl.split(left)
    return [gl.convert_layout(tile, RESULT, assert_trivial=True) for tile in (first, corner, gl.split(right)[1])]


@gluon.jit
def invert(links: gl.tensor, live: gl.tensor, PRECISE: gl.constexpr) -> gl.tensor:
    first, corner, second = quarters(-links)
    first, second = invert_half(first, live, PRECISE), invert_half(second, live - 16, PRECISE)
    zeros = gl.zeros_like(corner)
    tiles = gl.join(gl.join(first, couple(second, corner, first, zeros, PRECISE)), gl.join(zeros, second))
    return gl.convert_layout(tiles.permute(2, 0, 3, 1).reshape(32, 32), RESULT, assert_trivial=True)


@gluon.jit
def across(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, ACROSS)[None, :]


@gluon.jit
def down(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, DOWN)[:, None]


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def mix(
    keys: gl.shared_memory_descriptor,
    queries: gl.shared_memory_descriptor,
    g: gl.tensor,
    beta: gl.tensor,
    count: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:
    """g and beta are by row, one in each lane. The solve and the scores come transposed, as right operands."""
    M: gl.constexpr = S.householder
    row, token = gl.arange(0, 32, LANES), gl.arange(0, queries.shape[0], LANES)
    rows, tokens = gl.arange(0, 32, ACROSS)[None, :], gl.arange(0, queries.shape[0], DOWN)[:, None]
    columns = keys.permute((1, 0)).load(RIGHT)
    key_products, query_products = dot(keys.load(LEFT), columns), dot(queries.load(LEFT), columns)
    beta = gl.where(g != g, g, beta)
    if S.precise:
        length = gl.sum(gl.where(gl.arange(0, 32, DOWN)[:, None] == rows, key_products, 0.0), 1)
        beta = chunk.within_gain(beta, gl.convert_layout(length, LANES))
    decay = chunk.halves(gl.associative_scan(chunk.fixed_point(gl.where(row % M == 0, g, 0.0)), 0, _add))
    token_decay = [gl.gather(half, gl.minimum(token * M, 31), 0) for half in decay]
    total = [gl.gather(half, row * 0 + 31, 0) for half in decay]
    earlier, strength = [across(half) for half in decay], across(beta)
    links = key_products * chunk.fade_between([down(half) for half in decay], earlier) * strength
    scores = query_products * chunk.fade_between([down(half) for half in token_decay], earlier) * (strength * scale)
    scores = gl.where(rows // M <= tokens, scores, 0.0).to(keys.dtype)
    solve = as_right_transposed(chunk.terms(invert(links, count * M, S.precise), keys.dtype, S.precise))
    token_fade = gl.where(token < count, chunk.fade(token_decay) * scale, 0.0)
    write, total_fade = chunk.fade_between(total, decay) * beta, chunk.fade(total)
    return solve, as_right_transposed((scores,))[0], chunk.fade(earlier), write, across(token_fade), total_fade
