import json
import shutil

import nibabel
import numpy as np
import pytest

from omtseg import storage
from omtseg.config import layers
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.errors import InputError, OmtsegError
from omtseg.infer import Segmenter
from omtseg.jobs.clean import clean
from omtseg.jobs.prepare import prepare
from omtseg.jobs.train import Folds, train
from omtseg.models.networks import NETWORKS
from omtseg.runs.configuration import Configuration
from omtseg.storage.tables import read_csv
from tests.tiny import tiny


@pytest.fixture
def data(phantoms, tmp_path):
    return shutil.copytree(phantoms, tmp_path / "data")


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.rglob(pattern)}


def model_id(run):
    return Segmenter.load(run / "model").description.id


def net0s(segmenter):
    return [network for (network,) in segmenter.networks[0]]


def smallest(preset):
    widths = [4, 4, 8] if preset != "resunet-omt" else [4, 8]
    small = {
        "omt.size": 16,
        "view.window": 16,
        "view.copies": 1,
        "view.overlap": 0,
        "view.spacing_mm": 6,
        "network.widths": widths,
    }
    small |= {"net0.epochs": 1, "train.epochs": 1, "train.samples_per_case": 1, "train.device": "cpu"}
    return Configuration(preset, overrides=small | ({"omt.mesh_mm": 16} if preset == "resunet-omt" else {}))


@pytest.mark.parametrize("preset", layers.preset_names())
def test_every_preset_works_on_four_cases_and_one_epoch(data, tmp_path, preset):
    cases = sorted(path for path in data.iterdir() if path.is_dir())
    for folder in cases[4:]:
        shutil.rmtree(folder)
    result = train(str(data), str(tmp_path / "run"), smallest(preset))
    segmenter = Segmenter.load(result.model)
    assert segmenter.settings.omt.solver == layers.preset(preset).omt.solver
    assert segmenter.segment(cases[0]).mask.shape == (48, 56, 48)


@pytest.mark.parametrize("view", ["omt", "resize", "patches"])
@pytest.mark.parametrize("network", [name for name in NETWORKS if name != "dense-2d"])
def test_every_3d_network_runs_in_every_3d_view(phantoms, tmp_path, network, view):
    options = {
        "network.name": network,
        "network.widths": [8, 16, 32],
        "view.name": view,
        "view.window": 16,
        "view.spacing_mm": 8,
    }
    options |= {"net0.epochs": 1, "train.epochs": 1, "omt.gammas": [1], "predict.orientations": 1, "view.overlap": 0}
    train(str(phantoms), str(tmp_path), tiny(options))
    assert all(np.isfinite(float(row["loss"])) and row["dice"] for row in read_csv(str(tmp_path / "history.csv")))


def test_fresh_maps_store_one_row_a_case(phantoms, tmp_path):
    import pyarrow.parquet

    assert train(str(phantoms), str(tmp_path), tiny({"train.fresh_views": True})).model
    rows = sorted(pyarrow.parquet.read_metadata(path).num_rows for path in tmp_path.rglob("*.parquet"))
    assert rows == [1] * 8 + [2] * 4  # in each phase, four cases train, and two validate with one map


def test_prepare_skips_what_exists_and_rebuilds_what_is_cut_or_stale(data, tmp_path):
    run = tmp_path / "run"
    assert prepare(str(data), str(run), tiny()) == []
    before = stamps(run, "*.parquet")
    cut = next(iter(before))
    cut.write_bytes(cut.read_bytes()[:100])
    write_phantom(str(next(path for path in data.iterdir() if path.is_dir())), make_phantom(99))
    prepare(str(data), str(run))
    after = stamps(run, "*.parquet")
    assert len(before) == 6
    assert len(after) == 7
    assert {path for path in before if after[path] != before[path]} <= {cut}
    for count, change in enumerate(["net0.gammas=1.5", "omt.size=24", "data.scaling=minmax"], 1):
        prepare(str(data), str(run), Configuration(overrides=[change]))
        assert len(stamps(run, "*.parquet")) == 7 + 6 * count


def test_a_bad_case_stops_train_before_any_work_but_not_prepare(data, tmp_path):
    bad = next(data.rglob("*t1c*"))
    bad.write_bytes(b"")
    with pytest.raises(InputError, match=f"(?s){bad.name}.*--skip-bad"):
        train(str(data), str(tmp_path / "run"), tiny())
    assert not stamps(tmp_path / "run", "*.parquet")
    assert bad.name in (tmp_path / "run/report.html").read_text()
    assert [failure["case"] for failure in prepare(str(data), str(tmp_path / "run"))] == [bad.parent.name]
    assert len(stamps(tmp_path / "run", "*.parquet")) == 5
    assert train(str(data), str(tmp_path / "run"), skip_bad=True).model


def test_a_finished_run_repeats_nothing_and_keeps_its_settings(phantoms, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = stamps(run, "*.safetensors") | stamps(run, "*.parquet")
    train(str(phantoms), str(run))
    assert stamps(run, "*.safetensors") | stamps(run, "*.parquet") == before
    with pytest.raises(InputError, match=r"omt\.blur was 5\.0 and is now 9"):
        train(str(phantoms), str(run), Configuration(overrides=["omt.blur=9"]))


def test_new_cases_reuse_shards_move_nobody_and_keep_the_earlier_model(data, tmp_path):
    run = tmp_path / "run"
    train(str(data), str(run), tiny())
    first, shards, parts = model_id(run), stamps(run, "*.parquet"), json.loads((run / "splits.json").read_text())
    for seed in (90, 91):
        write_phantom(str(data / f"added-{seed}"), make_phantom(seed))
    train(str(data), str(run))
    assert model_id(run) != first
    assert Segmenter.load(run / "models" / first).description.id == first
    assert shards.items() <= stamps(run, "*.parquet").items()
    assert all(entry in json.loads((run / "splits.json").read_text())["assignments"] for entry in parts["assignments"])
    assert len(list((run / "model").glob("*.safetensors"))) == 1


def spoil_labels(data, names):
    for name in names:
        (path,) = (data / name).glob("*seg*")
        label = nibabel.load(path)
        nibabel.save(nibabel.Nifti1Image(np.zeros(label.shape, np.uint8), label.affine), path)


def learned(run):
    """The loss of every epoch, and Net0's weights. Validation labels may choose among the main checkpoints."""
    net0 = [
        tensor.tolist() for network in net0s(Segmenter.load(run / "model")) for tensor in network.state_dict().values()
    ]
    return [(row["fold"], row["loss"]) for row in read_csv(str(run / "history.csv"))], net0


@pytest.mark.parametrize("kind", ["split", "fine-tuning", "folds"])
def test_no_held_out_label_reaches_training(data, tmp_path, kind):
    configuration, options = tiny({"split.test": 0.2}), {"folds": Folds(2)} if kind == "folds" else {}
    if kind == "fine-tuning":
        for seed in range(4):
            write_phantom(str(tmp_path / "other" / f"p{seed}"), make_phantom(30 + seed))
        options = {"init": train(str(tmp_path / "other"), str(tmp_path / "start"), tiny()).model}

    def outcome(name):
        train(str(data), str(tmp_path / name), configuration, **options)
        losses, net0 = learned(tmp_path / name)
        return [row for row in losses if row[0] != "1"], net0[: len(net0) // (2 if kind == "folds" else 1)]

    plain = outcome("plain")
    parts = {
        entry["case"]: entry["part"]
        for entry in json.loads((tmp_path / "plain/splits.json").read_text())["assignments"]
    }
    spoil_labels(data, [name for name, part in parts.items() if part == "test"])
    assert outcome("test") == plain
    assert model_id(tmp_path / "test") == model_id(tmp_path / "plain")
    spoil_labels(data, [name for name, part in parts.items() if part in ("validation", 0)])
    assert outcome("validation") == plain
    spoil_labels(data, [next(name for name, part in parts.items() if part in ("train", 1))])
    assert outcome("train") != plain


def test_folds_one_at_a_time_give_pooled_scores_and_one_model(phantoms, tmp_path):
    assert train(str(phantoms), str(tmp_path), tiny(), folds=Folds(2, only=1)).model is None
    result = train(str(phantoms), str(tmp_path), folds=Folds(only=0))
    assert (
        result.scores["validation"].cases
        == len({row["case"] for row in read_csv(str(tmp_path / "validation.csv"))})
        == 6
    )
    one, other = net0s(Segmenter.load(result.model))
    assert not one.parts[0].head.weight.equal(other.parts[0].head.weight)


def test_training_on_every_case(phantoms, tmp_path):
    result = train(str(phantoms), str(tmp_path), tiny({"split.validation": 0}))
    assert (result.scores, Segmenter.load(result.model).description.training.cases) == ({}, 6)


def test_fine_tuning_continues_both_phases_and_scores_before_and_after(trained_run, tmp_path):
    for seed in range(4):
        write_phantom(str(tmp_path / "data" / f"p{seed}"), make_phantom(30 + seed))
    arguments = (str(tmp_path / "data"), str(tmp_path / "run"))
    with pytest.raises(InputError, match=r"keeps the starting model's data\.scaling"):
        train(*arguments, Configuration(overrides=["data.scaling=minmax"]), init=str(trained_run / "model"))
    result = train(
        *arguments, Configuration(overrides=["net0.epochs=1", "train.epochs=1"]), init=str(trained_run / "model")
    )
    assert min(scores.dice["WT"] for scores in result.scores.values()) > 0.6
    assert set(result.scores) == {"validation", "validation before fine-tuning"}
    assert all(float(row["dice_WT"]) > 0.5 for row in read_csv(str(tmp_path / "run/history.csv")))
    start, tuned = (Segmenter.load(run / "model").description for run in (trained_run, tmp_path / "run"))
    assert (tuned.training.started_from, tuned.settings.omt) == (start.id, start.settings.omt)
    assert set(tuned.training.fingerprints) > set(start.training.fingerprints)
    assert train(*arguments) == result


def test_a_model_holds_no_name_or_path(phantoms, trained_run):
    for path in (trained_run / "model").iterdir():
        assert not [word for word in ("phantom", str(phantoms.parent), "pytest") if word.encode() in path.read_bytes()]
    assert "Research only" in (trained_run / "model/README.md").read_text()


def test_clean_removes_only_what_can_be_rebuilt(phantoms, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "cache/notes.txt").write_text("mine")
    kept = {path for path in run.rglob("*.*") if "cache" not in path.relative_to(run).parts} | {run / "cache/notes.txt"}
    assert clean(str(run)) > 0
    assert kept <= set(run.rglob("*.*"))
    train(str(phantoms), str(run))
    assert not stamps(run, "*.parquet")
    with pytest.raises(InputError, match="not an omtseg run"):
        clean(str(phantoms))


def test_the_disk_estimate_is_close_and_refuses_early(phantoms, trained_run, tmp_path, monkeypatch):
    from omtseg.jobs.check import check
    from omtseg.runs.preparing import estimate_bytes

    phases, entries = Segmenter.load(trained_run / "model").phases, check(str(phantoms)).entries
    estimate = sum(estimate_bytes(phase, entry) for entry in entries for phase in phases)
    assert 0.8 < estimate / sum(path.stat().st_size for path in trained_run.rglob("*.parquet")) < 2.5
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 1000)
    with pytest.raises(InputError, match="GB free"):
        train(str(phantoms), str(tmp_path), tiny())
    with pytest.raises(InputError, match="GB free"):
        prepare(str(phantoms), str(tmp_path), tiny())


def test_a_case_that_cannot_be_mapped_costs_no_finished_work(phantoms, tmp_path, monkeypatch):
    from omtseg.data.views.omt import OmtView
    from omtseg.errors import MapError

    store, victim = OmtView.store, []

    def failing(view, scan, tumour, *rest):
        victim[:] = victim or [scan.brain.sum()]
        if tumour is not None and scan.brain.sum() == victim[0]:
            raise MapError("no valid map")
        return store(view, scan, tumour, *rest)

    monkeypatch.setattr(OmtView, "store", failing)
    with pytest.raises(InputError, match=r"(?s)no valid map.*--skip-bad"):
        train(str(phantoms), str(tmp_path), tiny())
    net0 = stamps(tmp_path / "networks", "*.safetensors")
    assert train(str(phantoms), str(tmp_path), skip_bad=True).model
    assert len(net0) == 1
    assert net0.items() < stamps(tmp_path / "networks", "*.safetensors").items()
    assert "no valid map" in json.loads((tmp_path / "status.json").read_text())["failures"][0]["message"]

    # Once the fault is gone, the network that lacked a case does not pass for the whole one.
    lacking = Segmenter.load(tmp_path / "model").description
    monkeypatch.undo()
    train(str(phantoms), str(tmp_path))
    whole = Segmenter.load(tmp_path / "model").description
    assert (whole.training.cases, whole.id != lacking.id) == (lacking.training.cases + 1, True)


def test_a_held_out_case_that_fails_scores_zero_until_it_is_mended(phantoms, tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("omtseg.runs.held_out.MaskPair", None)
        first = train(str(phantoms), str(tmp_path), tiny({"net0.epochs": 10, "train.epochs": 15}))
    assert first.unscored
    assert Segmenter.load(first.model).description.scores["validation"].dice["WT"] == 0
    assert not train(str(phantoms), str(tmp_path)).unscored
    assert Segmenter.load(first.model).description.scores["validation"].dice["WT"] > 0


def test_fine_tuning_with_a_preset_is_gentle_validated_and_repeatable(phantoms, tmp_path):
    start = train(str(phantoms), str(tmp_path / "start"), tiny({"split.validation": 0})).model
    for seed in range(3):
        write_phantom(str(tmp_path / "data" / f"p{seed}"), make_phantom(30 + seed))
    (tmp_path / "c.yaml").write_text("preset: cpu\nnet0.epochs: 1\ntrain.epochs: 1\npredict.orientations: 1")
    for name, config in (("named", str(tmp_path / "c.yaml")), ("inherited", None)):
        arguments = (str(tmp_path / "data"), str(tmp_path / name), Configuration(config=config))
        result = train(*arguments, init=start)
        assert "validation before fine-tuning" in result.scores
        assert train(*arguments, init=start) == result
        rate = Segmenter.load(result.model).settings.train.learning_rate
        assert rate == pytest.approx(0.3 * layers.preset("cpu").train.learning_rate)


def test_a_users_own_network_trains_and_loads_only_when_trusted(phantoms, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nclass Net(nn.Sequential):\n"
        "    def __init__(self, i, o): super().__init__(nn.Conv3d(i, o, 1))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = train(
        str(phantoms), str(tmp_path / "run"), tiny({"network.name": "mine:Net", "network.widths": None})
    ).model
    with pytest.raises(InputError, match="--trust-code"):
        Segmenter.load(model)
    assert type(net0s(Segmenter.load(model, trust_code=True))[0].parts[0]).__module__ == "mine"


def test_a_batch_follows_the_workers_with_which_the_run_began(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.cluster.launching.Workers.require_ray", lambda _: None)  # one process does their work
    model = train(str(phantoms), str(tmp_path), tiny({"train.workers": 8, "net0.batch": 8})).model
    settings, preset = Segmenter.load(model).settings, layers.preset("cpu")
    assert (settings.train.batch, settings.train.learning_rate) == (8, 2 * preset.train.learning_rate)
    assert (settings.net0.batch, settings.net0.learning_rate) == (8, preset.net0.learning_rate)
    before = stamps(tmp_path, "*.safetensors")
    train(str(phantoms), str(tmp_path), tiny({"train.workers": 3, "net0.batch": 8}))
    assert stamps(tmp_path, "*.safetensors") == before


def test_a_raised_batch_can_be_lowered_for_fewer_workers(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.cluster.launching.Workers.require_ray", lambda _: None)
    with pytest.raises(OmtsegError, match="lower rate"):
        train(str(phantoms), str(tmp_path), tiny({"train.workers": 4, "train.learning_rate": 1e30}))
    net0 = stamps(tmp_path / "networks", "*.safetensors")
    settings = Segmenter.load(train(str(phantoms), str(tmp_path), tiny({"train.batch": 1})).model).settings
    assert (settings.net0.batch, settings.train.batch) == (4, 1)
    assert net0 and net0.items() < stamps(tmp_path / "networks", "*.safetensors").items()
