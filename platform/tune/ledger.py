"""A sweep's trials, as JSON files and as the tables and the best.yaml that are made from them."""

from typing import Any

from omtseg import storage
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import InputError
from omtseg.report.progress import say
from omtseg.runs.folder import PLACEMENT_KEYS, Run
from omtseg.runs.study import with_shared_batches
from omtseg.tune.boards import Boards
from omtseg.tune.search import Search
from omtseg.tune.trial import QUARTERS, Advance, Trial


class Ledger:
    """Only the command's own process writes here. `key` names all that the trials' results depend on."""

    def __init__(self, run: Run, key: str, search: Search, settings: Settings, regions: tuple[str, ...]) -> None:
        self.regions = regions
        self.run, self.key, self.search, self.settings = run, key, search, settings
        self.boards = Boards(run, key, settings)
        self.trials: list[Trial] = []
        while (saved := run.read(*self._file(len(self.trials)))) is not None:
            try:
                self.trials.append(Trial.model_validate(saved))
            except ValueError:
                path = run.path(*self._file(len(self.trials)))
                raise InputError(f"{path} is damaged. Delete it, and its trial will be done again.") from None
        # Interrupted and failed trials come first. They go on from their checkpoints.
        self._again = [trial for trial in self.trials if trial.status in ("running", "failed")]

    def _file(self, number: int) -> tuple[str, ...]:
        return "sweeps", self.key, f"trial-{number}.json"

    @property
    def left(self) -> int:
        """How many trials are yet to start."""
        return len(self._again) + max(0, self.search.trials - len(self.trials))

    def start_next(self) -> Trial:
        if self._again:
            number, values = (earlier := self._again.pop(0)).number, earlier.values
        else:
            number, values = len(self.trials), self.search.propose(self.trials)
        trial = Trial(number=number, values=values)
        say(f"Trial {number} starts: {', '.join(f'{key}={value}' for key, value in trial.cells.items())}")
        self._save(trial)
        return trial

    def show(self, advance: Advance) -> None:
        self.boards.show(self.trials[advance.trial], advance)

    def record(self, trial: Trial, *, stop: bool = False) -> None:
        """Take a trial's news, at a rung or at its end. `stop` says that ASHA ends it there."""
        if trial.status == "running":
            rung = max(trial.rungs)
            news = (
                f"validation Dice {trial.rungs[rung]:.4f} after {rung / QUARTERS:.0%} of its training, by one network"
            )
            if stop:
                trial = trial.model_copy(update={"status": "stopped", "message": news})
        else:
            news = trial.message or f"validation Dice {trial.dice:.4f}"
        if trial.status != "running":
            self.boards.end(trial)
        say(f"Trial {trial.number} {trial.status}: {news}")
        self._save(trial)

    def _save(self, trial: Trial) -> None:
        storage.write_json(self.run.path(*self._file(trial.number)), trial.model_dump(mode="json"))
        self.trials[trial.number : trial.number + 1] = [trial]
        self.write_tables()

    def best(self) -> Trial | None:
        """The finished trial with the highest Dice. A tie goes to the earliest."""
        return max((trial for trial in self.trials if trial.regions), key=lambda trial: trial.dice or 0, default=None)

    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for trial in self.trials for key in layers.flatten(trial.values)))

    def rows(self) -> list[dict[str, Any]]:
        blanks = dict.fromkeys(self.swept_keys())
        return [
            {"trial": trial.number, "status": trial.status, "dice": trial.dice, "epochs": trial.epochs}
            | blanks
            | trial.cells
            | {f"dice_{region}": trial.regions.get(region) for region in self.regions}
            | {"message": trial.message}
            for trial in self.trials
        ]

    def write_tables(self) -> None:
        self.run.outputs.write_csv("trials.csv", self.rows())
        if best := self.best():
            self.run.outputs.write("best.yaml", self._config(best))
        else:
            self.run.outputs.remove("best.yaml")  # that of an earlier sweep would mislead

    def write_history(self) -> None:
        """A Net0 that trials share is listed once, under the first of them."""
        rows: list[dict[str, Any]] = []
        net0s = []
        for trial in self.trials:
            net0 = [row for row in trial.history if row["network"] == "net0"]
            rows += [{"trial": trial.number, **row} for row in ([] if net0 in net0s else net0) + trial.main_history]
            net0s.append(net0)
        if rows:
            self.run.outputs.write_csv("history.csv", rows)

    def _config(self, best: Trial) -> bytes:
        """Every setting, so that the file means the same under any preset. Where to compute is left to its user."""
        settings = layers.apply(self.settings, best.values)
        settings = with_shared_batches(settings, settings.train.workers)
        values = layers.flatten(settings.model_dump(mode="json"))
        nearest = min(layers.preset_names(), key=lambda name: len(layers.differences(layers.preset(name), settings)))
        first = {"preset": nearest} | dict.fromkeys(layers.differences(self.settings, settings))
        kept = {key: value for key, value in (first | values).items() if key not in PLACEMENT_KEYS}
        return f"# Trial {best.number}, with a validation Dice of {best.dice}.\n".encode() + layers.to_yaml(kept)
