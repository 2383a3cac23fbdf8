import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch

from omtseg import storage
from omtseg.config import layers
from omtseg.data.case import read_case
from omtseg.data.find.options import ReadOptions
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.errors import InputError
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict
from omtseg.models.assembly import loaded
from omtseg.models.saved import read_description
from omtseg.storage.tables import read_csv, write_csv
from tests.s3 import s3_bucket, s3_server  # noqa: F401


@pytest.fixture
def run_predict(trained_run, tmp_path):
    for seed, name in enumerate("ab"):
        write_phantom(str(tmp_path / "data" / name), make_phantom(50 + seed))

    def run(data="data", **options):
        rows = predict(str(trained_run / "model"), str(tmp_path / data), str(tmp_path / "out"), **options)
        return {row["case"]: row for row in rows}

    return run


def saved_rows(tmp_path, name="cases.csv"):
    return {row["case"]: row for row in read_csv(str(tmp_path / "out" / name))}


def voxels_of(path):
    return np.asarray(nibabel.load(path).dataobj)


def edit_with_nibabel(path, change):
    """This keeps the header's note."""
    mask = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(change(np.asarray(mask.dataobj).copy()), mask.affine, mask.header), path)


def edit_with_itk(path, change):
    """This keeps nothing of the header but the geometry."""
    mask = SimpleITK.ReadImage(path)
    edited = SimpleITK.GetImageFromArray(change(SimpleITK.GetArrayFromImage(mask)))
    edited.CopyInformation(mask)
    SimpleITK.WriteImage(edited, path)


def erase_a_little(voxels):
    voxels[tuple(np.argwhere(voxels == voxels.max())[:5].T)] = 0
    return voxels


def rename_case(folder, name):
    for path in folder.glob("*.nii.gz"):
        path.rename(path.with_name(name + path.name.removeprefix(folder.name)))
    folder.rename(folder.with_name(name))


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


def test_a_case_that_loses_or_gains_a_sequence_is_predicted_again(trained_run, tmp_path, monkeypatch):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    description = read_description(str(model))
    settings = layers.apply(description.settings, {"augment.missing": 0.5})
    storage.write_json(str(model / "model.json"), description.model_copy(update={"settings": settings}).model_dump())

    def with_unused_inputs(phase, state, device):
        """Such a model is also told which sequences it has. The tiny one's weights take no notice."""
        wider = {key: torch.cat([value, 0 * value], 1) for key, value in state.items() if value.shape[1:2] == (4,)}
        return loaded(phase, state | wider, device)

    monkeypatch.setattr("omtseg.infer.segmenter.loaded", with_unused_inputs)
    monkeypatch.setattr("omtseg.models.included.FOLDER", str(model))
    write_phantom(str(tmp_path / "a"), make_phantom(50))
    t1ce, aside = tmp_path / "a/a_t1ce.nii.gz", tmp_path / "aside"
    for has_t1ce in (False, True, False):
        aside.rename(t1ce) if has_t1ce else t1ce.rename(aside)
        (row,) = predict(tmp_path / "a", out=tmp_path / "out")
        saved, lesion = saved_rows(tmp_path)["a"], read_csv(str(tmp_path / "out/lesions.csv"))[0]
        assert (row["status"], row.get("reused"), saved["not_assessed"]) == ("ok", None, "" if has_t1ce else "ET")
        assert {"t1ce" in saved["sequences"], bool(saved["et_ml"]), bool(lesion["et_ml"])} == {has_t1ce}

    # The model's guess at enhancing tumour gets a volume only once somebody has changed it.
    path = tmp_path / "out/a.nii.gz"
    assert np.any(np.asarray(nibabel.load(path).dataobj) == 3)
    for value, not_assessed in ((2, "ET"), (3, "")):
        edit_with_nibabel(
            path, lambda voxels, value=value: np.pad(voxels[1:], [(1, 0), (0, 0), (0, 0)], constant_values=value)
        )
        (row,) = predict(tmp_path / "a", out=tmp_path / "out")
        assert (row["status"], row["not_assessed"], row["et_ml"] is None) == ("corrected", not_assessed, value == 2)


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


@pytest.mark.parametrize("conflict", ["scans have changed", "another model", "another case", "not written by"])
def test_a_mask_that_is_not_ours_to_replace_is_left_alone(run_predict, tmp_path, conflict):
    run_predict()
    path, options = tmp_path / "out/a.nii.gz", {}
    if conflict == "scans have changed":
        edit_with_nibabel(path, lambda voxels: voxels[::-1])
        write_phantom(str(tmp_path / "data/a"), make_phantom(70))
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
    assert saved_rows(tmp_path)["a"]["status"] == "failed"
    assert bool(saved_rows(tmp_path)["a"]["wt_ml"]) == (conflict == "another model")
    assert run_predict(overwrite=True, **options)["a"]["status"] == "ok"
    assert path.read_bytes() != before


def test_probabilities_and_another_scheme_on_request(run_predict, tmp_path):
    run_predict()
    row = run_predict(probabilities=True, reading=ReadOptions(labels="brats2021"))["a"]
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
    before, reading = (tmp_path / "p1.nii.gz").read_bytes(), ReadOptions(channels=("flair", "t1", "t1ce", "t2"))
    with pytest.raises(InputError, match="one of the input files"):
        predict(str(trained_run / "model"), str(tmp_path), str(tmp_path), reading=reading, overwrite=True)
    assert (tmp_path / "p1.nii.gz").read_bytes() == before


@pytest.mark.parametrize(
    "text", ["case,flair,labels\na,a.nii.gz,b.nii.gz\n", "case;status;review;model\na;ok;False;1\n", "my,columns\n"]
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


@pytest.mark.parametrize(
    "edit, with_records", [(edit_with_nibabel, True), (edit_with_itk, True), (edit_with_itk, False)]
)
def test_a_corrected_mask_stays_and_has_its_own_volumes(run_predict, tmp_path, edit, with_records):
    first, path = run_predict(reading=ReadOptions(labels="msd"))["a"], tmp_path / "out/a.nii.gz"
    edit(path, erase_a_little)
    if not with_records:
        shutil.rmtree(tmp_path / "out/.omtseg")
    before, voxels = path.read_bytes(), voxels_of(path)
    assert run_predict(reading=ReadOptions(labels="msd"))["a"]["status"] == "corrected"
    row = saved_rows(tmp_path)["a"]
    assert (row["status"], row["labels"], row["doubt"], row["model"]) == ("corrected", "msd", "", first["model"])
    volumes = [float(row[column]) for column in ("wt_ml", "tc_ml", "et_ml")]
    assert volumes == pytest.approx([0.027 * np.count_nonzero(voxels > depth) for depth in range(3)])
    assert volumes[0] == pytest.approx(first["wt_ml"] - 5 * 0.027)
    assert path.read_bytes() == before
    assert not (tmp_path / "out/figures/a.jpg").exists()


@pytest.mark.parametrize("way", ["saved again", "corrected", "renamed", "records lost", "moved away"])
def test_the_scheme_and_a_training_case_are_known_after_itk(trained_run, phantoms, tmp_path, way):
    validated = {row["case"] for row in read_csv(str(trained_run / "validation.csv"))}
    case = next(folder for folder in sorted(phantoms.iterdir()) if folder.is_dir() and folder.name not in validated)
    truth, masks = shutil.copytree(case, tmp_path / "truth" / case.name), tmp_path / "masks"
    predict(str(trained_run / "model"), str(truth), str(masks), reading=ReadOptions(labels="msd"))
    path = masks / f"{case.name}.nii.gz"
    if way == "moved away":
        masks = tmp_path / "elsewhere"
        masks.mkdir()
        SimpleITK.WriteImage(SimpleITK.ReadImage(path), masks / path.name)
    else:
        edit_with_itk(path, erase_a_little if way == "corrected" else lambda voxels: voxels)
    true_et = voxels_of(next(truth.glob("*seg*"))) == 3
    predicted = voxels_of(path)
    if way == "renamed":
        rename_case(truth, "other")
        path.rename(masks / "other.nii.gz")
    elif way == "records lost":
        shutil.rmtree(masks / ".omtseg")
    assert len(evaluate(str(masks), str(tmp_path / "truth"), str(tmp_path / "scores")).trained_on) == 1
    rows = read_csv(str(tmp_path / "scores/scores.csv"))
    assert float(rows[1]["predicted_ml"]) == pytest.approx(0.027 * np.count_nonzero(predicted >= 2))
    assert float(rows[2]["true_ml"]) == pytest.approx(0.027 * true_et.sum())


@pytest.mark.parametrize("with_records", [True, False])
def test_rows_follow_removed_and_renamed_cases_and_lose_no_remark(run_predict, tmp_path, with_records):
    write_phantom(str(tmp_path / "data/c"), make_phantom(61))
    write_phantom(str(tmp_path / "second/d"), make_phantom(50 if with_records else 62))  # 50 is a's scans again
    run_predict()
    write_csv(
        str(tmp_path / "out/cases.csv"), [row | {"remark": f"saw {n}"} for n, row in saved_rows(tmp_path).items()]
    )
    run_predict("second")
    run_predict("data/c")
    assert list(saved_rows(tmp_path)) == ["a", "b", "c", "d"]
    shutil.rmtree(tmp_path / "data/c")
    if not with_records:
        shutil.rmtree(tmp_path / "out/.omtseg")
    rename_case(tmp_path / "data/b", "e")
    run_predict()
    assert {name: row["remark"] for name, row in saved_rows(tmp_path).items()} == {"a": "saw a", "d": "", "e": ""}
    assert [row["remark"] for row in saved_rows(tmp_path, "removed_cases.csv").values()] == ["saw b", "saw c"]
    assert (tmp_path / "out/c.nii.gz").exists()
    (tmp_path / "out/d.nii.gz").unlink()
    run_predict()
    assert list(saved_rows(tmp_path)) == ["a", "e"]


def test_a_row_comes_back_once_a_clash_of_names_is_mended(run_predict, tmp_path):
    first = run_predict("data/a")["a"]
    write_phantom(str(tmp_path / "second/a"), make_phantom(70))
    assert run_predict("second")["a"]["status"] == "failed"
    assert "data:image/jpeg" not in (tmp_path / "out/report.html").read_text()
    rename_case(tmp_path / "second/a", "z")
    run_predict("second")
    assert (list(saved_rows(tmp_path)), float(saved_rows(tmp_path)["a"]["wt_ml"])) == (["a", "z"], first["wt_ml"])


@pytest.mark.parametrize("place, overwrite", [("disk", True), ("s3", False)])
def test_a_mask_that_another_predict_wrote_meanwhile_stays(
    trained_run, tmp_path, monkeypatch, request, place, overwrite
):
    out = request.getfixturevalue("s3_bucket") if place == "s3" else str(tmp_path / "out")
    for seed, name in enumerate(("slow/a", "quick/a", "quick/b")):
        write_phantom(str(tmp_path / name), make_phantom(50 + seed))
    model, quick = str(trained_run / "model"), {}

    def read_while_the_other_runs(*arguments, **options):
        monkeypatch.setattr("omtseg.runs.segmenting.read_case", read_case)
        predict(model, str(tmp_path / "quick"), out)
        quick.update({name: storage.read_bytes(f"{out}/{name}") for name in ("a.nii.gz", "figures/a.jpg")})
        return read_case(*arguments, **options)

    monkeypatch.setattr("omtseg.runs.segmenting.read_case", read_while_the_other_runs)
    (row,) = predict(model, str(tmp_path / "slow"), out, overwrite=overwrite)
    assert "another case of the same name" in row["message"]
    assert all(storage.read_bytes(f"{out}/{name}") == content for name, content in quick.items())
    saved = [(row["case"], row["status"], bool(row["wt_ml"])) for row in read_csv(f"{out}/cases.csv")]
    assert saved == [("a", "failed", False), ("b", "ok", True)]
    assert {row["case"] for row in read_csv(f"{out}/lesions.csv")} == {"b"}


def test_scans_that_move_or_are_uploaded_again_keep_their_masks(trained_run, tmp_path, s3_bucket, monkeypatch):  # noqa: F811
    write_phantom(str(tmp_path / "a"), make_phantom(50))
    for path in (tmp_path / "a").iterdir():
        storage.write_bytes(f"{s3_bucket}/a/{path.name}", path.read_bytes())
    downloaded, digest = [], storage.digest
    monkeypatch.setattr(storage, "digest", lambda path: downloaded.append(path) or digest(path))

    def reused_and_downloads(data):
        downloaded.clear()
        (row,) = predict(str(trained_run / "model"), data, str(tmp_path / "out"))
        return row.get("reused"), sum(map(storage.is_remote, downloaded))

    assert reused_and_downloads(str(tmp_path / "a")) == (None, 0)
    assert reused_and_downloads(f"{s3_bucket}/a") == (True, 4)
    assert reused_and_downloads(f"{s3_bucket}/a") == (True, 0)
    monkeypatch.setattr(storage, "etag", lambda path: "as under KMS" if storage.is_remote(path) else None)
    assert reused_and_downloads(f"{s3_bucket}/a") == (True, 4)


def test_a_failed_picture_does_not_cost_the_mask(run_predict, tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.jobs.predict_case.picture_of", lambda *_: 1 / 0)
    row = run_predict("data/a")["a"]
    assert (row["status"], row["message"][:10]) == ("ok", "No picture")
    assert 0.027 * np.count_nonzero(voxels_of(tmp_path / "out/a.nii.gz")) == pytest.approx(row["wt_ml"])


def test_a_users_pictures_and_probabilities_stay(run_predict, tmp_path):
    theirs = [tmp_path / "out/figures/a.jpg", tmp_path / "out/probabilities/a_probabilities.nii.gz"]
    for path in theirs:
        storage.write_bytes(str(path), b"mine")
    run_predict("data/a")
    assert run_predict("data/a", probabilities=True)["a"]["status"] == "ok"
    assert [path.read_bytes() for path in theirs] == [b"mine", b"mine"]
    assert voxels_of(tmp_path / "out/probabilities/a_probabilities.omtseg.nii.gz").shape[3] == 3


def test_one_cases_mask_can_be_named(run_predict, trained_run, tmp_path):
    model, folder = str(trained_run / "model"), tmp_path / "mine"
    storage.write_bytes(str(folder / "cases.csv"), b"mine")
    (row,) = predict(model, str(tmp_path / "data/a"), str(folder / "mask.nii.gz"))
    assert 0.027 * np.count_nonzero(voxels_of(folder / "mask.nii.gz")) == pytest.approx(row["wt_ml"])
    assert predict(model, str(tmp_path / "data/b"), str(folder / "mask.nii.gz"))[0]["status"] == "failed"
    with pytest.raises(InputError, match="2 cases"):
        predict(model, str(tmp_path / "data"), str(folder / "both.nii.gz"))
    with pytest.raises(InputError, match=r"end OUT in \.nii\.gz"):
        predict(model, str(tmp_path / "data/a"), str(folder / "mask.nii"))
    assert sorted(path.name for path in folder.iterdir()) == ["cases.csv", "mask.nii.gz"]
    assert (folder / "cases.csv").read_bytes() == b"mine"
