"""Fine scans are averaged down, and their masks return to the input's grid."""

import gzip

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from omtseg.config import layers
from omtseg.config.schemes import SCHEMES
from omtseg.config.settings import Settings
from omtseg.data.case import read_case
from omtseg.data.images.resolution import block_means, block_steps, refined_labels
from omtseg.data.labels import by_region, to_values
from omtseg.data.survey import fingerprints_of
from omtseg.data.views import build_view
from tests.data.cases import only_files, write_case

BRATS2021 = SCHEMES["brats2021"]
STEPS = st.tuples(*[st.integers(1, 4)] * 3)


@pytest.mark.parametrize(
    "spacing_mm, steps",
    [
        ((0.8, 0.8, 0.8), (1, 1, 1)),
        ((0.45, 0.45, 5), (1, 1, 1)),
        ((0.5, 0.5, 1), (2, 2, 1)),
        ((0.3, 0.3, 0.3), (3, 3, 3)),
    ],
)
def test_only_fine_scans_are_averaged(spacing_mm, steps):
    assert block_steps(spacing_mm, 1.0) == steps
    assert block_steps(spacing_mm, 0) == (1, 1, 1)


@pytest.mark.parametrize(
    "changes, size_mm",
    [
        ({"omt.size": 64}, 1),
        ({"omt.size": 256}, 0.5),
        ({"view.name": "patches", "view.spacing_mm": 0.4}, 0.4),
        ({"view.name": "slices", "view.spacing_mm": 2}, 1),
    ],
)
def test_a_model_that_can_use_finer_voxels_gets_them(changes, size_mm):
    assert build_view(layers.apply(Settings(), changes)).working_mm == size_mm


@settings(derandomize=True, max_examples=30, deadline=None)
@given(STEPS, st.permutations(range(3)), st.sampled_from([0, -0.37]))
def test_block_means_are_the_means_of_blocks(steps, axes, background):
    volume = np.random.default_rng(0).random((7, 8, 9)).transpose(axes)[::-1]
    volume[:4, :4, :4] = background
    means = block_means(volume, steps, background)
    for index in np.ndindex(means.shape):
        block = volume[*(slice(at * step, (at + 1) * step) for at, step in zip(index, steps, strict=True))]
        assert means[index] == pytest.approx(block.mean(), abs=1e-6)
    assert means[0, 0, 0] == np.float32(background)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(STEPS, st.permutations(range(4)))
def test_refined_labels_are_the_highest_interpolated_indicator_under_any_numbering(steps, numbers):
    coarse = np.random.default_rng(0).integers(4, size=(4, 5, 3), dtype=np.uint8)
    fine = refined_labels(coarse, steps)
    shares = np.array(
        [ndimage.zoom(1.0 * (coarse == n), steps, order=1, mode="nearest", grid_mode=True) for n in range(4)]
    )
    assert np.allclose(np.take_along_axis(shares, fine[None], 0), shares.max(0))
    numbers = np.array(numbers, np.uint8)
    assert np.array_equal(refined_labels(numbers[coarse], steps), numbers[fine])


@pytest.fixture(scope="module", params=[(0.3, 0.3, 0.3), (0.5, 0.25, 1.0)])
def ball(request, tmp_path_factory):
    """Nested balls in a ramp of intensity, stored coronally, on a grid that the blocks do not divide."""
    shape = tuple(int(32 / size) // 12 * 12 + 11 for size in request.param)
    affine = np.diag([*request.param, 1.0])[:, [0, 2, 1, 3]] * [-1, 1, -1, 1]
    affine[:3, 3] = 16, -16, -16
    affine[:3, 3] -= affine[:3, :3] @ [0, 0, shape[1] - 1] * (affine[:3, 2] < 0)
    places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(np.take(shape, [0, 2, 1])), 0, -1))
    radius = np.linalg.norm(places, axis=-1)
    labels = sum(radius < limit for limit in (11, 8, 5)).astype(np.uint8)
    ramp = ((100 + places @ [1, 2, 3]) * (radius < 15)).astype(np.float32)
    folder = tmp_path_factory.mktemp("fine")
    write_case(folder, affine=affine, flair=ramp, t1=None, t1ce=None, t2=None, seg=to_values(labels, BRATS2021))
    files = only_files(folder, modalities=("flair",), trust=True)
    return files, read_case(files, ("flair",), with_labels=True), affine, ramp, labels, radius


def decoded(content):
    return nibabel.Nifti1Image.from_bytes(gzip.decompress(content))


def test_the_averaged_case_lies_where_the_scan_does(ball):
    files, case, affine, _, labels, _ = ball
    assert 0.9 <= min(case.spacing_mm) <= max(case.spacing_mm) <= 1
    places = nibabel.affines.apply_affine(case.frame.affine, np.moveaxis(np.indices(case.brain.shape), 0, -1))
    inner = np.linalg.norm(places, axis=-1) < 13
    assert np.allclose(case.image[0][inner], 100 + places[inner] @ [1, 2, 3], atol=1e-3)
    assert np.allclose(places[case.labels > 0].mean(0), 0, atol=0.15)
    voxel_ml = abs(np.linalg.det(affine)) / 1000
    region_ml = by_region(case.class_ml, case.task)
    assert list(region_ml.values()) == pytest.approx([(labels > region).sum() * voxel_ml for region in range(3)])
    assert sum(case.class_voxels) * np.prod(case.spacing_mm) / 1000 == pytest.approx(region_ml["WT"], rel=0.02)
    assert fingerprints_of(case) == fingerprints_of(read_case(files, ("flair",), working_mm=0))


def test_the_mask_is_on_the_input_grid_is_smooth_and_has_the_stated_volumes(ball):
    _, case, affine, _, labels, _ = ball
    mask = decoded(case.frame.encode(to_values(case.labels, BRATS2021)))
    saved = np.array([0, 2, 1, 0, 3])[np.asarray(mask.dataobj)]
    assert np.allclose(mask.affine, affine)
    voxel_ml = abs(np.linalg.det(affine)) / 1000
    region_ml = by_region(case.frame.class_ml(case.labels, case.task), case.task)
    assert list(region_ml.values()) == pytest.approx([(saved > region).sum() * voxel_ml for region in range(3)])
    truth = case.frame.grid.to_ras(labels)[case.frame.grid_box]
    blocky = np.kron(case.labels, np.ones(case.frame.steps, np.uint8))[*map(slice, truth.shape)]
    assert (saved != labels).sum() < 0.9 * (blocky != truth).sum()


def test_probabilities_are_interpolated_onto_the_input_grid(ball):
    _, case, affine, ramp, _, radius = ball
    written = decoded(case.frame.encode(np.stack([case.image[0], 2 * case.image[0]])))
    assert np.allclose(written.affine, affine)
    assert np.allclose(written.get_fdata()[radius < 12], ramp[radius < 12, None] * [1, 2], atol=1e-3)
