"""Gives a sample its pages and its first state: from the prefix cache, from its request's leader, or from nothing."""

from enum import Enum, auto
from typing import NamedTuple

from ..ops.attention import PAGE_TOKENS
from .context import Admission, Pools
from .pages import PagePool, pages_for
from .prefix_cache import Match, PrefixCache
from .samples import Sample
from .schedule import Schedule
from .stats import Stats

SPARE_PAGES = 3  # taken early while pages are plenty, so that few steps have to upload any


class Reach(NamedTuple):
    """What a learned drafter asks of the pages that it shares with the model."""

    tokens: int = 0  # that it writes past the model's last
    peeks: bool = False  # what it keeps for a token depends on the next one


class Start(Enum):
    DONE = auto()
    LATER = auto()  # another sample is computing what it needs
    NO_ROOM = auto()


class Memory:
    """A page is free once the last step that uses it is launched: the device runs whatever reuses it after that."""

    def __init__(self, pools: Pools, caching: bool, stats: Stats, reach: Reach) -> None:
        self.reach, self._stats, self._plenty = reach, stats, pools.slots * SPARE_PAGES
        self.pool = PagePool(pools.pages)
        self.cache = PrefixCache(self.pool, range(pools.slots, pools.slots + pools.snapshots), reach.peeks)
        self._caching = caching

    def start(self, sample: Sample, headroom: int, step: Schedule) -> Start:
        """Take pages for all the tokens that it has, if that leaves `headroom` pages."""
        request = sample.request
        leader = request.leader if sample.fresh else None
        if (leader and leader.position < sample.length - 1) or (sample.awaits and sample.awaits.writer):
            return Start.LATER
        if sample.awaited or self.pool.available < sample.lacks + headroom:
            return Start.NO_ROOM
        tokens, match = sample.tokens, Match([], [], None, None)
        caching = self._caching and request.cacheable and not leader
        if caching:
            # Prompt logprobs come from hidden rows, which the cache does not keep.
            most = request.scored if request.scored < len(request.prompt) - 1 else sample.length
            match = self.cache.match(tokens, most // PAGE_TOKENS)
        sample.awaits = match.pending
        if match.pending:
            return Start.LATER

        position = leader.position if leader else len(match.pages) * PAGE_TOKENS
        shared = leader.pages[: position // PAGE_TOKENS] if leader else match.pages
        # One that was preempted near the end of a page would otherwise be so again at once.
        length = min(sample.length + 1 + self.reach.tokens + PAGE_TOKENS * sample.preempted, request.limit)
        available = self.pool.available
        self.pool.share(shared)
        sample.lacks = pages_for(length - 1) - len(shared) + available - self.pool.available
        if available < sample.lacks + headroom:
            self.pool.release(shared)
            return Start.NO_ROOM
        # The claim comes first, since taking pages may evict the end of the match.
        sample.claim = self.cache.claim(tokens, match) if caching else None
        sample.started, sample.position, sample.pages, sample.lacks = True, position, shared, 0
        step.new_pages += [(sample.slot, index, page) for index, page in enumerate(shared)]
        self.grow(sample, length, step)

        if leader:
            step.state_copies.append((leader.slot, sample.slot))
            if position % PAGE_TOKENS:
                step.page_copies.append((leader.pages[position // PAGE_TOKENS], sample.pages[position // PAGE_TOKENS]))
        elif match.snapshot is not None:
            step.state_copies.append((match.snapshot, sample.slot))
        step.uses_cache |= caching
        output = sample.output
        step.admissions.append(
            Admission(
                sample.slot,
                tokens,
                request.params,
                len(request.prompt),
                request.limit,
                position,
                output.seed,
                output.sample_index,
            )
        )
        if not sample.preempted:
            self._count(sample, leader)
        if request.params.n > 1 and not leader and not output.token_ids and position < sample.length - 1:
            request.leader = sample
        return Start.DONE

    def grow(self, sample: Sample, length: int, step: Schedule) -> bool:
        """Add pages for a sequence of `length` tokens, whose last one needs none. False if there are too few."""
        held, most = len(sample.pages), pages_for(sample.request.limit - 1)
        count = min(pages_for(length - 1), most) - held
        if count > self.pool.available:
            return False
        if self.pool.available - count > self._plenty:
            count = min(count + SPARE_PAGES, most - held)
        pages = self.pool.take(count)
        step.new_pages += [(sample.slot, index, page) for index, page in enumerate(pages, held)]
        sample.pages += pages
        sample.room = len(sample.pages) * PAGE_TOKENS + 1 if len(sample.pages) < most else 2**62
        return True

    def publish(self, sample: Sample, step: Schedule) -> None:
        """Offer later steps what this step prefills."""
        if (claim := sample.claim) is not None:
            step.uses_cache = True
            if (row := self.cache.advance(claim, sample.position, sample.pages)) is not None:
                step.snapshots[row] = sample.slot
            if claim.done == len(claim.path):
                self.revoke(sample)

    def revoke(self, sample: Sample) -> None:
        """Let it add nothing more to the cache."""
        if sample.claim is not None:
            self.cache.release(sample.claim)
            sample.claim = None

    def stop(self, sample: Sample) -> None:
        """Undo `start`."""
        self.revoke(sample)
        self.pool.release(sample.pages)
        sample.pages, sample.started, sample.decoding = [], False, False
        if sample.request.leader is sample:
            sample.request.leader = None

    def _count(self, sample: Sample, leader: Sample | None) -> None:
        stats = self._stats
        sample.output.cached_tokens = leader.output.cached_tokens if leader else sample.position
        if leader:
            stats.forks += 1
        else:
            stats.prompt_tokens += sample.length
            stats.cached_tokens += sample.position
            stats.cache_hits += sample.position > 0
