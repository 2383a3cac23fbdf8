"""What a job did and how it ended, saved as status.json."""

import contextlib
import json
import logging
import platform
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from omtseg import storage
from omtseg.config.task import Task
from omtseg.errors import Failure, OmtsegError
from omtseg.report.page import write_report
from omtseg.report.saved import STATUS_FORMAT
from omtseg.storage.outputs import OutputFolder

_PACKAGES = ("omtseg", "torch", "ray", "monai", "numpy", "scipy", "numba", "nibabel")


@dataclass(kw_only=True)
class Status:
    """A job appends to `notes` and to `failures`, whose items are {"case": ..., "message": ...}.

    `outcome` is running, finished, failed or interrupted. The report takes its regions and colours from `task`.
    """

    folder: str
    command: str
    settings: dict[str, Any]
    versions: dict[str, str]
    start: str
    seconds: float = 0.0
    outcome: str = "running"
    error: str = ""
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    _task: Task | None = None

    @property
    def task(self) -> Task | None:
        return self._task

    @task.setter
    def task(self, task: Task | None) -> None:
        """It is saved at once, for the report on a job that is still running or was killed."""
        self._task = task
        _save(self)


@contextlib.contextmanager
def recording(folder: str, command: str, settings: Mapping[str, Any] | None = None) -> Iterator[Status]:
    """Write FOLDER/status.json on entry, and it and FOLDER/report.html on exit, however the job ends.

    The first write finds an unwritable folder before any work is done, and tells of a job that was killed outright.
    """
    status = Status(
        folder=folder,
        command=command,
        settings=dict(settings or {}),
        versions=_versions(),
        start=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    began = time.monotonic()
    _save(status)
    try:
        yield status
        status.outcome = "finished"
    except Exception as error:
        status.outcome = "failed"
        status.error = str(error) if isinstance(error, OmtsegError) else traceback.format_exc()
        raise
    except BaseException:
        status.outcome = "interrupted"
        raise
    finally:
        status.seconds = round(time.monotonic() - began, 2)
        try:
            _save(status)
            write_report(folder)
        except Exception as error:  # The job's own result or exception matters more than its report.
            if not (isinstance(error, storage.OutageError) and status.outcome == "failed"):
                logging.getLogger(__name__).warning(
                    "The report in %s could not be written: %s. `omtseg report` tries again.",
                    folder,
                    str(error).rstrip("."),
                )


def _save(status: Status) -> None:
    saved = {key: value for key, value in vars(status).items() if key not in ("folder", "_task")}
    saved["task"] = status.task.model_dump(mode="json") if status.task else None
    text = json.dumps({"format": STATUS_FORMAT, **saved}, indent=2, default=str)
    OutputFolder(status.folder).write("status.json", text.encode())


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
