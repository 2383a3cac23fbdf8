"""One trial: a pipeline that pauses at ASHA's rungs, and is then scored as `train` would score it."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import OmtsegError
from omtseg.report.watching import Listener, Rows
from omtseg.runs.calibrating import fitted_settings
from omtseg.runs.held_out import failures_among, mean_scores, score_folds
from omtseg.runs.stages import Pipeline
from omtseg.runs.study import Study, listed, with_shared_batches, with_spacing
from omtseg.storage import OutageError
from omtseg.tune.space import Values

QUARTERS = 4  # of the main network's schedule, the unit of a rung
RUNGS = (1, 2)
MAX_NAME_BYTES = 200  # of a trial, since it names a folder


class Trial(BaseModel):
    """What is known of a trial, as its JSON file holds it."""

    number: int
    values: Values
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    rungs: dict[int, float] = {}  # one network's validation Dice, by quarters of its schedule
    regions: dict[str, float] = {}  # the finished model's validation Dice, with voting and clean-up
    message: str = ""
    history: list[dict[str, Any]] = []

    @property
    def dice(self) -> float | None:
        """The objective. Only a finished trial has one."""
        return round(fmean(self.regions.values()), 4) if self.regions else None

    @property
    def main_history(self) -> list[dict[str, Any]]:
        return [row for row in self.history if row["network"] == "main"]

    @property
    def epochs(self) -> float:
        """How far its main network has come."""
        epochs = max((row["epoch"] for row in self.main_history), default=0)
        return int(epochs) if epochs == int(epochs) else float(f"{epochs:.4g}")

    @property
    def cells(self) -> dict[str, Any]:
        """Its values for a table: numbers and names as they are, and anything else as `--set` takes it."""
        values = layers.flatten(self.values).items()
        return {key: value if isinstance(value, str | int | float) else json.dumps(value) for key, value in values}

    def name(self, sweep_key: str) -> str:
        """Such as `trial-3-of-1a2b3c,omt.dilation=5`. Punctuation that a path should not hold becomes `_`."""
        parts = [f"trial-{self.number}-of-{sweep_key[:6]}"]
        for setting in self.cells.items():
            parts.append("=".join(re.sub(r"[^\w.+-]+", "_", str(text)).strip("_") for text in setting))
        return ",".join(parts).encode()[:MAX_NAME_BYTES].decode(errors="ignore")


class Advance(BaseModel):
    """A new row of the history of a network that a trial is training."""

    trial: int
    network: str
    steps: int  # of the network's whole schedule
    row: dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """What all of a sweep's trials have in common."""

    study: Study
    settings: Settings
    early_stopping: bool
    at_once: int = 1

    def pipeline(self, values: Values, listener_for: Callable[[str], Listener] | None = None) -> Pipeline:
        settings = with_spacing(layers.apply(self.settings, values), self.study.training(None))
        settings = with_shared_batches(settings, settings.train.workers)
        return Pipeline(self.study, settings, at_once=self.at_once, listener_for=listener_for)

    def run(self, trial: Trial, on_advance: Callable[[Advance], None]) -> Iterator[Trial]:
        """Yield the trial at each rung, where nothing of it is running and it may be dropped, and then at its end.

        In between, another thread gives `on_advance` each row of history, once.
        """
        trial = Trial(number=trial.number, values=trial.values)
        told_steps: dict[str, int] = {}

        def tell(network: str, step: int, steps: int, rows: Rows) -> None:
            for row in rows:
                if row["step"] > told_steps.get(network, 0):
                    told_steps[network] = row["step"]
                    on_advance(Advance(trial=trial.number, network=network, steps=steps, row=dict(row)))

        try:
            pipeline = self.pipeline(trial.values, lambda network: partial(tell, network))
            for rung in RUNGS if self.early_stopping else ():
                if (dice := self._dice_at(pipeline, rung / QUARTERS, trial)) is None:
                    break
                trial.rungs = trial.rungs | {rung: dice}
                yield trial.model_copy()
            fold = pipeline.run()
            trial.history = pipeline.history()
            settings = fitted_settings(self.study, pipeline.settings, [fold])
            scores = score_folds(self.study, settings, [fold], self.study.validation(None), figures=False)
            if unscored := failures_among(scores):
                raise OmtsegError(f"{len(unscored)} validation case(s) could not be scored:{listed(unscored)}")
            trial.status, trial.regions = "finished", mean_scores([score.dice for score in scores]).dice
        except OutageError:
            raise  # every other trial would wait for it too
        except Exception as error:  # one failed trial never stops the rest
            trial.status = "failed"
            trial.message = str(error) if isinstance(error, OmtsegError) else f"{type(error).__name__}: {error}"
        yield trial

    def _dice_at(self, pipeline: Pipeline, share: float, trial: Trial) -> float | None:
        """Train to this share of the schedule, and return the validation Dice there. None if that is its end."""

        def scored_since() -> list[dict[str, Any]]:
            """A resumed trial may be past the rung, and a time limit moves it."""
            trial.history = pipeline.history()
            return [
                row for row in trial.main_history if "dice" in row and row["epoch"] >= share * row["planned_epochs"]
            ]

        if not (rows := scored_since()):
            pipeline.run(until=share)
            rows = scored_since()
        return None if not rows or (len(rows) == 1 and pipeline.finished()) else float(rows[0]["dice"])
