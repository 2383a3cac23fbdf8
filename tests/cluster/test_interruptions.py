"""Failures that need no cluster. After each, the same command must give the very result of an unbroken run."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from omtseg.data.masks import read_mask
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict
from omtseg.jobs.train import train
from omtseg.models.saved import read_description
from omtseg.storage import OutageError, read_json
from omtseg.storage.tables import read_csv
from tests.cluster.forks import forking
from tests.tiny import tiny

SETTINGS = tiny({"net0.epochs": 4, "train.epochs": 4, "train.precision": "float32"})


@pytest.fixture
def forks(tmp_path):
    with forking(tmp_path) as forks:
        yield forks


@pytest.fixture(scope="module")
def unbroken(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with forking(folder) as forks:
        assert forks.run(train, str(phantoms), str(folder / "run"), SETTINGS) is None
        assert forks.run(predict, str(folder / "run/model"), str(phantoms), str(folder / "masks")) is None
    return folder


def results(run):
    """The weights' hash, every epoch's figures, and the names of all that was made."""
    history = [(row["network"], row["epoch"], row["loss"], row["dice"]) for row in read_csv(str(run / "history.csv"))]
    files = sorted(str(path.relative_to(run)) for path in run.rglob("[!.]*.*") if "tensorboard" not in path.parts)
    return read_description(str(run / "model")).weights, history, read_csv(str(run / "validation.csv")), files


def masks(out):
    found = {path.name: read_mask(str(path)).labels.tobytes() for path in Path(out).glob("*.nii.gz")}
    return found, [(row["case"], row["status"], row["wt_ml"]) for row in read_csv(str(out / "cases.csv"))]


def test_training_survives_kill_9_in_every_stage(phantoms, unbroken, forks, tmp_path):
    job = (train, str(phantoms), str(run := tmp_path / "run"), SETTINGS)
    places = [
        ("survey", 0),
        ("splits.json", 0),
        ("parquet", 2),  # phase I
        ("checkpoints", 2),  # Net0
        ("stage.json", 0),  # with its weights written
        ("parquet", 2),  # phase II
        ("checkpoints", 2),  # the main network
        ("networks/.*safetensors", 0),
        ("scores/", 0),
        ("/model/.*safetensors", 0),
        ("/model/.*json", 0),
    ]
    for pattern, passing in places:
        forks.kill_at(pattern, passing, *job)
    assert forks.run(*job) is None
    assert results(run) == results(unbroken / "run")


def test_a_resumed_network_repeats_no_saved_epoch(phantoms, forks, tmp_path):
    job = (train, str(phantoms), str(tmp_path / "run"), tiny({"view.phases": 1, "train.epochs": 5}))
    forks.kill_at("checkpoints", 3, *job)
    forks.traps.set("checkpoints", 2)  # only epochs 4 and 5 are left, so a third checkpoint would wait for ever
    assert forks.run(*job) is None


def test_prediction_survives_kill_9(phantoms, unbroken, forks, tmp_path):
    job = (predict, str(unbroken / "run/model"), str(phantoms), str(out := tmp_path / "masks"))
    forks.kill_at("nii.gz", 2, *job)
    early = {path: path.stat().st_mtime_ns for path in out.glob("*.nii.gz")}
    forks.kill_at("figures", 1, *job, lock_seconds=0.5)
    forks.kill_at("cases.csv", 0, *job, lock_seconds=0.5)
    assert forks.run(*job, lock_seconds=0.5) is None
    assert masks(out) == masks(unbroken / "masks")
    assert len(early) == 2 and early == {path: path.stat().st_mtime_ns for path in early}


def test_a_full_disk_stops_training_and_costs_nothing(phantoms, unbroken, forks, tmp_path):
    job = (train, str(phantoms), str(run := tmp_path / "run"), SETTINGS)
    error = forks.run(*job, file_bytes=20_000)
    assert ".parquet" in error and "Free some space" in error
    forks.kill_at("checkpoints", 1, *job)
    error = forks.run(*job, file_bytes=20_000)
    assert "checkpoints" in error and "Free some space" in error
    assert forks.run(*job) is None
    assert results(run) == results(unbroken / "run")


def test_a_full_disk_stops_prediction_and_blames_no_case(phantoms, unbroken, forks, tmp_path):
    job = (predict, str(unbroken / "run/model"), str(phantoms), str(out := tmp_path / "masks"))
    smallest_picture = min(path.stat().st_size for path in (unbroken / "masks/figures").iterdir())
    error = forks.run(*job, file_bytes=smallest_picture - 1)
    assert "figures" in error and "Free some space" in error
    assert read_csv(str(out / "cases.csv")) == []
    assert forks.run(*job) is None
    assert masks(out) == masks(unbroken / "masks")


@pytest.mark.parametrize("command", ["train", "predict", "evaluate"])
def test_a_long_outage_is_waited_for_once_and_blames_no_case(phantoms, unbroken, tmp_path, monkeypatch, command):
    tried = []

    def down(path):
        tried.append(path)
        raise OutageError("S3 is down")

    monkeypatch.setattr("omtseg.data.images.nifti.read", down)
    job, *inputs = {
        "train": (partial(train, configuration=SETTINGS), phantoms),
        "predict": (predict, unbroken / "run/model", phantoms),
        "evaluate": (evaluate, unbroken / "masks", phantoms),
    }[command]
    with pytest.raises(OutageError):
        job(*map(str, inputs), str(tmp_path))
    assert len({Path(path).parent for path in tried}) == 1
    assert read_json(str(tmp_path / "status.json"))["failures"] == []


@pytest.mark.parametrize("place", ["parquet", "checkpoints", "stage.json", "/model/.*json"])
def test_a_run_that_is_overtaken_by_another_corrupts_nothing(phantoms, unbroken, forks, tmp_path, place):
    job = (train, str(phantoms), str(run := tmp_path / "run"), SETTINGS)
    forks.traps.set(place)
    slow = forks.start(*job)
    forks.traps.caught(slow.is_alive)
    assert forks.run(*job) is None
    forks.traps.clear()
    assert forks.error_of(slow) is None
    assert results(run) == results(unbroken / "run")


def test_two_runs_at_once_corrupt_nothing(phantoms, unbroken, forks, tmp_path):
    job = (train, str(phantoms), str(run := tmp_path / "run"), SETTINGS)
    assert [forks.error_of(process) for process in [forks.start(*job), forks.start(*job)]] == [None, None]
    assert results(run) == results(unbroken / "run")


def test_a_finished_run_trains_nothing_and_starts_no_cluster(phantoms, unbroken, tmp_path, monkeypatch):
    shutil.copytree(unbroken / "run", run := tmp_path / "run")
    monkeypatch.delenv("OMTSEG_NO_RAY")
    monkeypatch.setattr("omtseg.cluster.connection.connect", lambda **_: pytest.fail("it started Ray"))
    assert train(str(phantoms), str(run), SETTINGS).model
    assert results(run) == results(unbroken / "run")
