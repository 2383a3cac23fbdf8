"""Progress on standard error: bars on a terminal, and an occasional line in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_SECONDS = 30.0

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    MofNCompleteColumn(),
    TimeRemainingColumn(),
    TextColumn("{task.fields[remark]}", markup=False),
    console=_console,
    refresh_per_second=2,
    transient=True,
)
_lock = threading.Lock()  # folds show their bars from several threads


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `update(done, remark="", total=None)`."""
    with _lock:
        if _console.is_terminal:
            _bars.start()
        task = _bars.add_task(description, total=total, remark="")
    started = logged = time.monotonic()
    line = f"{description}: 0/{total}"

    def update(done: int, remark: str = "", total: int = total) -> None:
        nonlocal logged, line
        _bars.update(task, completed=done, total=total, remark=remark)
        line = f"{description}: {done}/{total} {remark}".rstrip()
        if not _console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            say(line)

    try:
        yield update
    finally:
        with _lock:
            _bars.remove_task(task)
            if _console.is_terminal and not _bars.tasks:
                _bars.stop()
        say(f"{line} ({time.monotonic() - started:.0f} s)")
