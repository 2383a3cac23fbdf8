"""`measure`, on masks of known shapes."""

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from omtseg.jobs.measure import measure
from omtseg.report import recording
from omtseg.storage.tables import read_csv, write_csv

BRATS = ReadOptions(labels="brats2021")
OBLIQUE = nibabel.affines.from_matvec(Rotation.from_euler("xz", (15, 20), degrees=True).as_matrix() * [-1, -2, 5])


@pytest.fixture(autouse=True)
def masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "masks").mkdir()


def write_mask(name, length=20, values=(2, 4), affine=OBLIQUE):
    """A block of oedema of length × 20 × 20 mm around 0.4 mL that enhance, and 0.04 mL of oedema apart from it."""
    voxels = np.zeros((40, 20, 10), np.uint8)
    if length:
        voxels[2 : 2 + length, 2:12, 1:5] = voxels[36:38, 16:18, 8] = values[0]
        voxels[4:9, 4:8, 2:4] = values[1]
    nibabel.save(nibabel.Nifti1Image(voxels, affine), f"masks/{name}.nii.gz")


def saved(name, *columns):
    return [tuple(row[column] for column in columns) for row in read_csv(f"out/{name}.csv")]


def test_volumes_lesions_and_change_over_time(tmp_path):
    for name, length in (("p1_baseline", 20), ("p1_week12", 0), ("p1_week6", 30), ("p2", 10)):
        write_mask(name, length)
    (tmp_path / "masks/p3.nii.gz").write_bytes(b"x")
    before = {path: path.read_bytes() for path in (tmp_path / "masks").iterdir()}
    measure("masks", "out", reading=BRATS)
    assert saved("cases", "patient", "status", "wt_ml", "lesions", "days_since_first", "wt_ml_change") == [
        ("p1", "ok", "8.04", "2", "0", ""),
        ("p1", "nothing detected", "0.0", "0", "84", "-12.04"),
        ("p1", "ok", "12.04", "2", "42", "4.0"),
        ("p2", "ok", "4.04", "2", "", ""),
        ("p3", "failed", "", "", "", ""),
    ]
    assert saved("lesions", "time_point", "lesion", "wt_ml", "et_ml", "longest_mm", "rano_long_mm")[:2] == [
        ("baseline", "1", "8.0", "0.4", f"{np.linalg.norm([19, 18, 15]):.1f}", f"{np.hypot(4, 6):.1f}"),
        ("baseline", "2", "0.04", "0.0", f"{np.hypot(1, 2):.1f}", ""),
    ]
    centre_mm = nibabel.affines.apply_affine(OBLIQUE, [11.5, 6.5, 2.5])
    assert list(map(float, saved("lesions", "x_mm", "y_mm", "z_mm")[0])) == pytest.approx(centre_mm, abs=0.06)
    assert "p1_week6" in (tmp_path / "out/report.html").read_text()
    assert {path: path.read_bytes() for path in (tmp_path / "masks").iterdir()} == before


def test_a_rerun_follows_the_masks_and_loses_nothing_that_was_typed(tmp_path):
    for name in ("anna", "berta", "carla"):
        write_mask(name)
    measure("masks", "out", reading=BRATS)
    typed = [{"patient": "7", "time_point": "2024-03-01"}, {"patient": "7", "time_point": "2024-01-31"}, {}]
    write_csv("out/cases.csv", [row | cells for row, cells in zip(read_csv("out/cases.csv"), typed, strict=True)])
    write_csv("out/lesions.csv", [row | {"seen": row["lesion"] == "2" or ""} for row in read_csv("out/lesions.csv")])
    write_mask("anna", 30)
    (tmp_path / "masks/carla.nii.gz").unlink()
    for _ in range(2):
        measure("masks", "out", reading=BRATS)
    assert saved("cases", "patient", "days_since_first", "wt_percent_change") == [("7", "30", "49.8"), ("7", "0", "")]
    assert saved("lesions", "patient", "wt_ml", "seen") == [
        ("7", "12.0", ""),
        ("7", "0.04", ""),
        ("7", "8.0", ""),
        ("7", "0.04", "True"),
    ]
    assert saved("removed_lesions", "case", "seen") == [("anna", "True"), ("carla", "True")]


def test_a_flag_outlives_a_spreadsheet(tmp_path):
    write_mask("a")
    measure("masks", "out", reading=BRATS)
    write_csv("out/cases.csv", [row | {"review": "TRUE", "review_reason": "why"} for row in read_csv("out/cases.csv")])
    measure("masks", "out", reading=BRATS)
    page = (tmp_path / "out/report.html").read_text()
    assert all(text in page for text in ("To review</span><strong>1<", '<tr class="flagged">', "<mark>why</mark>"))


def test_masks_of_one_value_need_no_scheme_even_under_a_brats_id():
    write_mask("BraTS2021_00001", values=(1, 1))
    write_mask("BraTS2021_00002", 0)
    rows = measure("masks", "out")
    assert [(row["wt_ml"], "tc_ml" in row) for row in rows] == [(8.04, False), (0, False)]


def test_scans_give_a_lesion_its_side_unless_they_are_anothers(phantoms):
    case = phantoms / "phantom-0-000"
    label, scan = (nibabel.load(next(case.glob(pattern))) for pattern in ("*seg*", "*flair*"))
    voxels = np.asarray(label.dataobj)
    x_mm = [nibabel.affines.apply_affine(scan.affine, np.argwhere(v))[:, 0].mean() for v in (voxels, scan.get_fdata())]
    true_side = "left" if x_mm[0] < x_mm[1] else "right"
    assert measure(str(case), "out")[0]["lesion_rows"][0]["side"] == true_side

    moved = label.affine + np.outer([1, 0, 0, 0], [0, 0, 0, 500])
    for affine, side in ((label.affine, true_side), (moved, None)):
        nibabel.save(nibabel.Nifti1Image(voxels, affine), f"masks/{case.name}.nii.gz")
        (row,) = measure("masks", "out", scans=str(phantoms), reading=ReadOptions(labels="brats2023"))
        assert (row["lesion_rows"][0].get("side"), "outside their brain" in row["message"]) == (side, side is None)


def test_another_commands_results_and_a_users_table_are_refused(tmp_path):
    write_mask("a")
    with recording(str(tmp_path / "predicted"), "predict"):
        pass
    with pytest.raises(InputError, match="results of `omtseg predict`"):
        measure("masks", "predicted", reading=BRATS)
    write_csv("out/lesions.csv", [{"case": "a", "lesion": "mine"}])
    with pytest.raises(InputError, match=r"lesions\.csv.*another OUT"):
        measure("masks", "out", reading=BRATS)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["lesions.csv"]
