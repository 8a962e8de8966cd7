"""What the bookkeeping of a learned drafter reads and writes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Column
from ..sampling import Draw


class Store(NamedTuple):
    """The drafts that wait for each slot's next step, [slots, drafts]."""

    tokens: Tensor  # int32; -1 for none
    parents: Tensor  # int32
    confidences: Tensor  # fp32: the chance of a draft, if those before it are right

    @classmethod
    def allocate(cls, slots: int, drafts: int, device: torch.device) -> "Store":
        dtypes = torch.int32, torch.int32, torch.float32
        return cls(*(torch.zeros(slots, drafts, dtype=dtype, device=device) for dtype in dtypes))


class Ahead(NamedTuple):
    """The work of a drafter after it has caught up with the model."""

    depths: int  # positions to pick tokens for
    passes: int = 0
    rows: int = 1  # of an entry in a pass
    offset: int = -1  # of the first pass's position from the sequence's length
    stride: int = 1  # of each pass's position from the one before
    fan: int = 1  # rows of an entry that pick at each depth


class Following(NamedTuple):
    """A drafter's view of a step that has been committed. Each pass has a segment table of its own."""

    tokens: Tensor  # [rows]: the token after each committed row, and 0 for the others
    sources: Tensor  # [rows]: the row of the model's pass that each one reads; an accepted path becomes consecutive
    segments: Tensor  # the committed rows, as confirmed tokens
    slots: Tensor  # [entries]: -1 unless the entry has drafts to make
    ahead: Tensor  # [passes, entries, len(Column)]; padding where the sequence's last page could not hold a pass
    last_rows: Tensor  # [entries * fan], as are the rest: the last committed row
    anchors: Tensor  # the sequence's last token
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    sample_indices: Tensor
    positions: Tensor  # [depths, entries * fan]

    @classmethod
    def empty(cls, entries: int, rows: int, segments: int, ahead: Ahead, device: torch.device) -> "Following":
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape or (entries * ahead.fan,), dtype=dtype, device=device)

        # An even number of segments keeps every pass's table aligned to 16 bytes, so one compiled kernel serves them.
        return cls(
            tokens=new(torch.int64, rows),
            sources=new(torch.int64, rows),
            segments=new(torch.int32, segments, len(Column)),
            slots=new(torch.int32, entries),
            ahead=new(torch.int32, ahead.passes, entries + entries % 2, len(Column))[:, :entries],
            last_rows=new(torch.int64),
            anchors=new(torch.int64),
            temperature=new(torch.float32),
            top_k=new(torch.int32),
            top_p=new(torch.float32),
            min_p=new(torch.float32),
            seeds=new(torch.int64),
            sample_indices=new(torch.int32),
            positions=new(torch.int32, ahead.depths, entries * ahead.fan),
        )

    def draw(self, depth: int) -> Draw:
        settings = self.temperature, self.top_k, self.top_p, self.min_p
        return Draw(*settings, self.seeds, self.sample_indices, self.positions[depth])


class Tree(NamedTuple):
    """The best nodes so far, [entries, nodes], the best first. A parent comes before its children."""

    tokens: Tensor  # int32; -1 for none
    parents: Tensor  # int32; -1 for the sequence's last token
    scores: Tensor  # fp32: the log of the product of the probabilities on the node's path
    expanded: Tensor  # int32 [entries, fan]: the best nodes of the last depth, or -1


class Frontier(NamedTuple):
    """A tree, and the inputs of its pass, in which an entry has the last committed row and then a row for each node."""

    tree: Tree
    tokens: Tensor  # [entries * (1 + nodes)]; the first row's is the anchor
    sources: Tensor  # the same: a row of the pass before, or past its rows, the entry's last committed row
    rows: Tensor  # [entries * fan]: those of the nodes to expand

    @classmethod
    def empty(cls, entries: int, nodes: int, fan: int, device: torch.device) -> "Frontier":
        sizes = (nodes, torch.int32), (nodes, torch.int32), (nodes, torch.float32), (fan, torch.int32)
        tree = Tree(*(torch.empty(entries, size, dtype=dtype, device=device) for size, dtype in sizes))
        rows = (torch.empty(entries * size, dtype=torch.int64, device=device) for size in (1 + nodes, 1 + nodes, fan))
        return cls(tree, *rows)
