"""Legs of work that take turns on two CUDA streams, and wait for each other only where one hands something on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch


@functools.cache
def _partner(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same one, since the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(stream.device)


class Relay:
    """The last leg runs on the caller's stream. A single leg, or any on a CPU, simply runs."""

    def __init__(self, device: torch.device, legs: int) -> None:
        own = torch.cuda.current_stream(device) if legs > 1 and device.type == "cuda" else None
        self._streams, self._left = [] if own is None else [own, _partner(own)], legs
        self._given: dict[str, torch.cuda.Event] = {}

    def __enter__(self) -> Self:
        if self._streams:
            self._streams[1].wait_stream(self._streams[0])
        return self

    def __exit__(self, *error: object) -> None:
        if self._streams:
            self._streams[0].wait_stream(self._streams[1])

    @contextmanager
    def leg(self) -> Iterator[None]:
        """What is allocated inside must stay inside."""
        self._left -= 1
        with torch.cuda.stream(self._streams[self._left % 2] if self._streams else None):
            yield

    def give(self, name: str) -> None:
        if self._streams:
            self._given[name] = torch.cuda.current_stream().record_event()

    def take(self, name: str) -> None:
        """Wait until the leg before, if there is one, has given this."""
        if name in self._given:
            self._given[name].wait()
