"""One trial: a pipeline that pauses at ASHA's rungs, and is then scored as `train` would score it."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import OmtsegError
from omtseg.runs.held_out import failures_among, mean_scores, score_folds
from omtseg.runs.stages import Pipeline
from omtseg.runs.study import Study, listed, with_spacing
from omtseg.storage import OutageError
from omtseg.tune.space import Values

QUARTERS = 4  # of the main network's schedule, the unit of a rung
RUNGS = (1, 2)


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


@dataclass(frozen=True)
class Experiment:
    """What all of a sweep's trials have in common."""

    study: Study
    settings: Settings
    early_stopping: bool
    at_once: int = 1

    def pipeline(self, values: Values) -> Pipeline:
        settings = with_spacing(layers.apply(self.settings, values), self.study.training(None))
        return Pipeline(self.study, settings, at_once=self.at_once)

    def run(self, trial: Trial) -> Iterator[Trial]:
        """Yield the trial at each rung, where nothing of it is running and it may be dropped, and then at its end."""
        trial = Trial(number=trial.number, values=trial.values)
        try:
            pipeline = self.pipeline(trial.values)
            for rung in RUNGS if self.early_stopping else ():
                if (dice := self._dice_at(pipeline, rung / QUARTERS, trial)) is None:
                    break
                trial.rungs = trial.rungs | {rung: dice}
                yield trial.model_copy()
            fold = pipeline.run()
            trial.history = pipeline.history()
            scores = score_folds(self.study, pipeline.settings, [fold], self.study.validation(None), figures=False)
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
