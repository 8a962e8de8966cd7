"""Tiles of heads in explicit layouts, and the pages as the copy engine sees them."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...arithmetic.group import swizzled
from .. import layout
from ..layout import Heads
from ..tiles import PAGE_TOKENS, VECTOR, Spaced, spaced

WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
WIDE_ROWS = gl.constexpr(16)  # that WIDE covers at once, and more than a step's tokens


def describe(view: Tensor) -> TensorDescriptor:
    """[rows, G, 1, D], read a page of one group at a time."""
    rows, groups, _, width = view.shape
    shape, strides = [rows, (groups - 1) * view.stride(1) + width], [groups * view.stride(1), 1]
    return TensorDescriptor(view, shape, strides, [layout.PAGE_TOKENS, width], swizzled(width))


def keys_and_values(heads: Heads | None) -> tuple[Spaced, Spaced] | None:
    return None if heads is None else (spaced(heads.k), spaced(heads.v))


@gluon.jit
def locate(
    heads: gl.tuple, first: gl.tensor, token: gl.tensor, group: gl.tensor, column: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """Pointers to columns of a group's heads, `token` rows after the first."""
    spacing = heads[1] * VECTOR
    return heads[0] + (first * S.groups + group) * spacing + (token * (spacing * S.groups) + column)


@gluon.jit
def complete(page: gl.shared_memory_descriptor, new: gl.tensor, known: gl.tensor, end: gl.tensor) -> None:
    """Put `new` in the rows from `known` to `end`, and zeros in the stale ones after them, since 0 * Inf is NaN."""
    row = gl.arange(0, WIDE_ROWS, gl.SliceLayout(1, WIDE))[:, None]
    pieces: gl.tuple = ()
    for first in gl.static_range(0, PAGE_TOKENS, WIDE_ROWS):
        piece = page.slice(first, WIDE_ROWS).load(WIDE)
        pieces += (gl.where(row < known - first, piece, gl.where(row < end - first, new, 0.0).to(page.dtype)),)
    for index in gl.static_range(len(pieces)):
        page.slice(index * WIDE_ROWS, WIDE_ROWS).store(pieces[index])
