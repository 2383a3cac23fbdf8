import shutil

import pytest

from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.train import train
from omtseg.storage.tables import read_csv


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_the_kept_masks_have_every_score_that_evaluate_gives_them(phantoms, trained_run, tmp_path):
    rows = {row["case"]: row for row in read_csv(str(trained_run / "validation.csv"))}
    assert list(next(iter(rows.values())))[:7] == ["case", "fold", "split", "dice_WT", "dice_TC", "dice_ET", "doubt"]
    assert sorted(path.name for path in (trained_run / "masks").iterdir()) == [f"{case}.nii.gz" for case in rows]
    evaluate(str(trained_run / "masks"), str(phantoms), str(tmp_path))
    scored = [row for row in read_csv(str(tmp_path / "scores.csv")) if row["case"] in rows]
    assert len(scored) == 3 * len(rows)
    for row in scored:
        for measure in list(row)[3:15]:
            held_out = float(rows[row["case"]][f"{measure}_{row['region']}"])
            assert held_out == pytest.approx(float(row[measure]), abs=1e-4), measure


def test_a_lost_mask_comes_back_and_only_our_outdated_ones_go(phantoms, run):
    from omtseg.storage.outputs import OutputFolder

    before = {path.name: path.read_bytes() for path in (run / "masks").iterdir()}
    (run / "masks" / min(before)).unlink()
    OutputFolder(str(run)).write("masks/gone.nii.gz", before[min(before)])
    (run / "masks/mine.txt").write_bytes(b"notes")
    train(str(phantoms), str(run))
    assert {path.name: path.read_bytes() for path in (run / "masks").iterdir()} == before | {"mine.txt": b"notes"}
