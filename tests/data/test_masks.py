from pathlib import Path

import nibabel
import numpy as np
import pytest

from omtseg.config.schemes import SCHEMES, build_task
from omtseg.data import images
from omtseg.data.labels import to_values
from omtseg.data.mask_notes import keep_record
from omtseg.data.masks import read_mask, read_note
from omtseg.errors import InputError
from omtseg.infer.earlier_mask import EarlierMask
from tests.data.cases import labels, phantom, read_only, save, write_case


@pytest.fixture
def prediction(tmp_path):
    write_case(tmp_path)
    case = read_only(tmp_path)
    (tmp_path / "mask.nii.gz").write_bytes(case.frame.encode(to_values(case.labels, SCHEMES["msd"]), {"labels": "msd"}))
    return str(tmp_path / "mask.nii.gz")


def test_our_own_masks_are_converted_whatever_is_declared(prediction):
    mask = read_mask(prediction, SCHEMES["brats2023"])
    assert np.array_equal(mask.labels, phantom().labels)
    assert np.allclose(mask.affine, phantom().affine)
    assert (mask.task.name, mask.note, mask.spacing_mm) == ("msd", {"labels": "msd"}, (5.0, 5.5, 5.25))


@pytest.mark.parametrize("real, given", [("msd", "brats2023"), ("brats2021", "brats2023"), ("brats2023", None)])
def test_other_masks_in_another_scheme_are_refused(tmp_path, real, given):
    with pytest.raises(InputError, match=r"mask\.nii.*--labels"):
        read_mask(save(tmp_path / "mask.nii", labels(real)), SCHEMES.get(given))


def test_an_empty_mask_needs_no_scheme(tmp_path):
    path = save(tmp_path / "mask.nii", 0 * labels())
    assert not read_mask(path).labels.any()
    assert read_note(path) == (None, False)


@pytest.mark.parametrize("voxel, shift_mm, intact", [(0, 0, True), (1, 0, False), (0, 1, False)])
def test_an_edit_shows_but_saving_again_does_not(prediction, voxel, shift_mm, intact):
    image = nibabel.load(prediction)
    voxels, affine = np.asanyarray(image.dataobj).copy(), image.affine.copy()
    voxels[0, 0, 0] = voxel
    affine[0, 3] += shift_mm
    nibabel.Nifti1Image(voxels, affine, image.header).to_filename(prediction)
    assert read_note(prediction) == ({"labels": "msd"}, intact)


@pytest.mark.parametrize("written", ["brats2021", "brats2023", "msd"])
@pytest.mark.parametrize("now", ["brats2021", "brats2023", "brats2024-ped", "msd"])
@pytest.mark.parametrize("corrected", [False, True])
def test_a_note_that_outlives_a_relabelling_is_never_believed(tmp_path, written, now, corrected):
    write_case(tmp_path)
    case, classes, path = read_only(tmp_path), phantom().labels.copy(), tmp_path / "mask.nii.gz"
    voxel_ml = 5.0 * 5.5 * 5.25 / 1000
    row = {f"{name}_ml": round(np.sum(classes > r) * voxel_ml, 3) for r, name in enumerate(("wt", "tc", "et"))}
    path.write_bytes(case.frame.encode(to_values(case.labels, SCHEMES[written]), {"labels": written, "row": row}))
    if corrected:
        classes[tuple(np.argwhere(classes == 1)[:3].T)] = 0
    image = nibabel.load(path)
    nibabel.Nifti1Image(to_values(classes, SCHEMES[now]), image.affine, image.header).to_filename(path)
    assert np.array_equal(read_mask(str(path), SCHEMES[now], declared=True).labels, classes)
    if corrected and now != written:
        with pytest.raises(InputError, match=f"written with {written} labels.*--labels"):
            read_mask(str(path), SCHEMES[written])
    else:
        assert np.array_equal(read_mask(str(path), SCHEMES[written]).labels, classes)


def test_a_users_task_outlives_an_editor_that_drops_the_note(tmp_path):
    task = build_task("mine", {"Läsion": 7, "rim": 300})
    write_case(tmp_path)
    case, path = read_only(tmp_path), str(tmp_path / "a.nii.gz")
    note = {"labels": task.name, "task": task.model_dump(mode="json"), "row": {}}
    Path(path).write_bytes(case.frame.encode(to_values(case.labels.clip(max=2), task), note))
    keep_record("a", images.read(path), note, {})
    image = nibabel.load(path)
    voxels = np.asanyarray(image.dataobj).copy()
    voxels[0, 0, 0] = 300
    nibabel.Nifti1Image(voxels, image.affine).to_filename(path)
    assert read_mask(path, SCHEMES["brats2023"]).task == task
    row = EarlierMask.read(path, "a").corrected_row()
    assert row["rim_ml"] == pytest.approx(np.sum(voxels == 300) * 5.0 * 5.5 * 5.25 / 1000, abs=1e-3)
    assert [column for column in row if column.endswith("_ml")] == ["wt_ml", "läsion_ml", "rim_ml"]


def test_a_cavity_drawn_into_a_mask_of_three_tissues_is_read_as_one(tmp_path):
    write_case(tmp_path)
    case, path = read_only(tmp_path), tmp_path / "mask.nii.gz"
    row = {f"{name}_ml": np.sum(case.labels > r) * 5.0 * 5.5 * 5.25 / 1000 for r, name in enumerate(("wt", "tc", "et"))}
    path.write_bytes(
        case.frame.encode(to_values(case.labels, SCHEMES["brats2024"]), {"labels": "brats2024", "row": row})
    )
    assert read_mask(str(path)).task.region_names == ("WT", "TC", "ET")
    image = nibabel.load(path)
    voxels = np.asanyarray(image.dataobj).copy()
    voxels[:2, :2, :2] = 4
    nibabel.Nifti1Image(voxels, image.affine, image.header).to_filename(path)
    assert read_mask(str(path)).task == SCHEMES["brats2024"]


SPLIT_CORE = build_task("split", {"swelling": 2, "core": 1, "rim": 4})


@pytest.mark.parametrize(
    ("written", "given", "expected"),
    [
        (SCHEMES["brats2024"].limited_to(SCHEMES["brats2023"].class_names), None, SCHEMES["brats2024"]),
        (SCHEMES["binary"], SCHEMES["brats2021"], SCHEMES["brats2021"]),
        (build_task("joined", {"swelling": 2, "core": [1, 4]}), SPLIT_CORE, SPLIT_CORE),
    ],
)
def test_a_class_that_an_expert_adds_to_a_prediction_is_kept(tmp_path, written, given, expected):
    write_case(tmp_path)
    case, path = read_only(tmp_path), tmp_path / "mask.nii.gz"
    predicted = case.labels.clip(max=len(written.classes) - len(written.absent))
    note = {"labels": written.name, "task": written.model_dump(mode="json"), "row": {}}
    path.write_bytes(case.frame.encode(to_values(predicted, written), note))
    assert read_mask(str(path), given).task == written
    image = nibabel.load(path)
    voxels = np.asanyarray(image.dataobj).copy()
    voxels[:2, :2, :2] = 4
    nibabel.Nifti1Image(voxels, image.affine, image.header).to_filename(path)
    assert read_mask(str(path), given, trust=True).task == expected
