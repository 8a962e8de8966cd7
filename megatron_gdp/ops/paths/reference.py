"""The table of paths in plain Python, and how the other references read it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import MAX_STEP, ROUTE_BITS, Node
from ..segments.reference import Part


def pack_route(drafts: Sequence[int]) -> int:
    return sum(draft << ROUTE_BITS * depth for depth, draft in enumerate(drafts))


def unpack_route(route: int, length: int) -> list[int]:
    return [(route >> ROUTE_BITS * depth) % MAX_STEP for depth in range(length)]


def drafts_to(node: Sequence[int]) -> list[int]:
    return unpack_route(node[Node.ROUTE], node[Node.LENGTH])


def trace(parents: Sequence[int]) -> list[list[int]]:
    """The nodes of one segment."""
    routes: list[list[int]] = []
    for draft, parent in enumerate(parents):
        routes.append([*(routes[parent] if parent >= 0 else ()), draft])
    routes += [[]] * (MAX_STEP - len(routes))
    owns = [0] * MAX_STEP
    owns[max(len(parents) - 1, 0)] = 1
    for draft in range(len(parents)):
        owns[max(last for last, route in enumerate(routes) if draft in route)] |= 2 << draft
    return [[pack_route(route), len(route), own] for route, own in zip(routes, owns, strict=True)]


def trace_paths(segments: Tensor, parents: Tensor) -> Tensor:
    table = []
    for (_, count, slot, _, _, confirmed), given in zip(segments.tolist(), parents.tolist(), strict=True):
        links = given[: count - confirmed if slot >= 0 else 0]
        table.append(trace([max(-1, min(parent, draft - 1)) for draft, parent in enumerate(links)]))
    return torch.tensor(table, dtype=torch.int32, device=segments.device).view(-1, MAX_STEP, len(Node))


class Path(NamedTuple):
    part: Part
    offsets: list[int]  # of each of its tokens, from the part's first row and from its first stored position
    shared: int = 0  # leading tokens whose outputs another path gives


def _offsets(part: Part, node: Sequence[int]) -> list[int]:
    return [*range(part.confirmed), *(part.confirmed + draft for draft in drafts_to(node))]


def unfold(parts: Sequence[Part], paths: Tensor | None) -> list[Path]:
    """The paths that give the outputs of the step parts of all segments. A chain or padding is one path."""
    unfolded = []
    for part, nodes in zip(parts, [None] * len(parts) if paths is None else paths.tolist(), strict=True):
        if nodes is None or part.slot < 0:
            unfolded.append(Path(part, list(range(part.tokens))))
            continue
        for node in nodes:
            if owns := node[Node.OWNS]:
                offsets = _offsets(part, node)
                unfolded.append(Path(part, offsets, 0 if owns & 1 else len(offsets) - owns.bit_count()))
    return unfolded


def lineages(part: Part, nodes: Tensor) -> list[list[int]]:
    """For each row of a step part, the offsets of the tokens that lead to it, and its own."""
    drafts = nodes[: part.tokens - part.confirmed].tolist()
    return [list(range(row + 1)) for row in range(part.confirmed)] + [_offsets(part, node) for node in drafts]


def finite_drafts(x: Tensor, drafted: Tensor) -> Tensor:
    """An earlier token gives a draft a weight of 0, which would make NaN of an infinity. `drafted` marks rows of x."""
    return x.masked_fill(drafted.view(-1, *[1] * (x.dim() - 1)) & ~x.isfinite(), 0)
