"""Show a network's progress while it trains somewhere else: a bar, and TensorBoard curves."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omtseg import storage
from omtseg.errors import OmtsegError
from omtseg.report.progress import progress

POLL_SECONDS = 2.0
CURVE_SECONDS = 30.0
HPARAM_METRICS = ("final_dice", "dice", "loss")


@contextmanager
def watching(read_progress: Callable[[], Any], curves: str, name: str, steps: int) -> Iterator[None]:
    """`read_progress` gives the content of the network's progress.json, and `curves` is its TensorBoard folder."""
    done = threading.Event()

    def watch() -> None:
        written_at = time.monotonic()
        with progress(f"Training {name}", steps) as update:
            while True:
                last = done.wait(POLL_SECONDS)
                # Trouble with storage is for the training itself to report.
                with suppress(OmtsegError, OSError):
                    if state := read_progress():
                        history = state["history"]
                        update(state["step"], _remark(history), state["steps"])
                        if last or time.monotonic() - written_at > CURVE_SECONDS:
                            _add_curves(curves, history)
                            written_at = time.monotonic()
                if last:
                    return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _remark(history: Sequence[dict[str, Any]]) -> str:
    if not history:
        return ""
    last = history[-1]
    dice = [f"validation Dice {row['dice']:.3f}, " for row in history if "dice" in row]
    waited = last["data_wait_seconds"] / last["seconds"]
    return f"loss {last['loss']:.3f}, {''.join(dice[-1:])}{waited:.0%} waiting for data"


def _add_curves(folder: str, history: Sequence[dict[str, Any]]) -> None:
    """An object store cannot append, so new epochs go in a new file, which is named after the last of them."""
    endings = [path.rpartition(".")[2] for path in storage.list_files(folder)]
    written = max((int(ending) for ending in endings if ending.isdigit()), default=0)
    if history[written:]:
        write_events(folder, len(history), history[written:])


def write_events(
    folder: str, number: int, rows: Sequence[Mapping[str, Any]], hyperparameters: Mapping[str, Any] | None = None
) -> None:
    """Write one TensorBoard file: a curve for each column of `rows` by epoch, and a row of the HParams table."""
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import hparams

    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for summary in hparams(dict(hyperparameters), dict.fromkeys(HPARAM_METRICS)) if hyperparameters else ():
                writer.file_writer.add_summary(summary)
            for row in rows:
                for tag in row.keys() - {"epoch", "step", "fold", "network"}:
                    writer.add_scalar(tag, row[tag], row["epoch"])
        data = next(Path(scratch).iterdir()).read_bytes()
    storage.write_bytes(storage.join(folder, f"events.out.tfevents.{number:010d}"), data)
