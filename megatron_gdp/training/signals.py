"""Turning SIGTERM and Ctrl-C into a stop between two steps, on which all ranks agree."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist


@contextlib.contextmanager
def stop_requests(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a function, which all ranks call together, for the signal that any of them got, or 0."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        received = number

    def agreed() -> int:
        if dist.get_world_size() == 1:
            return received
        number = torch.tensor(received, device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield agreed
