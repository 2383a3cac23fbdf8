"""Algorithm 1 of paper 1: the area-measure-preserving transport map from the brain's surface to the cube's."""

from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from omtseg.omt.homotopy.locate import interpolate, locate_rays
from omtseg.omt.homotopy.mesh import lattice
from omtseg.omt.homotopy.simplices import Floats, Indices, cone_volumes, incidence, ring_mean, ring_sums, triangle_areas

_COST_STEP = 0.3
_MAX_COST_STEPS = 8
_COST_TOLERANCE = 1e-3


def map_to_cube_surface(points: Floats, triangles: Indices, density: Floats, cells: int) -> Floats:
    """g = h₁⁻¹ ∘ h_ρ: where points (B, 3) with density (B,) go on the surface of the centred unit cube.

    h_ρ is `map_to_sphere` of this surface, and h₁ that of a uniform cube with `cells` cells along each edge.
    """
    cube_points, cube_triangles, cube_on_sphere = _cube_to_sphere(cells)
    corners, weights = locate_rays(cube_on_sphere, cube_triangles, map_to_sphere(points, triangles, density))
    image = _onto_cube(interpolate(cube_points, corners, weights))
    # Only the vertices pass through h₁⁻¹, so a thin triangle can turn over where that map bends.
    smooth = ring_mean(triangles, len(points))
    for _ in range(100):
        flipped = triangles[cone_volumes(image, triangles) <= 0]
        if not len(flipped):
            break
        image[flipped] = _onto_cube(smooth @ image)[flipped]
    return image


def map_to_sphere(points: Floats, triangles: Indices, density: Floats) -> Floats:
    """The map (B, 3) to the unit sphere that gives each triangle its share of ρ·area and moves that measure least.

    The surface must be star-shaped about the origin. This is the projected gradient method: step down the transport
    cost (eq. 4), return to the sphere, restore the areas by minimising the stretch energy (eq. 6), take the best
    rotation, and stop when the cost stops falling.

    It starts from the central projection, which has no folds and the least cost of all maps, where the paper's
    authors start from a conformal map.
    """
    areas = triangle_areas(points, triangles)
    measure = density[triangles].mean(axis=1) * areas
    measure /= measure.sum()
    vertex_measure = ring_sums(triangles, measure, len(points)) / 3
    source = points * np.sqrt(4 * np.pi / areas.sum())

    def project(image: Floats, rounds: int) -> tuple[Floats, float]:
        for _ in range(rounds):
            image = _minimise_stretch(image, triangles, measure)
        left, _, right = np.linalg.svd((image.T * vertex_measure) @ source)
        left[:, -1] *= np.sign(np.linalg.det(left @ right))
        image = image @ left @ right
        return image, float(vertex_measure @ ((image - source) ** 2).sum(axis=1))

    best, least_cost = project(_onto_sphere(source), 3)
    for _ in range(_MAX_COST_STEPS):
        image, cost = project(_advance(best, _COST_STEP * (source - best), triangles), 1)
        if cost > least_cost * (1 - _COST_TOLERANCE):
            break
        best, least_cost = image, cost
    return best


def stretch_laplacian(image: Floats, triangles: Indices, measure: Floats) -> sparse.csc_array:
    """L_S of eq. 6. With e_i the mapped edge opposite corner i, a triangle adds e_i·e_j / (4·measure) to entry ij."""
    corners = image[triangles]
    edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
    blocks = edges @ edges.transpose(0, 2, 1) / (4 * measure[:, None, None])
    rows, columns = np.repeat(triangles, 3, axis=1), np.tile(triangles, 3)
    return sparse.csc_array((blocks.ravel(), (rows.ravel(), columns.ravel())), (len(image),) * 2)


def _minimise_stretch(image: Floats, triangles: Indices, measure: Floats, steps: int = 6) -> Floats:
    """Descend the stretch energy Σ area²/measure at constant total area, preconditioned by one factorised L_S.

    Steps are taken in the sphere's tangent planes. Unlike alternating stereographic charts, that has no seam at the
    equator, and lets each step be shortened until the energy falls and no triangle turns over.
    """

    def stretch(candidate: Floats) -> Floats:
        volumes = cone_volumes(candidate, triangles)
        return np.asarray(volumes / volumes.sum() / measure)

    laplacian = stretch_laplacian(image, triangles, 4 * np.pi * measure)
    # The sphere's curvature adds a mass term, which also makes the matrix definite.
    curvature = sparse.diags_array(ring_sums(triangles, 4 * np.pi * measure, len(image)) / 3)
    factors = splu((laplacian + curvature).tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    ratios = stretch(image)
    for _ in range(steps):
        corners = image[triangles]
        pulls = np.cross(np.roll(corners, -1, axis=1), np.roll(corners, 1, axis=1)) * (1 - ratios)[:, None, None] / 2
        force = incidence(triangles.reshape(-1, 1), len(image)) @ pulls.reshape(-1, 3)
        step = _tangent(factors.solve(_tangent(force, image)), image)
        for length in (1.0, 0.5, 0.25, 0.1):
            candidate = _advance(image, length * step, triangles)
            new_ratios = stretch(candidate)
            if measure @ new_ratios**2 < measure @ ratios**2:
                image, ratios = candidate, new_ratios
                break
        else:
            break
    return image


def _advance(image: Floats, step: Floats, triangles: Indices) -> Floats:
    """Move points over the sphere, halving the step around any triangle that would lose most of its area."""
    least = 0.3 * cone_volumes(image, triangles)
    step = step.copy()
    for _ in range(40):
        moved = _onto_sphere(image + step)
        crushed = triangles[cone_volumes(moved, triangles) < least]
        if not len(crushed):
            return moved
        step[crushed] /= 2
    return image


@lru_cache(maxsize=4)
def _cube_to_sphere(cells: int) -> tuple[Floats, Indices, Floats]:
    cube = lattice(cells)
    vertices, triangles = cube.surface()
    points = cube.points[vertices]
    return points, triangles, map_to_sphere(points, triangles, np.ones(len(points)))


def _tangent(vectors: Floats, normals: Floats) -> Floats:
    return np.asarray(vectors - normals * np.einsum("va,va->v", vectors, normals)[:, None])


def _onto_sphere(points: Floats) -> Floats:
    return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True))


def _onto_cube(points: Floats) -> Floats:
    return np.asarray(points / (2 * np.abs(points).max(axis=1, keepdims=True)))
