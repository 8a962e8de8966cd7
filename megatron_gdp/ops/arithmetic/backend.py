"""Which of a kernel and its reference runs: the tensor's device decides, and nothing falls back."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# Set only by interpreter.interpreting(), under which the CPU stands in for a GPU.
interpreted = False


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or interpreted


def first_tensor(args: tuple[object, ...]) -> Tensor:
    return args[0] if isinstance(args[0], Tensor) else first_tensor(args[1:])


@dataclass(frozen=True)
class Twins[**P, R]:
    """A kernel launcher and the eager function with the same signature and the same bits."""

    kernel: Callable[P, R]
    reference: Callable[P, R]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.kernel if uses_kernels(first_tensor(args)) else self.reference)(*args, **kwargs)
