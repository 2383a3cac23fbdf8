import json
import shutil

import pytest

from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.train import train
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import read_csv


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
