"""A request's text, decoded as its tokens arrive and cut at the first stop string."""

from collections.abc import Collection

from ..models import TextStream


class OutputText:
    """Gives out text only once it cannot turn out to be part of a stop string."""

    def __init__(self, stream: TextStream, stops: Collection[str]) -> None:
        self._stream = stream
        self._stops = stops
        self._held = ""
        self.stopped = False

    def step(self, token_id: int) -> str:
        piece = self._stream.step(token_id)
        return self._release(piece) if self._stops else piece

    def flush(self) -> str:
        """The rest, when no more tokens will come."""
        return "" if self.stopped else self._release(self._stream.flush()) + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        for safe in range(len(text) + 1):
            self._held = text[safe:]
            if any(stop.startswith(self._held) for stop in self._stops):
                break
        return text[:safe]
