"""Counts of what ran on our kernels."""

from dataclasses import dataclass


@dataclass(eq=False)
class Calls:
    """Calls from Python: a CUDA graph counts when it is captured, and not when it is replayed."""

    forward: int = 0
    input_gradient: int = 0
    weight_gradient: int = 0
    norm: int = 0
    norm_gradient: int = 0

    @property
    def gemms(self) -> int:
        return self.forward + self.input_gradient + self.weight_gradient


# Those of every open context, on any thread. One appears again while a backward that it began is running.
counting: list[Calls] = []


def count(kind: str) -> None:
    for calls in set(counting):
        vars(calls)[kind] += 1
