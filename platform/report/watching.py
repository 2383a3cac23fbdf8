"""Show a network's progress while it trains somewhere else: a bar, and curves for TensorBoard and a tracker."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self

from omtseg import storage
from omtseg.errors import OmtsegError
from omtseg.report.progress import progress

POLL_SECONDS = 2.0
CURVE_SECONDS = 10.0
HPARAM_METRICS = ("final_dice", "dice", "loss")

Rows = Sequence[Mapping[str, Any]]
# It is given a network's step, the steps of its schedule, and its rows of history, of which it may know some.
Listener = Callable[[int, int, Rows], None]


class Tracker(Protocol):
    def add(self, row: Mapping[str, float]) -> None: ...
    def close(self, *, failed: bool) -> None: ...


@contextmanager
def watching(read_progress: Callable[[], Any], listener: Listener) -> Iterator[None]:
    """Pass on the content of a network's progress.json every few seconds, and once more at the end."""
    done = threading.Event()

    def watch() -> None:
        last = False
        while not last:
            last = done.wait(POLL_SECONDS)
            # Trouble with storage is for the training itself to report.
            with suppress(OmtsegError, OSError):
                if state := read_progress():
                    listener(state["step"], state["steps"], state["history"])

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Board:
    """One network's bar and curves. `folder` is TensorBoard's, and `hyperparameters` its row of the HParams table.

    An object store cannot append, so new rows go in a new file, which is named after the last step in it.
    """

    def __init__(
        self, title: str, folder: str, tracker: Tracker, hyperparameters: Mapping[str, Any] | None = None
    ) -> None:
        self._title, self._folder, self._tracker, self._hyperparameters = title, folder, tracker, hyperparameters
        self._bar = ExitStack()
        self._update_bar: Callable[..., None] | None = None
        self._rows: list[Mapping[str, Any]] = []
        self._written_step: int | None = None
        self._written_at = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(failed=error_type is not None)

    def show(self, step: int, steps: int, rows: Rows) -> None:
        """A `Listener`."""
        self.add(rows)
        if self._update_bar is None:
            self._update_bar = self._bar.enter_context(progress(self._title, steps))
        self._update_bar(step, _remark(self._rows), steps)
        if time.monotonic() - self._written_at > CURVE_SECONDS:
            self._write()

    def add(self, rows: Rows) -> None:
        """Extend the curves by the rows that lie past their end."""
        for row in rows:
            if not self._rows or row["step"] > self._rows[-1]["step"]:
                self._rows.append(row)
                self._tracker.add(_numbers(row))

    def close(self, *, failed: bool = False, final_dice: float | None = None) -> None:
        """`final_dice` is that of the finished model, with voting and clean-up."""
        if final_dice is not None:
            self.add([{"step": self._rows[-1]["step"] + 1, "final_dice": final_dice}])
        self._bar.close()
        self._write()
        self._tracker.close(failed=failed)

    def _write(self) -> None:
        with suppress(OmtsegError, OSError):  # as in `watching`
            if self._written_step is None:
                endings = [path.rpartition(".")[2] for path in storage.list_files(self._folder)]
                self._written_step = max((int(ending) for ending in endings if ending.isdigit()), default=0)
            if rows := [row for row in self._rows if row["step"] > self._written_step]:
                events = _events(rows, None if self._written_step else self._hyperparameters)
                storage.write_bytes(storage.join(self._folder, f"events.out.tfevents.{rows[-1]['step']:010d}"), events)
                self._written_step, self._written_at = rows[-1]["step"], time.monotonic()


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "fold" and isinstance(value, int | float)}


def _remark(history: Rows) -> str:
    if not history:
        return ""
    last = history[-1]
    dice = [f"validation Dice {row['dice']:.3f}, " for row in history if "dice" in row]
    waited = last["data_wait_seconds"] / last["seconds"]
    return f"loss {last['loss']:.3f}, {''.join(dice[-1:])}{waited:.0%} waiting for data"


def _events(rows: Rows, hyperparameters: Mapping[str, Any] | None) -> bytes:
    """One TensorBoard file: a curve for each column of `rows` by step, and a row of the HParams table."""
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import hparams

    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for summary in hparams(dict(hyperparameters), dict.fromkeys(HPARAM_METRICS)) if hyperparameters else ():
                writer.file_writer.add_summary(summary)
            for row in map(_numbers, rows):
                for tag in row.keys() - {"step"}:
                    writer.add_scalar(tag, row[tag], row["step"])
        return next(Path(scratch).iterdir()).read_bytes()
