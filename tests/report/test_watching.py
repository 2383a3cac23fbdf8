"""Live curves, and the setting that sends them to a tracker. A stand-in takes the place of Ray's callbacks."""

import importlib.util
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from omtseg.cluster import tracking
from omtseg.errors import InputError
from omtseg.jobs.train import train
from omtseg.models.saved import read_description
from omtseg.report.watching import Board
from omtseg.runs.folder import Run
from omtseg.storage.tables import read_csv
from omtseg.tune.sweep import tune
from tests.tiny import tiny

ONE_PHASE = {"view.phases": 1}
TRACKED = ONE_PHASE | {"train.tracker": "mlflow"}
ROWS = [
    {"epoch": step / 64, "step": step, "loss": 1 / step, "seconds": 2, "data_wait_seconds": 1} for step in (8, 16, 32)
]


class StandIn:
    def __init__(self):
        self.results, self.configs, self.failed = defaultdict(list), {}, {}

    def setup(self):
        pass

    def log_trial_start(self, trial):
        self.configs[str(trial)] = trial.config

    def log_trial_result(self, iteration, trial, result):
        self.results[str(trial)].append(result)

    def log_trial_end(self, trial, failed):
        self.failed[str(trial)] = failed

    def on_experiment_end(self, trials):
        pass


def pretend_mlflow(monkeypatch, installed):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: installed if name == "mlflow" else real(name, *more)
    )


@pytest.fixture
def callback(monkeypatch):
    pretend_mlflow(monkeypatch, installed=True)
    stand_in = StandIn()
    monkeypatch.setattr(tracking, "_callback", lambda *_: stand_in)
    return stand_in


def board(folder, settings):
    return Board("Training", str(folder), tracking.Tracker(tiny(settings).resolve(), "run", "main"))


def losses(folder):
    return [(point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def test_curves_are_live_by_step_and_a_resumed_network_repeats_no_point(tmp_path, callback):
    with board(tmp_path, {}) as first:
        first.show(8, 32, ROWS[:1])
        assert losses(tmp_path) == [(8, 1 / 8)]
        first.show(16, 32, ROWS[:2])
    with board(tmp_path, {}) as resumed:
        resumed.show(32, 32, ROWS)
    assert losses(tmp_path) == [(8, 1 / 8), (16, 1 / 16), (32, 1 / 32)]
    assert not callback.configs  # nothing is sent by default


def test_a_tracker_that_fails_is_left_out(tmp_path, callback, capsys):
    def refuse(*_):
        raise ConnectionError("the server is down")

    callback.log_trial_result = refuse
    with board(tmp_path, TRACKED) as shown:
        shown.show(32, 32, ROWS)
    assert len(losses(tmp_path)) == 3
    assert capsys.readouterr().err.count("the server is down") == 1


def test_training_is_tracked_and_nothing_stored_passes_that_on(phantoms, tmp_path, callback):
    model = train(str(phantoms), str(tmp_path), tiny(TRACKED)).model
    ((name, results),) = callback.results.items()
    history = read_csv(str(tmp_path / "history.csv"))
    assert [(str(result["training_iteration"]), str(result["loss"])) for result in results] == [
        (row["step"], row["loss"]) for row in history
    ]
    assert callback.failed == {name: False}
    assert not any("mlflow" in path.read_text() for path in (tmp_path / "model").glob("*.[jm]*"))
    assert Run(str(tmp_path)).settings().train.tracker == "none"
    before = read_description(model).id
    assert read_description(train(str(phantoms), str(tmp_path), tiny(ONE_PHASE)).model).id == before
    assert len(list(tmp_path.glob("networks/*"))) == len(list(tmp_path.glob("models/*"))) == 1


def test_a_trial_is_tracked_under_its_values_and_the_sweep_keeps_its_name(phantoms, tmp_path, callback):
    (space := tmp_path / "space.yaml").write_text("train.learning_rate: {grid: [0.005]}")
    run = tmp_path / "run"
    (row,) = tune(str(phantoms), str(run), str(space), tiny(TRACKED)).rows
    ((name, config),) = callback.configs.items()
    assert name.endswith(",train.learning_rate=0.005") and config["train.learning_rate"] == 0.005
    assert callback.results[name][-1]["final_dice"] == row["dice"]
    assert "mlflow" not in (run / "best.yaml").read_text()
    tune(str(phantoms), str(run), str(space), tiny(ONE_PHASE))
    assert len(list(run.glob("sweeps/*"))) == 1


def test_a_missing_tracker_is_refused_before_any_work(phantoms, tmp_path, monkeypatch):
    pretend_mlflow(monkeypatch, installed=None)
    with pytest.raises(InputError, match="pip install mlflow"):
        train(str(phantoms), str(tmp_path / "run"), tiny(TRACKED))
    with pytest.raises(InputError, match="pip install mlflow"):
        tune(str(phantoms), str(tmp_path / "run"), "dilation", tiny({"train.tracker": "mlflow"}))
    assert not (tmp_path / "run").exists()
