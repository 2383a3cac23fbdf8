import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.config.settings import Settings
from omtseg.data.clinical import cache
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.train import train
from omtseg.metrics import dice
from omtseg.models.phase import phases_of
from omtseg.models.saved import read_description
from omtseg.runs import held_out, methods
from omtseg.runs.fine_tuning import StartingModel
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import read_csv
from tests.data.cases import only_files
from tests.data.heads import brain_phantom, series, write_study


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_the_kept_masks_have_every_score_that_evaluate_gives_them(phantoms, trained_run, tmp_path):
    rows = {row["case"]: row for row in read_csv(str(trained_run / "validation.csv"))}
    assert list(next(iter(rows.values())))[:7] == ["case", "fold", "split", "dice_WT", "dice_TC", "dice_ET", "doubt"]
    assert sorted(path.name for path in (trained_run / "held_out").iterdir()) == [f"{case}.nii.gz" for case in rows]
    result = evaluate(str(trained_run / "held_out"), str(phantoms), str(tmp_path))
    means = [float(row["mean"]) for row in read_csv(str(trained_run / "table.csv"))]
    assert means == pytest.approx([row["mean"] for row in result.table], abs=1e-5)
    scored = read_csv(str(tmp_path / "scores.csv"))
    assert [(row["status"], row["split"]) for row in scored] == [("ok", "validation")] * 3 * len(rows)
    for row in scored:
        for measure in list(row)[3:15]:
            held_out = float(rows[row["case"]][f"{measure}_{row['region']}"])
            assert held_out == pytest.approx(float(row[measure]), abs=1e-4), measure


def test_a_lost_mask_comes_back_and_only_our_outdated_ones_go(phantoms, run):
    before = {path.name: path.read_bytes() for path in (run / "held_out").iterdir()}
    (run / "held_out" / min(before)).unlink()
    OutputFolder(str(run)).write("held_out/gone.nii.gz", before[min(before)])
    (run / "held_out/mine.txt").write_bytes(b"notes")
    train(str(phantoms), str(run))
    assert {path.name: path.read_bytes() for path in (run / "held_out").iterdir()} == before | {"mine.txt": b"notes"}


def test_the_methods_give_the_epochs_that_ran_and_not_those_that_were_asked_for(phantoms, run):
    asked = (run / "methods.txt").read_text()
    assert "4 cases were used for training and 2 cases for validation" in asked
    assert "cube of 24³ voxels" in asked
    assert asked.count("was trained for 30 epochs, drawing") == 2
    for path in run.glob("networks/*/stage.json"):
        stage = json.loads(path.read_text())
        path.write_text(json.dumps(stage | {"history": stage["history"][:23]}))
    train(str(phantoms), str(run))
    assert (run / "methods.txt").read_text().count("was trained for 23 epochs") == 2
    assert "was trained for 23 epochs" in (run / "report.html").read_text()


def test_a_case_that_chose_the_starting_model_is_no_test_case(phantoms, run, monkeypatch):
    calls = []
    monkeypatch.setattr("omtseg.jobs.train.score_held_out", lambda *given, with_test: calls.append(given) or ({}, []))
    train(str(phantoms), str(run))
    study, settings, folds = calls[0]
    # As if the run's model were fine-tuned, with its validation cases and one training case locked away for testing.
    tested = [*study.splits.validation(), study.splits.train()[0]]
    moved = [
        entry.model_copy(update={"part": "test"}) if entry.case in tested else entry
        for entry in study.splits.assignments
    ]
    start = StartingModel(str(run / "model"), read_description(str(run / "model")))
    study = replace(study, init=start, splits=study.splits.model_copy(update={"assignments": moved}))
    means, _ = held_out.score_held_out(study, settings, folds, with_test=True)
    assert "test" not in means and [row["split"] for row in read_csv(str(run / "validation.csv"))] == ["validation"] * 2
    text = (run / "methods.txt").read_text()
    assert "had been trained (1) were not scored" in text and "validated (2) were counted as validation" in text


def test_the_methods_name_a_time_limit_and_each_clean_up_rule():
    rules = {"ET": {"min_mm3": 40, "largest_confidence": 0.7}, "WT": {"min_confidence": 0.9}, "TC": {}}
    changes = {"train.epochs": 300, "train.max_minutes": 16, "predict.clean_up": rules, "predict.min_et_mm3": 0}
    settings = layers.apply(Settings(), changes)
    assert (
        "main network was trained for 235 to 240.5 epochs, by fold (a limit of 16 min shortened the schedule from 300)"
        in methods._fitting(phases_of(settings, GLIOMA), 1, [240.5, 235])
    )
    assert methods._clean_up(settings.predict, GLIOMA) == [
        "In WT, a piece other than the largest was removed if it had a mean probability below 0.9.",
        "In ET, a piece other than the largest was removed if it was smaller than 40 mm³, and the largest piece was "
        "removed if its mean probability was below 0.7.",
    ]


def test_a_raw_case_is_scored_against_a_label_that_was_drawn_on_another_grid(trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE, str(tmp_path / "cache"))
    files = only_files(write_study(tmp_path / "p7", skull=False, label_on="flair"), labels="brats2021")
    model = read_description(str(trained_run / "model"))
    job = held_out._Scoring(str(trained_run / "model"), model, "cpu", model.task, model.task, str(tmp_path))
    (row,) = job.rows([files], "Scoring")
    mask = np.asarray(nibabel.load(tmp_path / "held_out/p7.nii.gz").dataobj)
    true_dice = dice(mask, series("t1ce", False).seen(brain_phantom().labels))
    assert row["reference_moved"] and true_dice > 0.5
    assert row["regions"]["WT"]["dice"] == pytest.approx(true_dice, abs=0.06)
