"""Whole sweeps, without Ray. tests/cluster runs one on Ray Tune."""

import shutil
from statistics import fmean
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from typer.testing import CliRunner

from omtseg import storage
from omtseg.cli.commands import app
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.data.splits import Splits
from omtseg.errors import InputError
from omtseg.jobs.train import Folds, train
from omtseg.runs import preparing, segmenting, stages
from omtseg.runs.configuration import Configuration
from omtseg.runs.folder import Run
from omtseg.runs.network_job import NetworkJob
from omtseg.storage.tables import read_csv
from omtseg.tune.ledger import Ledger
from omtseg.tune.sweep import SearchOptions, tune
from omtseg.tune.trial import Experiment, Trial
from tests.cluster.forks import forking
from tests.tiny import tiny, tiny_arguments

LEARNS = {"view.phases": 1, "train.epochs": 4, "train.samples_per_case": 10, "train.precision": "float32"}
ROW = {"network": "main", "epoch": 1, "step": 5, "loss": 0.5}
# The second trial learns nothing.
RATES = "train.learning_rate: {grid: [0.006, 1.0e-9, 0.008]}"


@pytest.fixture
def space(tmp_path):
    def write(text):
        (tmp_path / "space.yaml").write_text(text)
        return str(tmp_path / "space.yaml")

    return write


@pytest.fixture
def work(monkeypatch):
    """Each network that is fitted, shard that is written and case that is scored from now on."""
    done = {"fitted": [], "shards": [], "scored": []}

    def spy(module, name, kind, describe):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: (done[kind].append(describe(*a)), real(*a, **k))[1])

    spy(NetworkJob, "launch", "fitted", lambda job, *_: job.feed.phase.name)
    spy(preparing.shards, "write_shard", "shards", lambda path, _: path)
    spy(segmenting, "read_case", "scored", lambda files, _: files.name)
    return done


@pytest.fixture(scope="module")
def swept(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "space.yaml").write_text(RATES)
    tune(str(phantoms), str(folder / "run"), str(folder / "space.yaml"), tiny(LEARNS))
    return folder / "run"


def test_asha_stops_the_trial_that_falls_behind(swept):
    rows = read_csv(str(swept / "trials.csv"))
    assert list(rows[0])[:5] == ["trial", "status", "dice", "epochs", "train.learning_rate"]
    assert [(row["status"], row["epochs"]) for row in rows[:2]] == [("finished", "4"), ("stopped", "1")]
    assert rows[1]["dice"] == ""
    history = read_csv(str(swept / "history.csv"))
    assert [sum(epoch["trial"] == row["trial"] for epoch in history) for row in rows] == [
        int(r["epochs"]) for r in rows
    ]
    page = (swept / "report.html").read_text()
    assert (
        "Best Dice" in page and "Dice by train.learning_rate" in page and "trial 0 (train.learning_rate=0.006)" in page
    )


def test_best_yaml_trains_the_model_that_was_scored(phantoms, swept, tmp_path):
    best = max(float(row["dice"] or 0) for row in read_csv(str(swept / "trials.csv")))
    trained = train(
        str(phantoms), str(tmp_path), Configuration(config=str(swept / "best.yaml"), overrides=["train.device=cpu"])
    )
    assert best > 0.05
    assert fmean(trained.scores["validation"].dice.values()) == pytest.approx(best, abs=1e-4)


def test_the_best_trial_is_published_without_training_again(phantoms, swept, tmp_path, work):
    shutil.copytree(swept, run := tmp_path / "run")
    assert train(str(phantoms), str(run), Configuration(config=str(run / "best.yaml"))).model
    assert not work["fitted"]


def test_tensorboard_has_each_trials_curves_and_settings(swept):
    history = read_csv(str(swept / "history.csv"))
    for row in read_csv(str(swept / "trials.csv")):
        (folder,) = swept.glob(
            f"tensorboard/trial-{row['trial']}-of-*,train.learning_rate={row['train.learning_rate']}"
        )
        events = EventAccumulator(str(folder)).Reload()
        start = parse_session_start_info_plugin_data(
            events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        )
        assert start.hparams["train.learning_rate"].number_value == float(row["train.learning_rate"])
        steps = [int(epoch["step"]) for epoch in history if epoch["trial"] == row["trial"]]
        assert [point.step for point in events.Scalars("loss")] == steps
        if row["dice"]:
            assert events.Scalars("final_dice")[-1].value == pytest.approx(float(row["dice"]))


def test_a_trial_shows_its_progress_and_its_curve_before_it_ends(phantoms, space, tmp_path, monkeypatch, capsys):
    def interrupted(*_, **__):
        assert list(tmp_path.glob("tensorboard/trial-0-*,train.learning_rate=0.006/*"))
        assert "Trial 0, training main: " in capsys.readouterr().err
        raise KeyboardInterrupt

    monkeypatch.setattr("omtseg.report.progress.LOG_SECONDS", -1)
    monkeypatch.setattr("omtseg.tune.trial.score_folds", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(str(phantoms), str(tmp_path), space(RATES), tiny({"view.phases": 1}))


def test_a_trials_name_is_one_short_folder_and_its_epochs_are_not_its_rows():
    values = {"loss": {"dice": 1, "focal": 0.5}, "omt": {"gammas": [1.0, 2.0]}, "network.name": "../a/b:C"}
    rows = [{"network": "main", "epoch": epoch} for epoch in (0.125, 0.25)]
    trial = Trial(number=3, values=values, history=rows)
    assert trial.name("abcdef12") == "trial-3-of-abcdef,loss=dice_1_focal_0.5,omt.gammas=1.0_2.0,network.name=.._a_b_C"
    assert trial.epochs == 0.25
    assert len(Trial(number=0, values={"network.name": "é" * 500}).name("abcdef").encode()) <= 200


def test_best_yaml_holds_the_batch_and_rate_that_the_workers_trained_with(tmp_path):
    settings = tiny({"train.workers": 4, "train.batch": 1}).resolve()
    ledger = Ledger(Run(str(tmp_path)), "abcdef", None, settings, ("WT",))
    ledger.record(
        Trial(number=0, values={"train.learning_rate": 0.003}, status="finished", regions={"WT": 0.5}, history=[ROW])
    )
    best = Configuration(config=str(tmp_path / "best.yaml")).resolve().train
    assert (best.workers, best.batch, best.learning_rate) == (1, 4, 0.006)


def test_a_finished_sweep_does_nothing_and_holds_no_pickle(phantoms, swept, space, tmp_path, work):
    shutil.copytree(swept, run := tmp_path / "run")
    (run / "trials.csv").unlink()
    tune(str(phantoms), str(run), space(RATES))
    assert not any(work.values())
    assert (run / "trials.csv").read_bytes() == (swept / "trials.csv").read_bytes()
    assert not [path for path in run.rglob("*") if path.suffix in (".pkl", ".pickle", ".pt")]


def test_an_edited_result_is_kept(phantoms, swept, space, tmp_path):
    run = shutil.copytree(swept, tmp_path / "run")
    for name in ("trials.csv", "best.yaml", "history.csv"):
        (run / name).write_text("mine")
    tune(str(phantoms), str(run), space(RATES), tiny(LEARNS))
    for name in ("trials.csv", "best.yaml", "history.csv"):
        assert (run / name).read_text() == "mine"
        assert (run / name.replace(".", ".omtseg.")).read_text() == (swept / name).read_text()


def test_an_outage_ends_the_sweep_and_fails_no_trial(phantoms, space, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise storage.OutageError("S3 is down")

    monkeypatch.setattr(stages.Pipeline, "run", unreachable)
    with pytest.raises(storage.OutageError):
        tune(str(phantoms), str(tmp_path / "run"), space(RATES), tiny(LEARNS))
    assert [row["status"] for row in read_csv(str(tmp_path / "run/trials.csv"))] == ["running"]


def test_a_changed_scan_is_swept_afresh(phantoms, swept, space, tmp_path, work):
    shutil.copytree(swept, run := tmp_path / "run")
    shutil.copytree(phantoms, data := tmp_path / "data")
    changed = Splits.model_validate(storage.read_json(str(run / "splits.json"))).train()[0]
    write_phantom(str(data / changed), make_phantom(77))
    tune(str(data), str(run), space(RATES), search=SearchOptions(trials=1))
    assert work["fitted"]
    assert len(read_csv(str(run / "trials.csv"))) == 1


def test_a_loss_sweep_prepares_nothing_twice_and_leaves_the_test_split_alone(phantoms, space, tmp_path, work):
    configuration = tiny({"split.test": 0.2})
    search = SearchOptions(early_stopping=False)
    tune(str(phantoms), str(tmp_path), space("loss.dice: {grid: [0.5, 2]}"), configuration, search=search)
    splits = Splits.model_validate(storage.read_json(str(tmp_path / "splits.json")))
    assert work["fitted"] == ["net0", "main", "main"]
    assert len(work["shards"]) == len(set(work["shards"])) == 2 * (6 - len(splits.test))
    assert splits.test and sorted(work["scored"]) == sorted(2 * list(splits.validation()))


def test_a_dilation_sweep_trains_net0_once_and_can_be_extended(phantoms, tmp_path, work):
    for trials in (1, 2):
        search = SearchOptions(trials=trials, early_stopping=False)
        result = tune(str(phantoms), str(tmp_path), "dilation", tiny(), search=search)
    assert [row["omt.dilation"] for row in result.rows] == [5, 3]
    assert work["fitted"] == ["net0", "main", "main"]
    assert len(work["shards"]) == 3 * 6


def test_sequences_can_be_swept(phantoms, space, tmp_path):
    configuration = tiny({"view.phases": 1, "train.epochs": 1, "data.modalities": ["flair"]})
    result = tune(str(phantoms), str(tmp_path), space("data.modalities: {grid: [[flair], [flair, t2]]}"), configuration)
    assert [row["status"] for row in result.rows] == ["finished", "finished"]


def test_a_failed_trial_stops_no_other_and_sets_the_exit_status(phantoms, space, tmp_path):
    rates = space("train.learning_rate: {grid: [1.0e+30, 0.006]}")
    settings = tiny_arguments({"view.phases": 1, "train.precision": "float32"})
    result = CliRunner().invoke(app, ["tune", str(phantoms), str(tmp_path), "--space", rates, *settings])
    assert result.exit_code == 1
    assert "trial 0: The loss became" in result.output and "Trial 1 is best" in result.output
    assert [row["status"] for row in read_csv(str(tmp_path / "trials.csv"))] == ["failed", "finished"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("omt.dilatoin: {grid: [3]}", "Did you mean omt.dilation"),
        ("omt.dilation: {uniform: [0, 500]}", "omt.dilation cannot be"),
        ("omt.size: {grid: [16, 17]}", "must be a multiple"),
        ("omt.partitions: {grid: [3, 5]}", "omt.solver=homotopy"),
        ("loss.dise: {uniform: [0.1, 1]}", "unknown loss term"),
        ("loss.dice: {grid: [1, 0]}\nloss.cross_entropy: {grid: [1, 0]}", "every loss weight is 0"),
        ("split.seed: {grid: [0, 1]}", "same cases"),
        ("network.name: {grid: ['os:getcwd']}", "cannot run"),
    ],
)
def test_a_space_that_cannot_run_is_refused_before_any_work(phantoms, space, tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        tune(str(phantoms), str(tmp_path / "run"), space(text), tiny())
    assert not (tmp_path / "run").exists()


def test_a_run_whose_split_cannot_serve_is_refused(phantoms, swept, space, tmp_path):
    with pytest.raises(InputError, match="already split"):
        tune(str(phantoms), str(swept), space(RATES), tiny(LEARNS | {"split.test": 0.3}))
    train(str(phantoms), str(tmp_path), tiny({"view.phases": 1}), folds=Folds(2, only=0))
    with pytest.raises(InputError, match="cross-validated"):
        tune(str(phantoms), str(tmp_path), space(RATES))


def test_a_time_limit_moves_the_rungs():
    history = [{"network": "main", "epoch": n, "planned_epochs": 80, "dice": n / 100} for n in range(4, 81, 4)]
    finished = SimpleNamespace(history=lambda: history, finished=lambda: True)
    experiment, trial = Experiment(None, None, early_stopping=True), Trial(number=0, values={})
    assert [experiment._dice_at(finished, share, trial) for share in (0.25, 0.5, 1)] == [0.2, 0.4, None]


def test_a_sweep_needs_validation_cases(phantoms, tmp_path, work):
    with pytest.raises(InputError, match=r"split\.validation"):
        tune(str(phantoms), str(tmp_path), "dilation", tiny({"split.validation": 0}))
    assert not any(work.values())


def test_a_sweep_survives_kill_9_and_ends_as_an_unbroken_one(phantoms, space, tmp_path):
    broken, whole = ((tune, str(phantoms), str(tmp_path / name), space(RATES), tiny(LEARNS)) for name in "ab")
    with forking(tmp_path) as forks:
        assert forks.run(*whole) is None
        for pattern, passing in (("checkpoints", 1), ("scores/", 0), (r"trial-1\.json", 1), (r"trial-2\.json", 0)):
            forks.kill_at(pattern, passing, *broken)
        assert forks.run(*broken) is None
    for name in ("trials.csv", "best.yaml"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
    # ASHA stopped it by the scores of a trial that an earlier process ran.
    assert read_csv(str(tmp_path / "a/trials.csv"))[1]["status"] == "stopped"
