"""How far the input has been read: a bar on a terminal, and otherwise a plain line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

BAR_SECONDS, LINE_SECONDS = 0.1, 10.0


@contextlib.contextmanager
def show_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the bytes done, and is cheap enough to call for each document."""
    console = Console(stderr=True, highlight=False, markup=False)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    task, shown = bar.add_task("", total=total or None), time.monotonic()
    interval = BAR_SECONDS if console.is_terminal else LINE_SECONDS

    def update(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= interval:
            shown = time.monotonic()
            bar.update(task, completed=done)
            if not bar.live.is_started:
                console.print(f"read {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update
