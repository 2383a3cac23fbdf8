"""The bars and curves of a sweep's running trials, which the command's own process keeps."""

from omtseg.cluster.tracking import Tracker
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.report.watching import Board
from omtseg.runs.folder import Run
from omtseg.tune.trial import Advance, Trial


class Boards:
    """A board for each network that a trial trains. Every trial has one for its main network, even a shared one."""

    def __init__(self, run: Run, sweep_key: str, settings: Settings) -> None:
        self._run, self._sweep_key, self._settings = run, sweep_key, settings
        self._open: dict[int, tuple[str, Board]] = {}  # by trial, with the network's name

    def show(self, trial: Trial, advance: Advance) -> None:
        self._board(trial, advance.network).show(advance.row["step"], advance.steps, [advance.row])

    def end(self, trial: Trial) -> None:
        if trial.main_history:
            self._board(trial, "main").add(trial.main_history)
        if trial.number in self._open:
            self._open.pop(trial.number)[1].close(failed=trial.status == "failed", final_dice=trial.dice)

    def close(self) -> None:
        """End the boards of trials that were interrupted."""
        while self._open:
            self._open.popitem()[1][1].close(failed=True)

    def _board(self, trial: Trial, network: str) -> Board:
        if trial.number in self._open:
            if self._open[trial.number][0] == network:
                return self._open[trial.number][1]
            self._open.pop(trial.number)[1].close()
        is_main = network == "main"
        name = trial.name(self._sweep_key) if is_main else f"{network}-of-{trial.name(self._sweep_key)}"
        tracker = Tracker(layers.apply(self._settings, trial.values), self._run.folder, name)
        title = f"Trial {trial.number}, training {network}"
        board = Board(title, self._run.path("tensorboard", name), tracker, trial.cells if is_main else None)
        self._open[trial.number] = network, board
        return board
