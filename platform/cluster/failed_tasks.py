"""The errors of a Dataset's failed tasks. Ray Data gives them only to its log, when it is told to carry on."""

import logging
import textwrap
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omtseg.report.progress import say

_EXECUTOR_LOG = "ray.data._internal.execution.streaming_executor_state"


@contextmanager
def reporting(dataset: Any, description: str, errors: list[BaseException]) -> Iterator[None]:
    """Let `dataset` carry on past failed tasks. Each is told to the user as it fails, and its error joins `errors`."""
    name = uuid.uuid4().hex
    dataset.set_name(name)
    dataset.context.max_errored_blocks = -1

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Folds run Datasets side by side, each in a thread that bears its name.
            if name in (record.threadName or "") and record.exc_info and (error := record.exc_info[1]):
                errors.append(error)
                cause = textwrap.shorten(str(getattr(error, "cause", error)), 200)
                say(f"{description}: a task failed with {type(error).__name__}: {cause}")

    log, listener = logging.getLogger(_EXECUTOR_LOG), Listener()
    log.setLevel(logging.ERROR)
    log.propagate = False
    log.addHandler(listener)
    try:
        yield
    finally:
        log.removeHandler(listener)


def is_loss(error: BaseException) -> bool:
    """Whether a worker, a node or a result on one was lost, so that another try may succeed."""
    from ray import exceptions

    losses = (
        exceptions.WorkerCrashedError,
        exceptions.OutOfMemoryError,
        exceptions.NodeDiedError,
        exceptions.LocalRayletDiedError,
        exceptions.RayActorError,
        exceptions.ObjectLostError,
    )
    return isinstance(error, losses) or isinstance(getattr(error, "cause", None), losses)
