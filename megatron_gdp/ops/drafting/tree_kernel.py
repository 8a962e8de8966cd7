"""Grow draft trees by one depth: one program ranks an entry's nodes and their new children."""

import triton
import triton.language as tl
from torch import Tensor

from ..arithmetic.launch import await_inputs, launch
from ..batch import MAX_STEP
from ..logprobs.rank import NO_KEY, rank_key
from ..logprobs.softmax import INFINITY
from .tables import Frontier, Tree


@triton.jit
def _gather(chosen: tl.tensor, values: tl.tensor, missing: tl.constexpr) -> tl.tensor:
    """For each row of the mask `chosen`, the one value that it marks, or `missing`, which no value is below."""
    return tl.max(tl.where(chosen, values[None, :], missing), 1)


@triton.jit(do_not_specialize=["nodes", "fan"])
def grow_kernel(
    children: tl.tensor,
    logprobs: tl.tensor,
    anchors: tl.tensor,
    old: tl.tuple | None,
    new: tl.tuple,
    row_tokens: tl.tensor,
    sources: tl.tensor,
    rows: tl.tensor,
    nodes: tl.tensor,
    fan: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The candidates are the old nodes, in the first LANES places, and then the children of each expanded one."""
    await_inputs()
    entry, lanes, index = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, LANES * LANES)
    branch, child = index // LANES - 1, index % LANES
    fresh = (branch >= 0) & (branch < fan) & (child < fan)
    at = (entry * fan + branch) * fan + child
    tokens, scores = tl.load(children + at, fresh, -1), tl.load(logprobs + at, fresh, 0.0)
    scores = tl.where(scores == scores, tl.minimum(scores, 0.0), -INFINITY)
    if old is None:
        parents, earlier_rows = tl.full(index.shape, -1, tl.int32), fan
        valid = fresh & (branch == 0)
    else:
        parents, earlier_rows = tl.load(old[3] + entry * fan + branch, fresh, -1), 1 + nodes
        scores += tl.load(old[2] + entry * nodes + parents, parents >= 0, 0.0)
        kept = index < nodes
        tokens = tl.where(kept, tl.load(old[0] + entry * nodes + index, kept, -1), tokens)
        valid = (parents >= 0) | (kept & (tokens >= 0))
        parents = tl.where(kept, tl.load(old[1] + entry * nodes + index, kept, -1), parents)
        scores = tl.where(kept, tl.load(old[2] + entry * nodes + index, kept, 0.0), scores)

    keys = tl.where(valid, rank_key(scores, index), NO_KEY)
    ranks = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
    chosen = (ranks[None, :] == lanes[:, None]) & valid[None, :] & (lanes < nodes)[:, None]
    tokens, old_parents = _gather(chosen, tokens, -1), _gather(chosen, parents, -1)
    at, inside = entry * nodes + lanes, lanes < nodes
    tl.store(new[0] + at, tokens, inside)
    tl.store(new[1] + at, _gather(index[None, :] == old_parents[:, None], ranks, -1), inside)
    tl.store(new[2] + at, _gather(chosen, scores, -INFINITY), inside)

    deepest = _gather(chosen, index, -1) >= LANES
    order = tl.cumsum(deepest.to(tl.int32), 0) - 1
    expanded = _gather((order[None, :] == lanes[:, None]) & deepest[None, :], lanes, -1)
    first = entry * (1 + nodes)
    tl.store(new[3] + entry * fan + lanes, expanded, lanes < fan)
    tl.store(rows + entry * fan + lanes, first + 1 + expanded, lanes < fan)
    tl.store(row_tokens + first, tl.load(anchors + entry * fan))
    tl.store(row_tokens + first + 1 + lanes, tl.maximum(tokens, 0), inside)
    tl.store(sources + first, tl.num_programs(0) * earlier_rows + entry)
    tl.store(sources + first + 1 + lanes, entry * earlier_rows + 1 + old_parents, inside)


def grow_tree(children: Tensor, logprobs: Tensor, anchors: Tensor, tree: Tree | None, nodes: int) -> Frontier:
    fan = children.shape[1]
    entries = len(children) // fan
    grown, *inputs = frontier = Frontier.empty(entries, nodes, fan, children.device)
    arguments = children, logprobs, anchors, None if tree is None else tuple(tree), tuple(grown), *inputs
    launch(grow_kernel, (entries,), *arguments, nodes, fan, MAX_STEP, early=True)
    return frontier
