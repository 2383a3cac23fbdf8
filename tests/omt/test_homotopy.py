"""Algorithms 1 and 2 against known answers."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from omtseg.errors import InputError, MapError
from omtseg.omt import solve
from omtseg.omt.homotopy import map_mesh, solve_homotopy
from omtseg.omt.homotopy.boundary import map_to_cube_surface, map_to_sphere, stretch_laplacian
from omtseg.omt.homotopy.folds import repair_folds
from omtseg.omt.homotopy.interior import MassLaplacian, map_interior
from omtseg.omt.homotopy.mesh import lattice
from omtseg.omt.homotopy.simplices import incidence

X, Y, Z = np.indices((40, 48, 36)) - np.array([19.5, 23.5, 17.5])[:, None, None, None]
RADIUS = np.sqrt((X / 17) ** 2 + (Y / 21) ** 2 + (Z / 15) ** 2)
BRAIN = RADIUS < 1
TUMOUR = np.sqrt((X - 6) ** 2 + (Y + 5) ** 2 + (Z - 3) ** 2) < 7
DENSITY = BRAIN * ndimage.uniform_filter(np.where(TUMOUR, 5.0, 1.0), 3)
SPACING = (4.0, 4.0, 4.0)


def volumes(points, tets):
    return np.linalg.det(points[tets[:, 1:]] - points[tets[:, :1]]) / 6


def areas(points, triangles):
    a, b, c = points[triangles.T]
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


def numerical_gradient(energy, points):
    steps = 1e-6 * np.eye(points.size).reshape(-1, *points.shape)
    return np.array([energy(points + step) - energy(points - step) for step in steps]).reshape(-1, 3) / 2e-6


def shaken_lattice(cells):
    cube, rng = lattice(cells), np.random.default_rng(1)
    return cube, cube.points + rng.uniform(-0.15, 0.15, cube.points.shape) / cells, rng


def sphere(cells):
    vertices, triangles = lattice(cells).surface()
    points = lattice(cells).points[vertices]
    return points / np.linalg.norm(points, axis=1, keepdims=True), triangles


def folded_share(cube_to_voxel):
    corners = np.lib.stride_tricks.sliding_window_view(cube_to_voxel, (2, 2, 2), axis=(1, 2, 3))
    jacobians = np.einsum("aijkxyz,bxyz->ijkab", corners, np.indices((2, 2, 2)) - 0.5)
    return np.mean(np.linalg.det(jacobians) <= 0)


def sample(volume, cube_to_voxel):
    return ndimage.map_coordinates(volume.astype(float), cube_to_voxel, order=0, mode="nearest")


@pytest.mark.parametrize(
    ("sides", "spacing_mm"), [((16, 16, 16), (1, 1, 1)), ((12, 30, 20), (1, 1, 1)), ((20, 14, 12), (0.8, 1, 3))]
)
def test_a_uniform_box_maps_linearly(sides, spacing_mm):
    density = np.pad(np.ones(sides), ((3, 1), (0, 2), (5, 0)))
    cube_to_voxel, figures = solve_homotopy(density, spacing_mm, 16, mesh_mm=2.0)
    expected = (np.indices((16, 16, 16)).T + 0.5) / 16 * sides + (2.5, -0.5, 4.5)
    np.testing.assert_allclose(cube_to_voxel, expected.T, atol=1e-4)
    assert cube_to_voxel.dtype == np.float32
    assert figures["mass_distortion"] < 1e-6
    assert figures["mass_ratio_mean"] == pytest.approx(1)
    lengths = np.multiply(sides, spacing_mm)
    cost = ((lengths / np.cbrt(lengths.prod()) - 1) ** 2).sum() / 12
    assert figures["mesh_transport_cost"] == pytest.approx(cost, rel=0.03, abs=1e-12)


def test_mass_laplacian_is_the_gradient_of_the_stretch_energy():
    cube, image, rng = shaken_lattice(2)
    masses = rng.uniform(0.5, 2, len(cube.tets))
    expected = numerical_gradient(lambda points: (volumes(points, cube.tets) ** 2 / masses).sum() / 2, image)
    np.testing.assert_allclose(MassLaplacian(cube.tets, masses, len(image)).at(image) @ image, expected, atol=1e-8)


def test_mass_laplacian_has_the_dihedral_weights_of_equation_8():
    cube, image, rng = shaken_lattice(2)
    masses = rng.uniform(0.5, 2, len(cube.tets))
    expected = np.zeros((len(image), len(image)))
    for tet, mass in zip(cube.tets, masses, strict=True):
        for i, j in combinations(tet, 2):
            start, end = image[np.setdiff1d(tet, (i, j))]
            first, second = np.cross(end - start, image[[i, j]] - start) / 2
            # The two faces' areas times the cosine of the angle between them.
            expected[[i, j], [j, i]] -= first @ second / (9 * mass)
    expected -= np.diag(expected.sum(axis=1))
    np.testing.assert_allclose(MassLaplacian(cube.tets, masses, len(image)).at(image).toarray(), expected, atol=1e-12)


def test_surface_laplacian_is_the_gradient_of_the_stretch_energy():
    cube, points, rng = shaken_lattice(2)
    vertices, triangles = cube.surface()
    image, measure = points[vertices], rng.uniform(0.5, 2, len(triangles))
    expected = numerical_gradient(lambda moved: (areas(moved, triangles) ** 2 / measure).sum() / 2, image)
    np.testing.assert_allclose(stretch_laplacian(image, triangles, measure) @ image, expected, atol=1e-8)


def test_sphere_map_slides_an_axial_density_along_meridians():
    points, triangles = sphere(16)
    image = map_to_sphere(points, triangles, 1 + 0.7 * points[:, 2])
    # Area on a sphere is uniform in z, so the transport map is the density's cumulative distribution in z.
    height = points[:, 2] + 0.35 * (points[:, 2] ** 2 - 1)
    widening = np.sqrt((1 - height**2) / np.maximum(1 - points[:, 2] ** 2, 1e-12))
    expected = np.column_stack([points[:, :2] * widening[:, None], height])
    assert np.linalg.norm(points - expected, axis=1).max() > 0.3
    assert np.linalg.norm(image - expected, axis=1).max() < 0.03


def test_boundary_map_preserves_the_area_measure_on_the_cube():
    points, triangles = sphere(20)
    points = points * (1 + 0.2 * np.sin(3 * points[:, :1]) * points[:, 1:2])
    density = np.exp(points[:, 1])
    image = map_to_cube_surface(points, triangles, density, 20)
    np.testing.assert_allclose(np.abs(image).max(axis=1), 0.5)
    assert np.linalg.det(image[triangles]).min() > 0
    measure = density[triangles].mean(axis=1) * areas(points, triangles)
    assert np.abs(areas(image, triangles) / 6 - measure / measure.sum()).sum() < 0.06


def test_one_step_integrates_a_density_that_varies_along_one_axis():
    cube = lattice(10)
    points = cube.points / 2
    masses = (1 + points[cube.tets, 0].mean(axis=1)) * volumes(points, cube.tets)
    expected = points.copy()
    expected[:, 0] += (points[:, 0] ** 2 - 0.25) / 2
    boundary = cube.surface()[0]
    image, _ = map_interior(points, cube.tets, masses, boundary, expected[boundary], 1)
    assert np.abs(image - expected).max() < 0.01 < 0.1 < np.abs(points - expected).max()


def test_repair_opens_folds_and_leaves_the_boundary():
    cube = lattice(6)
    free = np.abs(cube.points).max(axis=1) < 1
    image = cube.points + free[:, None] * np.random.default_rng(0).normal(0, 0.08, cube.points.shape)
    folded = np.count_nonzero(volumes(image, cube.tets) <= 0)
    assert folded > 50
    masses = volumes(cube.points, cube.tets)
    assert repair_folds(image, cube.tets, masses, incidence(cube.tets, len(image)), free, 100) == folded
    assert volumes(image, cube.tets).min() > 0
    np.testing.assert_array_equal(image[~free], cube.points[~free])


@pytest.mark.parametrize("refine", [None, TUMOUR])
def test_a_dense_region_gets_its_share_of_the_cube(refine):
    cube_to_voxel, figures = solve_homotopy(DENSITY, SPACING, 40, mesh_mm=9, refine=refine)
    assert sample(TUMOUR, cube_to_voxel).mean() == pytest.approx(DENSITY[TUMOUR].sum() / DENSITY.sum(), rel=0.08)
    assert folded_share(cube_to_voxel) == 0
    assert figures["folded_tetrahedra"] == 0
    assert figures["mass_distortion"] < 0.12
    assert (figures["tetrahedra"] > 12 * 13**3) == (refine is not None)


def test_faint_tissue_is_not_taken_for_empty_space():
    density = BRAIN * np.where(X < -4, 0.04, 1.0)
    cube_to_voxel, _ = solve_homotopy(density, SPACING, 40, mesh_mm=9, partitions=20)
    assert sample(X < -6, cube_to_voxel).mean() == pytest.approx(density[X < -6].sum() / density.sum(), abs=0.015)


def test_more_partitions_distort_less_than_few():
    one, three, eleven = (map_mesh(DENSITY, SPACING, partitions=p, mesh_mm=14).diagnostics() for p in (1, 3, 11))
    assert one["mass_distortion"] > three["mass_distortion"] > eleven["mass_distortion"]


def test_the_map_is_repeatable_and_ignores_the_densitys_scale():
    first, again, scaled = (
        solve_homotopy(density, SPACING, 16, mesh_mm=14, refine=TUMOUR)[0]
        for density in (DENSITY, DENSITY, DENSITY * 2**-40)
    )
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(first, scaled)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), gamma=st.floats(0, 2))
def test_masks_with_bites_tunnels_and_islands_get_valid_maps(seed, gamma):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=BRAIN.shape), 3)
    holes = ndimage.gaussian_filter(rng.normal(size=BRAIN.shape), 2)
    mask = BRAIN & (holes < np.quantile(holes, 0.92)) & (np.hypot(X - rng.uniform(-9, 9), Y) > 2)
    mask[tuple(rng.integers(0, 36, 3))] = True
    density = mask * np.exp(gamma * (field - field.min()) / np.ptp(field))
    cube_to_voxel, _ = solve_homotopy(density, SPACING, 32, mesh_mm=10)
    assert folded_share(cube_to_voxel) <= 0.001
    for half in (X > 0, Y > 0, Z > 0, RADIUS < 0.7):
        assert sample(half, cube_to_voxel).mean() == pytest.approx(density[half].sum() / density.sum(), abs=0.04)


@pytest.mark.parametrize(
    ("density", "mesh_mm", "message"),
    [
        (BRAIN & (RADIUS > 0.93), 10, "empty space would take"),
        (BRAIN * np.where(TUMOUR & (X == 6.5), 1e9, 1), 14, "could not follow this density"),
        (BRAIN, 0.5, "Set mesh_mm to"),
    ],
)
def test_what_cannot_be_mapped_is_refused(density, mesh_mm, message):
    with pytest.raises(MapError, match=message):
        solve_homotopy(density.astype(float), SPACING, 16, mesh_mm=mesh_mm)


@pytest.mark.parametrize(
    "setting",
    [{"partitions": 0}, {"partitions": 2.5}, {"mesh_mm": 0}, {"mesh_mm": np.nan}, {"refine": TUMOUR[1:]}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        solve(DENSITY, SPACING, 16, solver="homotopy", **setting)


def test_both_solvers_give_nearly_the_same_cube_map():
    mesh_map = solve(DENSITY, SPACING, 48, solver="homotopy", mesh_mm=7, refine=TUMOUR)
    entropic_map = solve(DENSITY, SPACING, 48)
    assert np.linalg.norm(mesh_map.cube_to_voxel - entropic_map.cube_to_voxel, axis=0).mean() < 1.5
    assert mesh_map.round_trip_dice(TUMOUR) > 0.99
    assert mesh_map.quality()["transport_cost"] == pytest.approx(mesh_map.diagnostics["mesh_transport_cost"], rel=0.15)
