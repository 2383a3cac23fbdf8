"""Jobs submitted to two real Ray nodes, with their storage on MinIO."""

import json
import os
import shutil
import signal
import sys
from contextlib import closing

import pytest

from omtseg import storage
from omtseg.data.masks import read_mask
from omtseg.jobs.predict import predict
from omtseg.jobs.train import train
from omtseg.models.devices import one_thread
from omtseg.models.saved import read_description
from omtseg.storage.tables import read_csv
from tests.cluster.comparing import assert_same_training, exact, upload
from tests.cluster.nodes import Machine, two_nodes
from tests.cluster.traps import wait_for
from tests.s3 import s3_bucket, s3_server  # noqa: F401
from tests.tiny import tiny, tiny_arguments

DRIVERS = [sys.executable, "-m", "tests.cluster.drivers"]


@pytest.fixture(scope="module")
def booted(s3_server):  # noqa: F811
    with two_nodes(s3_server.environment, dashboard=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(booted):
    yield booted
    booted.end_commands(sparing=1)


@pytest.fixture
def bucket(s3_bucket):  # noqa: F811
    return s3_bucket


def masks(folder):
    paths = [path for path in storage.list_files(str(folder)) if path.endswith(".nii.gz")]
    return {storage.name(path): read_mask(path).labels for path in paths}


def assert_same_masks(folder, model, data, scratch):
    """Against one process without Ray, on one thread as each worker is."""
    with one_thread():
        predict(str(model), str(data), str(scratch))
    found, expected = masks(folder), masks(scratch)
    assert found.keys() == expected.keys() and any(mask.any() for mask in expected.values())
    assert all((found[name] == expected[name]).all() for name in expected)


def test_train_predict_and_tune_are_submitted(cluster, bucket, phantoms, tmp_path):
    data, run, out = upload(phantoms, f"{bucket}/data"), f"{bucket}/run", f"{bucket}/masks"
    settings = {**exact(data), "net0.epochs": 2, "net0.samples_per_case": 8, "train.epochs": 2}

    # Two workers, one on each node, train what one would.
    before = cluster.training_workers()
    logs = cluster.submit("train", data, run, *tiny_arguments(settings | {"train.workers": 2})).output()
    assert len({node for worker, node in cluster.training_workers().items() if worker not in before}) == 2
    assert "waited for data" in logs
    train(data, str(tmp_path / "alone"), tiny(settings))
    assert_same_training(run, str(tmp_path / "alone"))
    assert any("tfevents" in path for path in storage.list_files(f"{run}/tensorboard"))

    # A worker is killed as it writes a mask.
    cluster.traps.set(r"masks/.*nii\.gz", passing=2)
    job = cluster.submit("predict", f"{run}/model", data, out)
    os.kill(cluster.traps.caught(job.alive), signal.SIGKILL)
    logs += job.output()
    assert_same_masks(out, f"{run}/model", data, tmp_path / "masks")
    assert [row["case"] for row in read_csv(f"{out}/cases.csv")] == sorted(os.listdir(phantoms))

    # Two trials run at once and share a Net0. The third learns nothing, and a trial's driver is killed.
    storage.write_bytes(space := f"{bucket}/space.yaml", b"train.learning_rate: {grid: [0.006, 0.008, 1.0e-9]}")
    sweep, before = f"{bucket}/sweep", cluster.training_workers()
    cluster.traps.set("sweep/scores/")
    job = cluster.submit(
        "tune",
        data,
        sweep,
        "--space",
        space,
        *tiny_arguments(settings | {"train.warm_start": False, "train.samples_per_case": 20}),
    )
    os.kill(cluster.traps.caught(job.alive), signal.SIGKILL)
    logs += job.output()
    trials = read_csv(f"{sweep}/trials.csv")
    assert "finished" in [row["status"] for row in trials[:2]] and "failed" not in [row["status"] for row in trials]
    assert (trials[2]["status"], trials[2]["epochs"]) == ("stopped", "1")
    assert len(cluster.training_workers().keys() - before.keys()) == 1 + sum(int(row["epochs"]) for row in trials)
    assert "2 at a time" in logs and f"Ray dashboard: {cluster.dashboard}" in logs
    assert storage.exists(f"{sweep}/best.yaml") and storage.exists(f"{sweep}/report.html")
    # Tune's own logs are kept, with each row of history and without its pickles.
    assert "Trial 2, training main: " in logs
    kept = {storage.name(path): path for path in storage.list_files(f"{sweep}/tune") if "learning_rate=1e-09" in path}
    assert storage.read_json(kept["params.json"])["train.learning_rate"] == 1e-9
    losses = [
        row["loss"] for row in read_csv(f"{sweep}/history.csv") if (row["trial"], row["network"]) == ("2", "main")
    ]
    results = [json.loads(line) for line in storage.read_bytes(kept["result.json"]).splitlines()]
    assert [str(result["loss"]) for result in results if result["network"] == "main"] == losses
    assert read_csv(kept["progress.csv"])[-1]["quarters"] == "1"
    assert not [path for path in storage.list_files(sweep) if path.endswith(".pkl")]

    assert "Deprecat" not in logs
    written = [logs.encode(), *map(storage.read_bytes, storage.list_files(bucket))]
    written += [path.read_bytes() for path in cluster.folder.glob("ray/session_latest/logs/**/*.*") if path.is_file()]
    assert len(written) > 100
    for secret in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "RAY_AUTH_TOKEN"):
        assert not any(cluster.environment[secret].encode() in content for content in written), secret


def test_folds_train_side_by_side(cluster, bucket, phantoms):
    settings = tiny_arguments({"view.phases": 1})
    before = cluster.training_workers()
    # The first fold to reach a checkpoint is held, and the other must finish all the same.
    cluster.traps.set("checkpoints")
    job = cluster.submit("train", upload(phantoms, f"{bucket}/data"), f"{bucket}/run", "--folds", 2, *settings)
    cluster.traps.caught(job.alive)
    wait_for(lambda: "stage.json" in map(storage.name, storage.list_files(bucket)), "a fold was finished", job.alive)
    cluster.traps.clear()
    job.output()
    assert len({node for worker, node in cluster.training_workers().items() if worker not in before}) == 2
    assert read_description(f"{bucket}/run/model").members == 2
    assert sorted(row["case"] for row in read_csv(f"{bucket}/run/validation.csv")) == sorted(os.listdir(phantoms))


def test_training_and_prediction_are_scheduled_for_a_gpu(phantoms, trained_run, tmp_path):
    damaged = shutil.copytree(phantoms, tmp_path / "data")
    next(damaged.rglob("*t2.nii.gz")).write_bytes(b"damaged")
    with closing(Machine({})) as machine:
        machine.start(*DRIVERS, "pretended_gpu", trained_run / "model", phantoms, damaged, tmp_path).output()
    assert_same_masks(tmp_path / "staged", trained_run / "model", damaged, tmp_path / "plain")
    assert [row["status"] for row in read_csv(str(tmp_path / "staged/cases.csv"))].count("failed") == 1


def test_impossible_requests_and_dying_trials_and_workers_are_named(cluster, phantoms, trained_run, tmp_path):
    cluster.start(*DRIVERS, "failures", phantoms, trained_run / "model", tmp_path).output()
