"""Who holds which page of keys and values. Only numbers change here; the pages are in the context."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from ..ops.attention import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is free, in use by one or more samples, or idle: unused, but kept until its room is needed."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._users = [0] * pages
        self._kept: dict[int, Callable[[int], None]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        return len(self._users) - self.available

    @property
    def kept(self) -> int:
        return len(self._kept)

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            page = next(iter(self._idle))
            self._kept[page](page)
            self.forget(page)
        pages = [self._free.pop() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last first, so that a sequence loses its end before its beginning.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._kept:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def keep(self, page: int, on_eviction: Callable[[int], None]) -> None:
        """Let a page that is in use outlive its users."""
        self._kept[page] = on_eviction

    def forget(self, page: int) -> None:
        del self._kept[page]
        if not self._users[page]:
            del self._idle[page]
            self._free.append(page)
