"""The prefixes that have been computed, or are being computed, as a tree of whole pages."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.attention import PAGE_TOKENS
from .pages import PagePool

# A prompt cannot know where later ones will leave it, so it also takes snapshots at this many pages, twice as many, ...
FIRST_LANDMARK = 16


@dataclass(eq=False, slots=True)
class Node:
    """A page of tokens after those of its ancestors. It stays while it has a page, a child or a claim."""

    parent: "Node | None"
    tokens: bytes
    children: dict[bytes, "Node"] = field(default_factory=dict)
    page: int | None = None
    snapshot: int | None = None  # the row that holds the recurrent state after it
    writer: "Claim | None" = None  # a prefill that has yet to get here
    claims: int = 0  # that end here


@dataclass(eq=False, slots=True)
class Claim:
    """A prefill's way through the tree. It has passed `done` nodes, and takes a snapshot after each of `stops`."""

    path: list[Node]
    done: int
    stops: set[int]

    @property
    def next_stop(self) -> int | None:
        """As a position."""
        return min(self.stops) * PAGE_TOKENS if self.stops else None


class Match(NamedTuple):
    path: list[Node]  # as far as the tree knows the tokens
    pages: list[int]  # of the longest prefix that can be continued
    snapshot: int | None  # its recurrent state
    pending: Node | None  # a longer prefix, which can be continued once this node has no writer


class PrefixCache:
    """With recurrent layers a prefix is only of use up to a snapshot, one of the rows in `snapshots`.

    A model without them has no such rows, and one without attention has pages that hold nothing. With `peeks`, a page's
    contents depend on the token after it, which is then part of its key.
    """

    def __init__(self, pool: PagePool, snapshots: range, peeks: bool = False) -> None:
        self._pool, self._recurrent, self._key_tokens = pool, bool(snapshots), PAGE_TOKENS + peeks
        self._root = Node(None, b"")
        self._by_page: dict[int, Node] = {}
        self._free_rows = list(snapshots)
        self._by_row: OrderedDict[int, Node] = OrderedDict()  # the longest unused first

    @property
    def snapshots(self) -> int:
        return len(self._by_row)

    def match(self, tokens: NDArray[np.int32], most: int) -> Match:
        """Look for up to `most` pages. A prefill that will pass the end of the match is asked for a snapshot there."""
        path: list[Node] = []
        node, hit, whole = self._root, 0, True
        for index in range(_cacheable(tokens)):
            if (child := node.children.get(self._key(tokens, index))) is None:
                break
            path.append(node := child)
            whole = whole and node.page is not None and index < most
            if whole and (node.snapshot is not None or not self._recurrent):
                hit = index + 1
        for depth in range(min(len(path), most), hit, -1):
            if (writer := path[depth - 1].writer) is not None:
                if self._recurrent:
                    writer.stops.add(depth)
                return Match(path, [], None, path[depth - 1])
        snapshot = path[hit - 1].snapshot if hit else None
        if snapshot is not None:
            self._by_row.move_to_end(snapshot)
        return Match(path, [node.page for node in path[:hit] if node.page is not None], snapshot, None)

    def claim(self, tokens: NDArray[np.int32], match: Match) -> Claim | None:
        """Announce a prefill that continues `match`, if it will add anything."""
        known, end = len(match.path), _cacheable(tokens)
        claim = Claim(list(match.path), len(match.pages), set())
        if claim.done == end:
            return None
        for index in range(known, end):
            parent, key = claim.path[-1] if index else self._root, self._key(tokens, index)
            parent.children[key] = Node(parent, key)
            claim.path.append(parent.children[key])
        claim.path[-1].claims += 1
        for node in claim.path[claim.done :]:
            node.writer = node.writer or claim
        if self._recurrent:
            landmarks = (FIRST_LANDMARK << power for power in range(end.bit_length()))
            stops = [known, *(stop for stop in landmarks if known < stop < end), end]
            claim.stops = {stop for stop in stops if stop > claim.done}
        return claim

    def advance(self, claim: Claim, position: int, pages: list[int]) -> int | None:
        """Keep the pages that a step fills, up to `position`. Returns the row for the snapshot that is due there."""
        reached = min(position // PAGE_TOKENS, len(claim.path))
        for node, page in zip(claim.path[claim.done : reached], pages[claim.done : reached], strict=True):
            if node.page is not None:  # the same bits, but due for eviction sooner
                del self._by_page[node.page]
                self._pool.forget(node.page)
            node.page, self._by_page[page] = page, node
            self._pool.keep(page, self._evict)
        self._pass(claim, reached)
        if position != claim.next_stop:
            return None
        claim.stops.remove(reached)
        node = claim.path[reached - 1]
        if node.snapshot is not None:
            return None
        if not self._free_rows:
            self._drop_snapshot(next(iter(self._by_row.values())))
        node.snapshot = self._free_rows.pop()
        self._by_row[node.snapshot] = node
        return node.snapshot

    def release(self, claim: Claim) -> None:
        """End a claim, whether or not its prefill got through."""
        self._pass(claim, len(claim.path))
        claim.path[-1].claims -= 1
        _prune(claim.path[-1])

    def clear(self) -> None:
        for page in list(self._by_page):
            self._evict(page)
            self._pool.forget(page)

    def _key(self, tokens: NDArray[np.int32], index: int) -> bytes:
        return tokens[index * PAGE_TOKENS : index * PAGE_TOKENS + self._key_tokens].tobytes()

    def _pass(self, claim: Claim, reached: int) -> None:
        for node in claim.path[claim.done : reached]:
            if node.writer is claim:
                node.writer = None
        claim.done = reached

    def _evict(self, page: int) -> None:
        node = self._by_page.pop(page)
        node.page = None
        self._drop_snapshot(node)
        _prune(node)

    def _drop_snapshot(self, node: Node) -> None:
        if node.snapshot is not None:
            del self._by_row[node.snapshot]
            self._free_rows.append(node.snapshot)
            node.snapshot = None


def _cacheable(tokens: NDArray[np.int32]) -> int:
    """The last token is always computed, for its logits."""
    return (len(tokens) - 1) // PAGE_TOKENS


def _prune(node: Node) -> None:
    while node.parent is not None and node.page is None and not node.children and not node.claims:
        del node.parent.children[node.tokens]
        node = node.parent
