"""Device functions that write and read the table of paths, and the kernel that writes it for any batch.

A depth counts tokens from a path's first draft, and an offset counts rows, or stored positions, from its segment's
first draft. Confirmed tokens have negative ones, and there the two are equal.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import batch
from ..arithmetic.launch import await_inputs, launch
from ..batch import Node
from ..segments.kernel import COLUMNS, CONFIRMED, COUNT, SLOT

NODES, BITS, NODE_COLUMNS = tl.constexpr(batch.MAX_STEP), tl.constexpr(batch.ROUTE_BITS), tl.constexpr(len(Node))
ROUTE, LENGTH, OWNS = (tl.constexpr(int(column)) for column in Node)


@triton.jit
def offset_at(route: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Past the route's end it is 0."""
    return tl.where(depth < 0, depth, (route >> tl.minimum(tl.maximum(depth, 0), NODES) * BITS) & (NODES - 1))


@triton.jit
def load_node(paths: tl.tensor, segment: tl.tensor, draft: tl.tensor) -> tl.tuple:
    """Route, length and owned rows. A confirmed token has the route 0 and a length of one more than its offset."""
    draft = tl.cast(draft, tl.int32)
    node, drafted = paths + (segment * NODES + draft) * NODE_COLUMNS, (draft >= 0) & (draft < NODES)
    length = tl.where(drafted, tl.load(node + LENGTH, drafted, 0), draft + 1)
    return tl.load(node + ROUTE, drafted, 0), length, tl.load(node + OWNS, drafted, 0)


@triton.jit
def owned(owns: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return ((owns >> tl.minimum(tl.maximum(offset + 1, 0), NODES)) & 1) != 0


@triton.jit
def finite_drafts(x: tl.tensor, confirmed: tl.tensor) -> tl.tensor:
    return tl.where(confirmed | (tl.abs(x) < float("inf")), x, 0.0)


@triton.jit
def pack_links(parents: tl.tensor, places: tl.tensor, used: tl.tensor) -> tl.tensor:
    """The parents of a tree's drafts in one number, each moved into its range."""
    return tl.sum(tl.where(used, (tl.maximum(tl.minimum(parents, places - 1), -1) + 1) << places * BITS, 0))


@triton.jit
def climb(links: tl.tensor, count: tl.tensor) -> tl.tuple:
    """For each of NODES drafts, of which `count` exist: its route, its length, and its path's rows as in Node.OWNS."""
    drafts = tl.arange(0, NODES)
    node = tl.where(drafts < count, drafts, -1)
    route, length, members = drafts * 0, drafts * 0, ((drafts < count) | (drafts == 0)).to(tl.int32)
    for _ in tl.static_range(NODES - 1):
        below = node >= 0
        route = tl.where(below, (route << BITS) | node, route)
        length += below.to(tl.int32)
        members |= tl.where(below, 1 << (node + 1), 0)
        node = tl.where(below, offset_at(links, node) - 1, -1)
    return route, length, members


@triton.jit
def store_nodes(paths: tl.tensor, segment: tl.tensor, links: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Write one segment's nodes, and return their lengths."""
    route, length, members = climb(links, count)
    drafts, bits = tl.arange(0, NODES), tl.arange(0, NODES)[None, :]
    owners = tl.max(tl.where(((members[:, None] >> bits) & 1) != 0, drafts[:, None], -1), 0)
    nodes = paths + (segment * NODES + drafts) * NODE_COLUMNS
    tl.store(nodes + ROUTE, route)
    tl.store(nodes + LENGTH, length)
    tl.store(nodes + OWNS, tl.sum(tl.where(owners[None, :] == drafts[:, None], 1 << bits, 0), 1))
    return length


@triton.jit(do_not_specialize=["width"])
def trace_kernel(segments: tl.tensor, parents: tl.tensor, paths: tl.tensor, width: tl.tensor) -> None:
    await_inputs()
    segment, drafts = tl.program_id(0), tl.arange(0, NODES)
    segments += segment * COLUMNS
    count = tl.minimum(tl.load(segments + COUNT) - tl.load(segments + CONFIRMED), width)
    count = tl.where(tl.load(segments + SLOT) < 0, 0, count)
    links = pack_links(tl.load(parents + segment * width + drafts, drafts < count, 0), drafts, drafts < count)
    store_nodes(paths, segment, links, count)


def trace_paths(segments: Tensor, parents: Tensor) -> Tensor:
    paths = segments.new_empty((len(segments), batch.MAX_STEP, len(Node)))
    launch(trace_kernel, (len(segments),), segments, parents, paths, parents.shape[1], num_warps=1, early=True)
    return paths
