import nibabel
import numpy as np
import pytest

from omtseg.data.labels import from_depth
from omtseg.data.masks import read_mask, read_note
from omtseg.errors import InputError
from tests.data.cases import labels, phantom, read_only, save, write_case


@pytest.fixture
def prediction(tmp_path):
    write_case(tmp_path)
    case = read_only(tmp_path)
    (tmp_path / "mask.nii.gz").write_bytes(case.frame.encode(from_depth(case.depth, "msd"), {"labels": "msd"}))
    return str(tmp_path / "mask.nii.gz")


def test_our_own_masks_are_converted_whatever_is_declared(prediction):
    mask = read_mask(prediction, "brats2023")
    assert np.array_equal(mask.depth, phantom().depth)
    assert np.allclose(mask.affine, phantom().affine)
    assert (mask.scheme, mask.note, mask.spacing_mm) == ("msd", {"labels": "msd"}, (5.0, 5.5, 5.25))


@pytest.mark.parametrize("real, given", [("msd", "brats2023"), ("brats2021", "brats2023"), ("brats2023", None)])
def test_other_masks_in_another_scheme_are_refused(tmp_path, real, given):
    with pytest.raises(InputError, match=r"mask\.nii.*--labels"):
        read_mask(save(tmp_path / "mask.nii", labels(real)), given)


def test_an_empty_mask_needs_no_scheme(tmp_path):
    path = save(tmp_path / "mask.nii", 0 * labels())
    assert not read_mask(path).depth.any()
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
    case, depth, path = read_only(tmp_path), phantom().depth.copy(), tmp_path / "mask.nii.gz"
    voxel_ml = 5.0 * 5.5 * 5.25 / 1000
    row = {f"{name}_ml": round(np.sum(depth > r) * voxel_ml, 3) for r, name in enumerate(("wt", "tc", "et"))}
    path.write_bytes(case.frame.encode(from_depth(case.depth, written), {"labels": written, "row": row}))
    if corrected:
        depth[tuple(np.argwhere(depth == 1)[:3].T)] = 0
    image = nibabel.load(path)
    nibabel.Nifti1Image(from_depth(depth, now), image.affine, image.header).to_filename(path)
    assert np.array_equal(read_mask(str(path), now, declared=True).depth, depth)
    if corrected and now != written:
        with pytest.raises(InputError, match=f"written with {written} labels.*--labels"):
            read_mask(str(path), written)
    else:
        assert np.array_equal(read_mask(str(path), written).depth, depth)
