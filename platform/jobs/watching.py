"""Show a network's progress while it trains somewhere else: a bar, and TensorBoard curves."""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omtseg.data import storage
from omtseg.errors import OmtsegError
from omtseg.jobs.progress import progress
from omtseg.jobs.run import Run

POLL_SECONDS = 2.0
CURVE_SECONDS = 30.0


@contextmanager
def watching(run: Run, key: str, name: str, steps: int) -> Iterator[None]:
    done = threading.Event()
    curves = run.path("tensorboard", f"{name.replace(' ', '-')}-{key[:6]}")

    def watch() -> None:
        written, written_at = 0, time.monotonic()
        with progress(f"Training {name}", steps) as update:
            while True:
                last = done.wait(POLL_SECONDS)
                # Trouble with storage is for the training itself to report.
                with suppress(OmtsegError, OSError):
                    if state := run.read("networks", key, "progress.json"):
                        history = state["history"]
                        update(state["step"], _remark(history), state["steps"])
                        if history[written:] and (last or time.monotonic() - written_at > CURVE_SECONDS):
                            _write_curves(curves, history[written:])
                            written, written_at = len(history), time.monotonic()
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
    return f"loss {last['loss']:.3f}, {''.join(dice[-1:])}{last['data_wait_seconds'] / last['seconds']:.0%} waiting for data"


def _write_curves(folder: str, rows: Sequence[dict[str, Any]]) -> None:
    """Add one events file, since an object store cannot append."""
    from tensorboardX import SummaryWriter

    if rows[0]["epoch"] == 1:
        storage.remove_tree(folder)  # a resumed run writes its whole history again
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for row in rows:
                for tag in row.keys() - {"epoch", "step"}:
                    writer.add_scalar(tag, row[tag], row["epoch"])
        data = next(Path(scratch).iterdir()).read_bytes()
    storage.write_bytes(storage.join(folder, f"events.out.tfevents.{rows[0]['epoch']:010d}"), data)
