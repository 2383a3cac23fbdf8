import shutil

import nibabel
import numpy as np
import pytest

from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.data.tables import read_csv
from omtseg.errors import InputError
from omtseg.jobs.check import Reading
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict


@pytest.fixture
def run_predict(trained_run, tmp_path):
    for seed, name in enumerate("ab"):
        write_phantom(str(tmp_path / "data" / name), make_phantom(50 + seed))

    def run(data="data", **options):
        rows = predict(str(trained_run / "model"), str(tmp_path / data), str(tmp_path / "out"), **options)
        return {row["case"]: row for row in rows}

    return run


def test_a_rerun_does_only_new_and_changed_cases(run_predict, tmp_path):
    first = run_predict()
    write_phantom(str(tmp_path / "data/b"), make_phantom(60))
    write_phantom(str(tmp_path / "data/c"), make_phantom(61))
    second = run_predict()
    assert {name: bool(row.get("reused")) for name, row in second.items()} == {"a": True, "b": False, "c": False}
    assert second["b"]["wt_ml"] != first["b"]["wt_ml"]
    run_predict("data/c")
    assert [(r["case"], float(r["wt_ml"])) for r in read_csv(str(tmp_path / "out/cases.csv"))] == [
        (name, row["wt_ml"]) for name, row in second.items()
    ]


def test_one_bad_case_is_named_and_the_rest_finish(run_predict, tmp_path):
    write_phantom(str(tmp_path / "data/c"), make_phantom(61))
    cut, missing = next((tmp_path / "data/a").glob("*flair*")), next((tmp_path / "data/c").glob("*t1c*"))
    cut.write_bytes(cut.read_bytes()[:5000])
    missing.unlink()
    run_predict()
    rows = read_csv(str(tmp_path / "out/cases.csv"))
    assert [row["status"] for row in rows] == ["failed", "ok", "failed"]
    assert cut.name in rows[0]["message"]
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["b.nii.gz"]
    assert cut.name in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("conflict", ["edited", "another model", "another case", "not written by"])
def test_a_mask_that_is_not_ours_to_replace_is_left_alone(run_predict, tmp_path, conflict):
    run_predict()
    path, options = tmp_path / "out/a.nii.gz", {}
    if conflict == "edited":
        mask = nibabel.load(path)
        nibabel.save(nibabel.Nifti1Image(np.asarray(mask.dataobj)[::-1], mask.affine, mask.header), path)
    elif conflict == "another model":
        options = {"overrides": {"predict.orientations": 1}}
    elif conflict == "another case":
        write_phantom(str(tmp_path / "elsewhere/a"), make_phantom(70))
        options = {"data": "elsewhere"}
    else:
        path.write_bytes(b"somebody's file")
    before = path.read_bytes()
    assert conflict in run_predict(**options)["a"]["message"]
    assert path.read_bytes() == before
    assert run_predict(overwrite=True, **options)["a"]["status"] == "ok"
    assert path.read_bytes() != before


def test_probabilities_and_another_scheme_on_request(run_predict, tmp_path):
    run_predict()
    row = run_predict(probabilities=True, reading=Reading(labels="brats2021"))["a"]
    mask = np.asarray(nibabel.load(tmp_path / "out/a.nii.gz").dataobj)
    probabilities = nibabel.load(tmp_path / "out/probabilities/a_probabilities.nii.gz").get_fdata()
    assert set(np.unique(mask)) <= {0, 1, 2, 4}
    assert probabilities.shape == (*mask.shape, 3)
    assert (probabilities[..., 0][mask > 0] >= 0.5).all()
    assert (row["wt_ml"], row["et_ml"]) == pytest.approx([0.027 * np.count_nonzero(m) for m in (mask, mask == 4)])
    assert not evaluate(str(tmp_path / "out"), str(tmp_path / "data"), str(tmp_path / "scores")).failures


def test_evaluate_knows_a_training_case_under_another_name(run_predict, phantoms, trained_run, tmp_path):
    validated = {row["case"] for row in read_csv(str(trained_run / "validation.csv"))}
    source = next(folder for folder in sorted(phantoms.iterdir()) if folder.is_dir() and folder.name not in validated)
    shutil.copytree(source, tmp_path / "data/renamed")
    for path in (tmp_path / "data/renamed").glob("*.nii.gz"):
        path.rename(path.with_name(path.name.replace(source.name, "renamed")))
    run_predict()
    result = evaluate(str(tmp_path / "out"), str(tmp_path / "data"), str(tmp_path / "scores"))
    assert result.trained_on == ["renamed"]
    assert {row["scored"] for row in result.summary} == {2}


def test_no_option_lets_a_mask_replace_its_scan(trained_run, tmp_path):
    phantom = make_phantom(1)
    nibabel.save(nibabel.Nifti1Image(np.moveaxis(phantom.image, 0, -1), phantom.affine), tmp_path / "p1.nii.gz")
    before, reading = (tmp_path / "p1.nii.gz").read_bytes(), Reading(channels=("flair", "t1", "t1ce", "t2"))
    with pytest.raises(InputError, match="one of the input files"):
        predict(str(trained_run / "model"), str(tmp_path), str(tmp_path), reading=reading, overwrite=True)
    assert (tmp_path / "p1.nii.gz").read_bytes() == before


@pytest.mark.parametrize(
    "text", ["case,flair,labels\na,a.nii.gz,b.nii.gz\n", "case;status;review;model\na;ok;False;1\n"]
)
def test_somebody_elses_cases_csv_is_refused_before_any_work(run_predict, tmp_path, text):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/cases.csv").write_text(text)
    with pytest.raises(InputError, match=r"cases\.csv.*another OUT"):
        run_predict()
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == [text]


def test_a_worker_that_cannot_see_the_output_folder_ends_the_job(run_predict, monkeypatch):
    monkeypatch.setattr("omtseg.report.status._save", lambda *_: None)  # as if it went to the head's own disk
    with pytest.raises(InputError, match=r"cannot see .* s3://"):
        run_predict()
