"""A rerun mends what can be rebuilt, in one go, and a run follows its scans wherever they move."""

import json
import shutil

import pytest

from omtseg import storage
from omtseg.errors import InputError
from omtseg.infer import Segmenter
from omtseg.jobs.clean import clean
from omtseg.jobs.prepare import prepare
from omtseg.jobs.train import train
from omtseg.runs.cases import checking
from omtseg.runs.configuration import Configuration
from omtseg.runs.study import Folds
from omtseg.storage.tables import read_csv
from omtseg.training import shards
from omtseg.training.trainer import DivergedError, Trainer
from tests.s3 import s3_bucket, s3_server  # noqa: F401
from tests.tiny import tiny


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("it trained again"))


def contents(folder, *patterns):
    return {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}


def cut(data):
    return data[: len(data) // 2]


def zeroed(data):
    middle = len(data) // 2
    return data[:middle] + bytes(64) + data[middle + 64 :]


def upload(folder, target):
    for path in storage.list_files(str(folder)):
        storage.write_bytes(target + path.removeprefix(str(folder)), storage.read_bytes(path))
    return target


@pytest.mark.parametrize("damage", [cut, zeroed])
@pytest.mark.parametrize(
    "patterns",
    [
        ("model/*.safetensors", "models/*/*.safetensors", "cache/survey-*", "scores/*", "networks/*/stage.json"),
        ("networks/*/*.safetensors", "cache/models/*"),
    ],
)
def test_damaged_files_of_a_finished_run_come_back_without_training(phantoms, run, monkeypatch, patterns, damage):
    before = contents(run, *patterns)
    assert all(list(run.glob(pattern)) for pattern in patterns)
    for path, data in before.items():
        path.write_bytes(damage(data))
    forbid_training(monkeypatch)
    train(str(phantoms), str(run))
    for path, data in before.items():
        if path.suffix == ".json":
            assert json.loads(path.read_bytes()) == json.loads(data)
        elif "cache" not in path.relative_to(run).parts:
            assert path.read_bytes() == data


def test_a_damaged_description_is_written_again(phantoms, run):
    before = Segmenter.load(run / "model").description.id
    (run / "model/model.json").write_text("{")
    train(str(phantoms), str(run))
    assert Segmenter.load(run / "model").description.id == before


def test_weights_with_no_sound_copy_are_trained_again(phantoms, tmp_path):
    first = train(str(phantoms), str(tmp_path), tiny({"view.phases": 1}))
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(cut(path.read_bytes()))
    assert train(str(phantoms), str(tmp_path)) == first
    assert Segmenter.load(first.model).networks


@pytest.mark.parametrize("command", [prepare, train])
def test_every_damaged_shard_is_rebuilt_in_one_run(phantoms, tmp_path, command):
    prepare(str(phantoms), str(tmp_path), tiny({"view.phases": 1, "split.validation": 0}))
    before = contents(tmp_path, "cache/shards/*/*.parquet")
    for number, (path, data) in enumerate(list(before.items())[:4]):
        path.write_bytes((cut, zeroed)[number % 2](data))
    assert sum(map(shards.is_whole, map(str, before))) == 2
    command(str(phantoms), str(tmp_path))
    assert contents(tmp_path, "cache/shards/*/*.parquet") == before


def test_a_check_that_is_stopped_keeps_its_work(phantoms, tmp_path, monkeypatch):
    survey_case, surveyed, saved = checking.survey_case, [], []

    def stopping(files, *rest):
        surveyed.append(files.name)
        if len(surveyed) == 5:
            saved.extend(json.loads(next(tmp_path.glob("cache/survey-*")).read_text()))  # what a kill would leave
            raise KeyboardInterrupt
        return survey_case(files, *rest)

    monkeypatch.setattr(checking, "survey_case", stopping)
    monkeypatch.setattr("omtseg.runs.cases.survey_cache.SAVE_SECONDS", 0)
    monkeypatch.setattr("omtseg.runs.cases.survey_cache._SAVING_SHARE", float("inf"))
    with pytest.raises(KeyboardInterrupt):
        prepare(str(phantoms), str(tmp_path), tiny())
    assert prepare(str(phantoms), str(tmp_path)) == []
    assert (len(saved), len(surveyed)) == (4, 7)


def test_a_failed_picture_costs_no_score(phantoms, trained_run, run, monkeypatch):
    shutil.rmtree(run / "scores")
    monkeypatch.setattr("omtseg.runs.held_out.picture_of", None)
    result = train(str(phantoms), str(run))
    assert not result.unscored
    assert result.scores == Segmenter.load(trained_run / "model").description.scores


def test_an_unfinished_network_takes_the_lower_rate_and_batch_that_errors_advise(phantoms, tmp_path):
    arguments = (str(phantoms), str(tmp_path))
    with pytest.raises(DivergedError, match=r"--set train\.learning_rate="):
        train(*arguments, tiny({"train.learning_rate": 1e30}))
    kept = {path: path.stat().st_mtime_ns for path in [*tmp_path.rglob("*.parquet"), *tmp_path.rglob("weights-*")]}
    with pytest.raises(InputError, match=r"but net0\.batch was 2 and is now 1\. Leave"):
        train(*arguments, Configuration(overrides=["net0.batch=1", "train.batch=1"]))
    model = train(*arguments, Configuration(overrides=["train.learning_rate=0.01", "train.batch=1"])).model
    assert Segmenter.load(model).settings.train.learning_rate == 0.01
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert set(tmp_path.rglob("*.parquet")) <= kept.keys()
    with pytest.raises(InputError, match="keeps the settings"):
        train(*arguments, Configuration(overrides=["train.batch=2"]))


def test_a_users_files_in_a_run_are_kept(phantoms, run):
    mine = [run / name for name in ("validation.csv", "history.csv", "model/README.md")]
    for path in mine:
        path.write_text("my own notes\n")
    shutil.rmtree(run / "models")
    (run / "model/model.json").unlink()
    assert train(str(phantoms), str(run)).model
    assert [path.read_text() for path in mine] == ["my own notes\n"] * 3
    assert read_csv(str(run / "validation.omtseg.csv"))[0]["split"] == "validation"


def test_scans_that_move_to_s3_or_get_new_etags_train_nothing(phantoms, run, s3_bucket, monkeypatch):  # noqa: F811
    forbid_training(monkeypatch)
    data = upload(phantoms, f"{s3_bucket}/data")
    first = train(data, str(run))
    monkeypatch.setattr(storage, "etag", lambda path: f"as under KMS: {path}")
    assert train(data, str(run)) == first
    monkeypatch.setattr(storage, "digest", lambda path: pytest.fail("an unchanged scan was downloaded"))
    assert train(data, str(run)) == first


def test_a_run_that_the_first_release_named_by_etags_stays_finished(phantoms, tmp_path, s3_bucket, monkeypatch):  # noqa: F811
    data = upload(phantoms, f"{s3_bucket}/data")
    with monkeypatch.context() as first_release:
        first_release.setattr(storage, "digest", storage.etag)
        first = train(data, str(tmp_path), tiny({"view.phases": 1}))
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"case_keys"}}))
    next(tmp_path.glob("cache/survey-*")).unlink()
    forbid_training(monkeypatch)
    assert train(data, str(tmp_path)) == first
    assert train(str(phantoms), str(tmp_path)) == first


def test_a_finished_fold_keeps_the_runs_settings(phantoms, tmp_path):
    arguments = (str(phantoms), str(tmp_path))
    train(*arguments, tiny({"view.phases": 1}), folds=Folds(2, only=0))
    with pytest.raises(InputError, match=r"train\.epochs was"):
        train(*arguments, Configuration(overrides=["train.epochs=7"]), folds=Folds(only=1))


def test_a_cut_figure_is_drawn_again(phantoms, run, monkeypatch):
    before = contents(run, "figures/*")
    assert before
    for path, data in before.items():
        path.write_bytes(cut(data))
    forbid_training(monkeypatch)
    train(str(phantoms), str(run))
    assert contents(run, "figures/*") == before


def test_clean_leaves_files_that_omtseg_did_not_write(run):
    mine = [run / "cache" / name for name in ("notes.txt", "shards/mine.parquet", "checkpoints/mine.safetensors")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert clean(str(run)) > 0
    assert all(path.exists() for path in mine)
