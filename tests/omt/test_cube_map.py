"""Sampling, the way back, the quality figures and the densities, each against a slow and plain answer."""

import numpy as np
import pytest
import torch
from scipy import ndimage, spatial, stats

from omtseg.errors import InputError
from omtseg.omt import CubeMap, solve
from omtseg.omt.density import dilate, equalise, grow, tumour_density, whole_brain_density
from omtseg.omt.grids import box_filter
from omtseg.omt.quality import count_folds

SHAPE = (30, 36, 26)
SPACING_MM = (2.0, 2.0, 3.0)
OFFSETS = np.indices(SHAPE) - np.array([14.5, 17.5, 12.5])[:, None, None, None]
BRAIN = ((OFFSETS / np.array([13, 16, 11])[:, None, None, None]) ** 2).sum(0) <= 1
TUMOUR = ((OFFSETS - 3) ** 2).sum(0) <= 25
DENSITY = BRAIN * (1 + 3.0 * TUMOUR)


def voxels_of(cube_map):
    return np.rint(cube_map.cube_to_voxel).astype(int).reshape(3, -1)


def test_floats_are_interpolated_and_labels_take_the_nearest_voxel():
    cube_map = solve(DENSITY, SPACING_MM, 48)
    rng = np.random.default_rng(0)
    volume = rng.random(SHAPE)
    np.testing.assert_allclose(
        cube_map.to_cube(volume), ndimage.map_coordinates(volume, cube_map.cube_to_voxel, order=1), atol=1e-4
    )
    for dtype in (bool, np.uint8, np.uint16, ">i4"):
        labels = np.asfortranarray(rng.integers(0, 4, SHAPE).astype(dtype))[::-1]
        cube = cube_map.to_cube(labels)
        assert cube.dtype == labels.dtype
        np.testing.assert_array_equal(cube.ravel(), labels[*voxels_of(cube_map)])
    with pytest.raises(InputError, match="last axes"):
        cube_map.to_cube(np.zeros((3, 3, 3)))


def test_a_coarse_cube_does_not_alias_but_keeps_a_ramp():
    cube_map = solve(DENSITY, SPACING_MM, 8)
    checks = (-1.0) ** np.indices(SHAPE).sum(0)
    assert ndimage.map_coordinates(checks, cube_map.cube_to_voxel, order=1).std() > 0.15
    assert cube_map.to_cube(checks).std() < 0.08
    np.testing.assert_allclose(cube_map.to_cube(np.indices(SHAPE, float)), cube_map.cube_to_voxel, atol=1e-3)


@pytest.mark.parametrize("size", [12, 24, 40])
def test_the_way_back_is_equation_14(size):
    density = DENSITY.copy()
    density[0, 0, 0] = 1e-3  # an island that no point reaches
    cube_map = solve(density, SPACING_MM, size)
    flat = np.ravel_multi_index(voxels_of(cube_map), SHAPE)
    counts = np.bincount(flat, minlength=density.size).reshape(SHAPE)
    values = np.random.default_rng(0).random(size**3)
    means = np.bincount(flat, values, density.size).reshape(SHAPE) / np.maximum(counts, 1)
    back = cube_map.to_brain(values.reshape((size,) * 3))
    hit, empty = (counts > 0) & (density > 0), (counts == 0) & (density > 0)
    np.testing.assert_allclose(back[hit], means[hit], atol=1e-5)
    assert not back[density == 0].any()

    # Carrying the points' own coordinates back shows which point each empty voxel took.
    centres_mm = np.argwhere(empty) * SPACING_MM
    taken_mm = np.linalg.norm(cube_map.to_brain(cube_map.cube_to_voxel)[:, empty].T * SPACING_MM - centres_mm, axis=1)
    nearest_mm, _ = spatial.KDTree(cube_map.cube_to_voxel.reshape(3, -1).T * SPACING_MM).query(centres_mm)
    assert (taken_mm - nearest_mm).max() < np.linalg.norm(SPACING_MM)
    assert (taken_mm - nearest_mm).mean() < min(SPACING_MM) / 4


def test_the_dense_region_is_magnified_by_its_share_of_the_mass():
    cube_map = solve(DENSITY, SPACING_MM, 64)
    expected = (DENSITY[TUMOUR].sum() / DENSITY.sum()) / (TUMOUR.sum() / BRAIN.sum())
    assert cube_map.enlarged_ratio(TUMOUR) == pytest.approx(expected, rel=0.06)
    assert cube_map.round_trip_dice(TUMOUR) == 1


def test_folds_are_the_cells_with_no_positive_jacobian():
    points = np.indices((9, 9, 9)) + np.random.default_rng(0).normal(0, 0.6, (3, 9, 9, 9))
    columns = []
    for axis in (1, 2, 3):
        column = np.diff(points, axis=axis)
        for other in {1, 2, 3} - {axis}:
            column = (np.delete(column, 0, other) + np.delete(column, -1, other)) / 2
        columns.append(np.moveaxis(column, 0, -1))
    expected = int((np.linalg.det(np.stack(columns, -1)) <= 0).sum())
    assert count_folds(torch.tensor(points).float()) == expected > 0


def test_quality_of_maps_made_by_hand():
    identity = torch.tensor(np.indices((16, 16, 16))).float()
    density = torch.ones(16, 16, 16)
    assert CubeMap(identity, density, (1, 1, 1)).quality() == pytest.approx(
        {"folds": 0, "mass_error": 0, "transport_cost": 0}, abs=1e-6
    )
    density[:8] = 3  # holds 3/4 of the mass and 1/2 of the points
    assert CubeMap(identity, density, (1, 1, 1)).mass_error() == pytest.approx(0.5)
    mirrored = CubeMap(identity.flip(1), density, (1, 1, 1)).quality()
    assert mirrored["folds"] == 15**3
    assert mirrored["transport_cost"] == pytest.approx(4 * (1 - 16**-2) / 12)


def test_densities_follow_equations_11_to_13():
    flair = np.random.default_rng(0).gamma(4, size=SHAPE) * BRAIN
    flair[15, 18, 13] = 1e9  # one hot voxel must not flatten the rest
    brain = torch.tensor(BRAIN)
    equalised = equalise(torch.tensor(flair).float(), brain)
    np.testing.assert_allclose(equalised[brain], stats.rankdata(flair[BRAIN]) / BRAIN.sum(), atol=2e-3)
    support = grow(brain)
    np.testing.assert_array_equal(support, ndimage.binary_dilation(BRAIN))
    region = dilate(torch.tensor(TUMOUR), 6.5, SPACING_MM)
    np.testing.assert_array_equal(region, ndimage.distance_transform_edt(~TUMOUR, SPACING_MM) <= 6.5)

    exponential = np.exp(1.5 * equalised.numpy())
    np.testing.assert_allclose(whole_brain_density(equalised, support, 1.5), exponential * support.numpy(), rtol=1e-5)
    total, share = (
        ndimage.uniform_filter(v, 5, mode="constant") for v in (np.where(region, exponential, 1), np.ones(SHAPE))
    )
    blurred = total / share * support.numpy()
    np.testing.assert_allclose(tumour_density(equalised, support, region, 1.5, 5, (1, 1, 1)), blurred, rtol=1e-5)
    np.testing.assert_array_equal(tumour_density(equalised, support, region & False, 1.5, 5, (1, 1, 1)), support)


@pytest.mark.parametrize("widths", [(1, 3, 5), (0, 2.5, 4), (1.2, 40, 7)])
def test_the_box_filter_agrees_with_scipy(widths):
    volume = np.random.default_rng(0).random((6, 7, 8))
    total, weight = volume, np.ones_like(volume)
    for axis, width in enumerate(widths):
        half, offsets = max(width, 1) / 2, np.arange(-25, 26)
        covered = (np.minimum(offsets + 0.5, half) - np.maximum(offsets - 0.5, -half)).clip(0)
        total, weight = (ndimage.correlate1d(one, covered, axis, mode="constant") for one in (total, weight))
    np.testing.assert_allclose(box_filter(torch.from_numpy(volume), widths), total / weight)
