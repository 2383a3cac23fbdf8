"""Labels that were cropped, padded or saved without an affine."""

import nibabel
import numpy as np
import pytest

from omtseg.data import images
from omtseg.data.images.frame import Grid
from omtseg.data.images.placing import on_one_grid
from omtseg.errors import InputError
from tests.data.cases import assert_is_phantom, labels, phantom, read_only, write_case

EXTENT = tuple(slice(int(index.min()), int(index.max()) + 1) for index in np.nonzero(labels()))
CORONAL = np.array([[0, -1], [2, 1], [1, -1]])


def whole():
    return nibabel.Nifti1Image(labels(), phantom().affine)


def cropped():
    return whole().slicer[EXTENT]


def padded():
    affine = phantom().affine.copy()
    affine[:, 3] = affine @ [-3, 0, -1, 1]
    return nibabel.Nifti1Image(np.pad(labels(), ((3, 2), (0, 5), (1, 0))), affine)


def shifted(image, shift_mm):
    return nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine + np.eye(4, k=3) * shift_mm)


def loaded(image, path):
    image.to_filename(path)
    file = images.read(str(path))
    grid = Grid.of(file)
    return grid.to_ras(file.stored[..., 0]), grid


PLACEABLE = [
    cropped(),
    padded(),
    cropped().as_reoriented(CORONAL),
    nibabel.Nifti1Image(labels(), None),
    nibabel.Nifti1Image(labels(), np.eye(4)),
    nibabel.Nifti1Image(labels(), np.diag([-1, -1, 1, 1])),
]


@pytest.mark.parametrize("label", PLACEABLE)
def test_a_label_is_placed_on_its_scans(tmp_path, label):
    label.to_filename(write_case(tmp_path)["seg"])
    case = read_only(tmp_path)
    assert_is_phantom(case)
    assert sum(case.class_voxels) == np.count_nonzero(labels())


def test_a_bare_label_takes_the_voxel_order_of_its_scans(tmp_path):
    for role, path in write_case(tmp_path).items():
        turned = nibabel.load(path).as_reoriented(CORONAL)
        nibabel.Nifti1Image(np.asarray(turned.dataobj), np.eye(4) if role == "seg" else turned.affine).to_filename(path)
    assert_is_phantom(read_only(tmp_path))


@pytest.mark.parametrize("other", PLACEABLE)
@pytest.mark.parametrize("order", [1, -1])
def test_two_masks_meet_on_one_grid(tmp_path, other, order):
    one, two = (loaded(whole(), tmp_path / "a.nii"), loaded(other, tmp_path / "b.nii"))[::order]
    first, second, grid = on_one_grid(*one, *two)
    assert np.array_equal(first, second) and first.shape == grid.shape
    places = nibabel.affines.apply_affine(grid.affine, np.argwhere(first))
    assert np.allclose(places, nibabel.affines.apply_affine(phantom().affine, np.argwhere(labels())))


@pytest.mark.parametrize(
    "other, message",
    [
        (shifted(cropped(), 2.5), "Resample"),
        (shifted(whole(), 5.0), "5.0 mm apart. If only the header is wrong, copy the header"),
        (nibabel.Nifti1Image(labels()[EXTENT], phantom().affine), "unclear which side was cropped"),
        (nibabel.Nifti1Image(labels()[EXTENT], None), "b.nii has no affine.*copy the header"),
        (
            nibabel.Nifti1Image(labels()[1:], phantom().affine @ nibabel.affines.from_matvec(np.eye(3), [900] * 3)),
            "far apart",
        ),
    ],
)
def test_what_cannot_be_placed_for_certain_is_refused(tmp_path, other, message):
    with pytest.raises(InputError, match=f"b.nii and .*a.nii are on different grids.*{message}"):
        on_one_grid(*loaded(other, tmp_path / "b.nii"), *loaded(whole(), tmp_path / "a.nii"))


def test_a_crop_of_a_mask_whose_affine_is_the_identity_is_placed(tmp_path):
    truth = nibabel.Nifti1Image(labels(), np.eye(4))
    first, second, _ = on_one_grid(
        *loaded(truth.slicer[EXTENT], tmp_path / "b.nii"), *loaded(truth, tmp_path / "a.nii")
    )
    assert np.array_equal(first, labels()) and np.array_equal(second, labels())


def test_scoring_does_not_guess_between_two_voxel_orders(tmp_path):
    truth = whole().as_reoriented(np.array([[0, -1], [1, -1], [2, 1]]))
    bare = nibabel.Nifti1Image(np.asarray(truth.dataobj), np.eye(4))
    with pytest.raises(InputError, match=r"b.nii has no affine.*copy the header") as caught:
        on_one_grid(*loaded(bare, tmp_path / "b.nii"), *loaded(truth, tmp_path / "a.nii"))
    assert "esample" not in str(caught.value)
