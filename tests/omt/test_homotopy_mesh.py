"""The mesher, refinement and point location of the homotopy solver."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial import Delaunay, KDTree

from omtseg.omt.homotopy.locate import invert_on_grid, locate_points, locate_rays
from omtseg.omt.homotopy.mesh import lattice, mesh_mask, refine_mesh, sample_density

X, Y, Z = np.indices((30, 36, 26)) - np.array([14.5, 17.5, 12.5])[:, None, None, None]
RADIUS = np.sqrt((X / 12) ** 2 + (Y / 15) ** 2 + (Z / 10) ** 2)
BALL = RADIUS < 1
MASKS = {
    "ball": BALL,
    "tunnel": BALL & (np.hypot(X, Y) > 4),
    "cavity": BALL & (RADIUS > 0.5),
    "island": BALL | ((X < -13) & (Y < -16) & (Z < -11)),
    "halves": BALL & (np.abs(X) > 2),
    "horseshoe": BALL & ~((np.abs(X) < 5) & (Y > -6)),
    "one voxel": (X == 0.5) & (Y == 0.5) & (Z == 0.5),
    "whole grid": np.ones_like(BALL),
}


def volumes(points, tets):
    return np.linalg.det(points[tets[:, 1:]] - points[tets[:, :1]]) / 6


def count_faces(simplices, corners):
    faces = [simplices[:, list(chosen)] for chosen in combinations(range(simplices.shape[1]), corners)]
    return np.unique(np.sort(np.vstack(faces), axis=1), axis=0, return_counts=True)


def assert_is_a_ball(mesh):
    faces, uses = count_faces(mesh.tets, 3)
    assert uses.max() == 2
    np.testing.assert_array_equal(faces[uses == 1], count_faces(mesh.triangles, 3)[0])
    edges, uses = count_faces(mesh.triangles, 2)
    assert (uses == 2).all()
    assert len(np.unique(mesh.triangles)) - len(edges) + len(mesh.triangles) == 2
    assert len(mesh.points) - len(count_faces(mesh.tets, 2)[0]) + len(faces) - len(mesh.tets) == 1
    assert volumes(mesh.points, mesh.tets).min() > 0
    enclosed = np.linalg.det(mesh.points[mesh.triangles]).sum() / 6
    assert volumes(mesh.points, mesh.tets).sum() == pytest.approx(enclosed)


def assert_covers(mesh, mask):
    voxels = np.argwhere(mask).astype(float)
    owners, weights = locate_points(mesh.points, mesh.tets, voxels)
    assert owners.min() >= 0
    assert weights.min() > -1e-8
    np.testing.assert_allclose(np.einsum("qc,qca->qa", weights, mesh.points[mesh.tets[owners]]), voxels, atol=1e-8)


@pytest.mark.parametrize("name", MASKS)
def test_mesh_is_a_ball_around_every_voxel(name):
    mesh = mesh_mask(MASKS[name], 9)
    assert_is_a_ball(mesh)
    assert_covers(mesh, MASKS[name])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), blur=st.floats(0, 3), share=st.floats(0.002, 0.9), cells=st.integers(8, 11))
def test_any_mask_is_meshed_and_refined(seed, blur, share, cells):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=rng.integers(5, 20, 3)), blur)
    mask = field >= np.quantile(field, 1 - share)
    mesh = refine_mesh(mesh_mask(mask, cells), mask & (rng.random(mask.shape) < 0.2), rng.uniform(0.5, 3, 3))
    assert_is_a_ball(mesh)
    assert_covers(mesh, mask)


def test_a_finer_mesh_is_tighter():
    mask = ndimage.zoom(RADIUS + 0.1 * np.sin(X / 2), 3, order=1) < 1
    coarse, fine = (volumes(mesh.points, mesh.tets).sum() for mesh in (mesh_mask(mask, 8), mesh_mask(mask, 24)))
    assert mask.sum() < fine < min(coarse, 1.1 * mask.sum())


def test_refinement_cuts_the_region_in_eight_and_leaves_the_rest():
    mesh = mesh_mask(BALL, 10)
    refined = refine_mesh(mesh, X > 0, np.ones(3))
    assert_is_a_ball(refined)

    def count(mesh, side):
        return np.count_nonzero(side * (mesh.points[mesh.tets, 0].mean(axis=1) - 14.5) > 4)

    assert count(refined, 1) == pytest.approx(8 * count(mesh, 1), rel=0.03)
    assert count(refined, -1) == count(mesh, -1)
    assert volumes(refined.points, refined.tets).sum() == pytest.approx(volumes(mesh.points, mesh.tets).sum())
    assert len(refine_mesh(mesh, np.zeros_like(BALL), np.ones(3)).tets) == len(mesh.tets)


def test_tetrahedra_integrate_the_density():
    density = BALL * np.exp(X / 8)
    mesh = mesh_mask(BALL, 12)
    means, filled = sample_density(mesh, density)
    assert means @ volumes(mesh.points, mesh.tets) == pytest.approx(density.sum(), rel=0.01)
    assert filled @ volumes(mesh.points, mesh.tets) == pytest.approx(BALL.sum(), rel=0.01)


def test_point_location_agrees_with_qhull():
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(200, 3)), rng.normal(size=(3000, 3)) * 1.5
    delaunay = Delaunay(points)
    tets = delaunay.simplices.astype(np.int32)
    inverted = volumes(points, tets) < 0
    tets[inverted] = tets[inverted][:, [1, 0, 2, 3]]
    np.testing.assert_array_equal(locate_points(points, tets, queries)[0], delaunay.find_simplex(queries))


def test_rays_measure_the_distance_to_a_cube():
    cube = lattice(3)
    vertices, triangles = cube.surface()
    queries = np.vstack([np.random.default_rng(0).normal(size=(2000, 3)), cube.points, np.zeros(3)])
    corners, weights = locate_rays(cube.points[vertices], triangles, queries)
    np.testing.assert_allclose(weights.sum(axis=1), np.abs(queries).max(axis=1), atol=1e-9)
    np.testing.assert_allclose(np.einsum("qc,qca->qa", weights, cube.points[vertices][corners]), queries, atol=1e-9)


def test_inverse_stays_one_to_one_where_the_image_cuts_the_cubes_edges():
    cube = lattice(8)
    vertices, triangles = cube.surface()
    turned = cube.points @ np.array([[np.cos(0.1), np.sin(0.1), 0], [-np.sin(0.1), np.cos(0.1), 0], [0, 0, 1]])
    reach = np.abs(turned).max(axis=1, keepdims=True)
    image = turned * np.abs(cube.points).max(axis=1, keepdims=True) / np.maximum(reach, 1e-9) / 2
    centres = (np.indices((40, 40, 40)).reshape(3, -1).T + 0.5) / 40 - 0.5
    gauge = locate_rays(image[vertices], triangles, centres)[1].sum(axis=1)
    assert gauge.max() > 1

    found = invert_on_grid(image, image, cube.tets, cube.triangles, 40)
    deep = np.abs(centres).max(axis=1) < 0.35
    np.testing.assert_allclose(found[deep], centres[deep], atol=1e-12)
    assert np.abs(found - centres).max() < 0.04
    assert KDTree(found).query(found, k=2)[0][:, 1].min() > 0.3 / 40
