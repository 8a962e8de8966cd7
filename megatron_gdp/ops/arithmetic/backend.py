"""Which of a kernel and its reference runs: the tensor's device decides, and nothing falls back."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# Set only by interpreter.interpreting(), under which the CPU stands in for a GPU.
interpreted = False


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or interpreted


@dataclass(frozen=True)
class Twins[**P, R]:
    """A kernel launcher and the eager function with the same signature and the same bits."""

    kernel: Callable[P, R]
    reference: Callable[P, R]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensor = next(arg for arg in args if isinstance(arg, Tensor))
        return (self.kernel if uses_kernels(tensor) else self.reference)(*args, **kwargs)
