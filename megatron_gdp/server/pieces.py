"""Joins a sample's deltas until they are worth sending. A piece costs both processes more than a token does."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .messages import Piece, Tops

if TYPE_CHECKING:
    from ..inference import Delta

PAUSE_SECONDS = 0.005  # between two pieces of a stream
PIECES_A_SECOND = 5000  # of all streams together, which leaves the HTTP process time for new requests


@dataclass(slots=True)
class _Held:
    due: float
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    tops: Tops = field(default_factory=list)


class Joiner:
    """A sample's first and last deltas go at once. Those between wait for a pause, or for the last if not streamed."""

    def __init__(self) -> None:
        self.streamed: set[int] = set()  # request ids
        self._held: dict[tuple[int, int], _Held] = {}

    def pieces(self, deltas: "list[Delta]", now: float) -> list[Piece]:
        """Those that are due after a step that gave `deltas`."""
        pieces: list[Piece] = []
        later = now + max(PAUSE_SECONDS, len(deltas) / PIECES_A_SECOND)
        for delta in deltas:
            key, opening = (delta.index, delta.sample_index), None
            if (held := self._held.get(key)) is None:
                held = self._held[key] = _Held(now)
                opening = delta.cached_tokens, delta.prompt_logprobs, delta.prompt_top_logprobs
            held.token_ids += delta.token_ids
            held.text += delta.text
            held.logprobs += delta.logprobs
            if delta.top_logprobs:
                held.tops += delta.top_logprobs
            if delta.finish_reason:
                del self._held[key]
            elif now >= held.due:
                self._held[key] = _Held(later if delta.index in self.streamed else math.inf)
            else:
                continue
            pieces.append((*key, held.token_ids, held.text, held.logprobs, held.tops, delta.finish_reason, opening))
        return pieces
