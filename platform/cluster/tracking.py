"""Send curves to MLflow or Weights & Biases, through Ray's own logger callbacks.

They are called from the command's process, and not by Tune, so that `train` has them too, they are given only settings
and numbers, and a tracker that fails ends no training.
"""

import importlib.util
import os
import textwrap
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from omtseg import storage
from omtseg.cluster import connection
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import InputError
from omtseg.report.progress import say

UPLOAD_SECONDS = 60  # the longest that a finished network waits for W&B


def check_tracker(settings: Settings, run_folder: str) -> None:
    """Refuse a tracker that is not installed, or that cannot be set up."""
    if (tracker := settings.train.tracker) == "none":
        return
    if importlib.util.find_spec(tracker) is None:
        raise InputError(f"train.tracker is {tracker}, which is not installed. Run `pip install {tracker}`.")
    if connection.ray_allowed():
        connection.connect()  # before Ray is imported
    elif tracker == "wandb":
        raise InputError(f"train.tracker is wandb, which needs Ray. Unset {connection.NO_RAY}.")
    try:
        _callback(tracker, storage.name(run_folder)).setup()
    except Exception as error:  # each tracker has its own
        raise InputError(f"train.tracker is {tracker}, which could not be set up: {error}") from None


def _callback(tracker: str, run_name: str) -> Any:
    if tracker == "mlflow":
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        return MLflowLoggerCallback(experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", run_name))
    from ray.air.integrations.wandb import WandbLoggerCallback

    # It logs from an actor, which on a joined cluster lacks the variables that say where the curves may go.
    variables = {"mode": "WANDB_MODE", "base_url": "WANDB_BASE_URL", "entity": "WANDB_ENTITY", "root_dir": "WANDB_DIR"}
    destination = {option: os.environ[name] for option, name in variables.items() if name in os.environ}
    # The actor's machine is not the one that trains, so its description and its load would mislead.
    settings = {**destination, "x_disable_meta": True, "x_disable_stats": True}
    project = os.environ.get("WANDB_PROJECT", "omtseg")
    return WandbLoggerCallback(project=project, settings=settings, upload_timeout=UPLOAD_SECONDS)


@dataclass(eq=False)
class _Trial:
    """What the callbacks read of a Tune trial."""

    name: str
    config: dict[str, Any]
    experiment_dir_name: str
    trial_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    local_path: str = field(default_factory=os.getcwd)

    def __str__(self) -> str:
        return self.name


class Tracker:
    """One network's run in the tracker of `settings`. It begins with its first row."""

    def __init__(self, settings: Settings, run_folder: str, name: str) -> None:
        self._tracker = settings.train.tracker
        self._trial = _Trial(name, layers.flatten(settings.model_dump(mode="json")), storage.name(run_folder))
        self._callback: Any = None
        self._rows = 0

    def add(self, row: Mapping[str, float]) -> None:
        if self._tracker == "none":
            return
        with self._giving_up():
            if self._callback is None:
                self._callback = _callback(self._tracker, self._trial.experiment_dir_name)
                self._callback.setup()
                self._callback.log_trial_start(self._trial)
            self._rows += 1
            self._callback.log_trial_result(self._rows, self._trial, {**row, "training_iteration": row["step"]})

    def close(self, *, failed: bool) -> None:
        if self._callback is not None:
            with self._giving_up():
                self._callback.log_trial_end(self._trial, failed=failed)
                self._callback.on_experiment_end([self._trial])

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"{self._tracker} gets no more of {self._trial}: {textwrap.shorten(str(error), 300)}")
            self._tracker, self._callback = "none", None
