"""A predicted mask never passes for the truth, or for the mask of other scans."""

import gzip
import shlex
import shutil

import deflate
import numpy as np
import pytest
import SimpleITK

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.images import nifti
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.errors import InputError
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.measure import measure
from omtseg.jobs.predict import predict
from omtseg.storage.tables import read_csv, write_csv
from tests.jobs.test_predict import edit_with_itk, edit_with_nibabel, erase_a_little, saved_rows, voxels_of


@pytest.fixture(scope="module")
def predicted_once(trained_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    for seed, case in enumerate(("a/p1", "a/p2", "b/p1")):
        write_phantom(str(folder / case), make_phantom(50 + seed))
    predict(str(trained_run / "model"), str(folder / "a"), str(folder / "out"), probabilities=True)
    return folder


@pytest.fixture
def run_predict(predicted_once, trained_run, tmp_path, monkeypatch):
    """Sites a and b each have a p1. `out` holds the masks of a, which has moved since."""
    shutil.copytree(predicted_once, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda data, **options: {r["case"]: r for r in predict(str(trained_run / "model"), data, "out", **options)}


def edit_rows(**cells):
    write_csv("out/cases.csv", [row | cells for row in read_csv("out/cases.csv")])


def failed_cases(truth, **options):
    return [failure["case"] for failure in evaluate("out", truth, "scores", **options).failures]


@pytest.mark.parametrize("name", ["p1/mask", "p1/p1_seg", "masks/p1_seg", "labels/p1"])
def test_our_mask_is_no_label_until_it_is_corrected(run_predict, tmp_path, name):
    path = tmp_path / f"a/{name}.nii.gz"
    next((tmp_path / "a/p1").glob("*seg*")).unlink()
    path.parent.mkdir(exist_ok=True)
    shutil.copy("out/p1.nii.gz", path)

    def labels(**options):
        return read_case(find_cases("a", **options).cases[0], with_labels=True).labels

    with pytest.raises(InputError, match=r"omtseg predicted.*--trust-names"):
        labels()
    assert failed_cases("a") == ["p1"]
    assert np.count_nonzero(labels(trust=True)) == np.count_nonzero(voxels_of(path))
    edit_with_nibabel(path, erase_a_little)
    assert np.count_nonzero(labels()) == np.count_nonzero(voxels_of(path))
    assert failed_cases("a") == []


@pytest.mark.parametrize("name", ["p1/mask", "p1/p1_label", "p1/ours_seg", "masks/p1_seg", "labels/p1"])
@pytest.mark.parametrize("real", ["p1_seg", "p1_mask"])
def test_our_mask_gives_way_to_a_real_label(run_predict, tmp_path, name, real):
    next((tmp_path / "a/p1").glob("*seg*")).rename(f"a/p1/{real}.nii.gz")
    before, path = find_cases("a"), tmp_path / f"a/{name}.nii.gz"
    path.parent.mkdir(exist_ok=True)
    shutil.copy("out/p1.nii.gz", path)
    after = find_cases("a")
    assert (after.cases, after.problems) == (before.cases, [])


def test_a_folder_of_predictions_may_be_the_truth_and_is_called_so(run_predict):
    result = evaluate("out", "out", "scores")
    assert result.failures == [] and "agreement and not accuracy" in result.notes[0]


def test_a_mask_is_not_scored_for_the_scans_that_failed(run_predict, tmp_path):
    assert run_predict("b")["p1"]["status"] == "failed"
    with pytest.raises(InputError, match=r"may be of other scans.*another case"):
        failed_cases("b")
    assert failed_cases("a") == []
    (tmp_path / "a/p2/p2_t2.nii.gz").write_bytes(b"x")
    run_predict("a")
    assert failed_cases("a") == ["p2"]


def test_a_mask_that_lost_its_note_is_corrected_only_for_its_own_scans(run_predict, tmp_path):
    edit_with_itk("out/p1.nii.gz", erase_a_little)
    shutil.rmtree("out/.omtseg")
    for data, status in (("b", "failed"), ("a", "corrected"), ("b", "failed"), ("a", "corrected")):
        run_predict(data)
        row = saved_rows(tmp_path)["p1"]
        assert (row["status"], bool(row["wt_ml"])) == (status, data == "a")


@pytest.mark.parametrize("way", ["at once", "after a refusal", "records lost", "mask deleted"])
def test_a_users_cells_never_pass_to_another_patient(run_predict, tmp_path, way):
    edit_rows(mrn="A-123")
    first = saved_rows(tmp_path)["p1"]
    if way == "after a refusal":
        run_predict("b")
    elif way == "records lost":
        shutil.rmtree("out/.omtseg")
    elif way == "mask deleted":
        (tmp_path / "out/p1.nii.gz").unlink()
    run_predict("b", overwrite=True)
    assert [row["mrn"] for row in saved_rows(tmp_path).values()] == ["", "A-123"]
    assert saved_rows(tmp_path, "removed_cases.csv") == {"p1": first}


@pytest.mark.parametrize("way", ["records lost", "refused", "picture damaged"])
def test_edited_cells_stay_while_the_mask_does(run_predict, tmp_path, way):
    edit_rows(message="checked by AB", review="no")
    before = saved_rows(tmp_path)
    if way == "refused":
        run_predict("a")
        assert run_predict("a", overrides={"predict.orientations": 1})["p1"]["status"] == "failed"
    elif way == "picture damaged":
        (tmp_path / "out/figures/p1.jpg").write_bytes(b"")
    else:
        shutil.rmtree("out/.omtseg")
    run_predict("a")
    assert saved_rows(tmp_path) == before


def test_a_removed_case_leaves_although_its_data_set_has_moved(run_predict, tmp_path):
    run_predict("a")
    shutil.rmtree(shutil.move("a", "moved") + "/p1")
    run_predict("moved")
    assert (list(saved_rows(tmp_path)), list(saved_rows(tmp_path, "removed_cases.csv"))) == (["p2"], ["p1"])


def test_the_other_sets_scheme_is_not_forced_on_our_corrected_masks(run_predict):
    shutil.copytree("out", "theirs", ignore=shutil.ignore_patterns("[!p]*", "prob*"))
    for case in ("p1", "p2"):
        edit_with_nibabel(f"out/{case}.nii.gz", erase_a_little)
        shutil.copy(f"out/{case}.nii.gz", "theirs")
        edit_with_itk(f"theirs/{case}.nii.gz", np.uint8([0, 2, 1, 3]).take)
    result = evaluate("theirs", "a", "scores", prediction_labels="msd", against="out")
    assert result.failures == []
    assert [row["difference"] for row in result.comparison if row["metric"] == "dice"] == [0, 0, 0]


def test_a_rerun_mends_what_was_cut_short(run_predict, tmp_path):
    names = ("figures/p1.jpg", "probabilities/p2_probabilities.nii.gz", "status.json", "report.html")
    whole = {tmp_path / "out" / name: (tmp_path / "out" / name).read_bytes() for name in names}
    for path, content in whole.items():
        path.write_bytes(content[: len(content) // 2])
    (tmp_path / "out/cases.csv").write_bytes(b"")
    run_predict("a", probabilities=True)
    assert all(path.stat().st_size > 0.9 * len(content) for path, content in whole.items())
    assert list(saved_rows(tmp_path)) == ["p1", "p2"]
    assert not list(tmp_path.glob("out/**/*.omtseg.*"))


def test_a_patients_name_leaves_the_headers_that_the_first_release_wrote(run_predict, tmp_path):
    shutil.rmtree("out/.omtseg")
    paths = [tmp_path / "out/p1.nii.gz", tmp_path / "out/probabilities/p1_probabilities.nii.gz"]
    before = [voxels_of(path) for path in paths]
    for path in paths:
        content = bytearray(gzip.decompress(path.read_bytes()))
        content[148:228] = b"DOE^JOHN".ljust(80, b"\0")
        path.write_bytes(deflate.gzip_compress(content, 1))
    assert run_predict("a")["p1"]["reused"] and run_predict("a")["p1"]["reused"]
    for path, voxels in zip(paths, before, strict=True):
        assert b"DOE" not in gzip.decompress(path.read_bytes())
        assert np.array_equal(voxels_of(path), voxels)


def test_named_files_of_several_patients_add_up_in_one_folder(run_predict, tmp_path):
    expected = {case: row["wt_ml"] for case, row in saved_rows(tmp_path).items()}
    shutil.rmtree("out")

    def bare(case):
        files = {path.name.split("_")[1].split(".")[0]: path for path in (tmp_path / case).glob("*.nii.gz")}
        return {name: str(path.rename(path.with_name(f"{name}.nii.gz"))) for name, path in files.items()}

    first, second, namesake = bare("a/p1"), bare("a/p2"), bare("b/p1")
    for scans in (first, second, first):
        run_predict(scans)
    assert {case: row["wt_ml"] for case, row in saved_rows(tmp_path).items()} == expected
    assert "another case" in run_predict(namesake)["p1"]["message"]
    run_predict(first)
    assert {case: row["wt_ml"] for case, row in saved_rows(tmp_path).items()} == expected
    assert not (tmp_path / "out/removed_cases.csv").exists()


def lesions(folder="out"):
    return [(row["case"], row["wt_ml"], row["side"], row["confidence"]) for row in read_csv(f"{folder}/lesions.csv")]


def test_lesions_follow_their_masks_and_measure_agrees(run_predict, tmp_path):
    first = lesions()
    assert [row[:2] for row in first] == [(case, row["wt_ml"]) for case, row in saved_rows(tmp_path).items()]
    assert all(side and 0.5 < float(confidence) <= 1 for *_, side, confidence in first)
    run_predict("b")  # another p1, which fails
    assert lesions() == first[1:]
    (tmp_path / "out/lesions.csv").unlink()
    run_predict("a")
    assert lesions() == first

    def add_a_piece(voxels):
        voxels[:2, :2, :2] = 2
        return voxels

    edit_with_itk("out/p1.nii.gz", add_a_piece)
    assert run_predict("a")["p1"]["lesions"] == 2
    assert [row[:2] for row in lesions()] == [first[0][:2], ("p1", "0.216"), first[1][:2]]
    assert lesions()[0] == (*first[0][:3], "")
    measure("out", "measured")
    assert lesions("measured") == lesions()
    assert [row | {"message": ""} for row in read_csv("out/cases.csv")] == read_csv("measured/cases.csv")

    SimpleITK.WriteImage(SimpleITK.ReadImage("out/p1.nii.gz"), "out/p2.nrrd")  # as if it were p2's correction
    assert [row["lesions"] for row in measure("out", "measured")] == [2, 2]


def test_a_mask_from_before_lesions_were_noted_gets_them_on_a_rerun(run_predict, tmp_path):
    first, file = lesions(), nifti.read("out/p1.nii.gz")
    note = {key: value for key, value in file.note()[0].items() if key not in ("lesions", "brain_centre_mm", "files")}
    (tmp_path / "out/p1.nii.gz").write_bytes(nifti.encode(file.stored[..., 0], file.header, note))
    shutil.rmtree("out/.omtseg")
    (tmp_path / "out/lesions.csv").unlink()
    assert run_predict("a")["p1"]["reused"]
    assert lesions() == [(*first[0][:2], "", ""), first[1]]


def test_the_colour_tables_name_each_value_of_the_masks(predicted_once):
    def entries(name):
        lines = (predicted_once / "out" / name).read_text().splitlines()
        return {int(line.split()[0]): shlex.split(line)[1:] for line in lines if not line.startswith("#")}

    slicer, itk_snap = entries("colours-3d-slicer.ctbl"), entries("colours-itk-snap.txt")
    assert set(slicer) == set(itk_snap) == set(np.unique(voxels_of(predicted_once / "out/p1.nii.gz")))
    assert slicer[3] == ["enhancing_tumour", "255", "209", "70", "255"]
    assert itk_snap[3] == ["255", "209", "70", "1", "1", "1", "enhancing tumour"]
