"""Device functions that find a program's tokens and move tiles of heads."""

import triton
import triton.language as tl
from torch import Tensor

from ..gdp.layout import HEAD_DIM_MULTIPLE
from ..segments.kernel import load_span, prefill_part
from . import layout
from .layout import Heads

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
SPAN_TOKENS = tl.constexpr(layout.SPAN_TOKENS)
VECTOR = tl.constexpr(HEAD_DIM_MULTIPLE)

type Spaced = tuple[Tensor, int]


def spaced(view: Tensor) -> Spaced:
    """How a kernel takes a view [rows, G, members, D]: with the distance from one group to the next, in vectors."""
    return view, view.stride(1) // HEAD_DIM_MULTIPLE


def all_spaced(heads: Heads) -> tuple[Spaced | None, ...]:
    return tuple(None if view is None else spaced(view) for view in heads)


def count_tiles(spans: Tensor, tokens: int) -> int:
    return len(spans) * (layout.SPAN_TOKENS // tokens)


@triton.jit
def find_tile(segments: tl.tensor, spans: tl.tensor, index: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """The tile's first row, its tokens (none if unused) and the position of the first; its segment's rows and slot."""
    earlier = index % (SPAN_TOKENS // TOKENS) * TOKENS
    row, tokens, segment = load_span(spans, index // (SPAN_TOKENS // TOKENS))
    start, count, slot, position = prefill_part(segments, segment, 0, 1)
    row += earlier
    return row, tl.minimum(tokens - earlier, TOKENS), position + (row - start).to(tl.int32), start, count, slot


@triton.jit
def locate(heads: tl.tuple, rows: tl.tuple, group: tl.tensor, member: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Pointers to a head in some rows, and which to use. `rows` is (first row, distances from it, which are live)."""
    first, token, live = rows
    channel, spacing = tl.arange(0, S.head_tile), heads[1] * VECTOR
    offsets = (token * (spacing * S.groups) + member * S.head_dim)[:, None] + channel[None, :]
    pointers = heads[0] + (tl.cast(first, tl.int64) * S.groups + group) * spacing + offsets
    return pointers, live[:, None] & (channel < S.head_dim)[None, :]


@triton.jit
def load_heads(heads: tl.tuple, rows: tl.tuple, group: tl.tensor, member: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pointers, inside = locate(heads, rows, group, member, S)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_heads(
    heads: tl.tuple, rows: tl.tuple, group: tl.tensor, member: tl.tensor, x: tl.tensor, S: tl.constexpr
) -> None:
    pointers, inside = locate(heads, rows, group, member, S)
    tl.store(pointers, x.to(pointers.dtype.element_ty), inside)


@triton.jit
def in_pages(table: tl.tensor, position: tl.tensor, rows: tl.tuple) -> tl.tuple:
    """Where a slot's `table` puts `rows`, the first of which is at `position`."""
    first, token, live = rows
    page = tl.load(table + (position + token) // PAGE_TOKENS, live, 0)
    return first * 0, page.to(tl.int64) * PAGE_TOKENS + (position + token) % PAGE_TOKENS, live
