"""Point location in tetrahedra, and the inverse of a mesh map on the cube's grid."""

import numpy as np
from numba import njit

from omtseg.errors import MapError
from omtseg.omt.homotopy.simplices import Floats, Indices, cones, volume_gradients

_ROUNDING = 1e-9


@njit(cache=True)
def _bucket(queries: Floats, low: Floats, per_unit: float, side: int) -> tuple[Indices, Indices]:
    """Counting sort of the queries into side³ buckets: their order, and where each bucket starts in it."""
    keys = np.zeros(len(queries), np.int32)
    starts = np.zeros(side**3 + 2, np.int32)
    for query in range(len(queries)):
        for axis in range(3):
            keys[query] = keys[query] * side + min(int((queries[query, axis] - low[axis]) * per_unit), side - 1)
        starts[keys[query] + 2] += 1
    for key in range(1, len(starts)):
        starts[key] += starts[key - 1]
    order = np.empty(len(queries), np.int32)
    for query in range(len(queries)):
        order[starts[keys[query] + 1]] = query
        starts[keys[query] + 1] += 1
    return order, starts


@njit(cache=True)
def _locate(points: Floats, tets: Indices, queries: Floats, side: int, rays: bool) -> tuple[Indices, Floats]:
    """Each tetrahedron tests the queries in the buckets that its bounding box meets.

    With `rays`, corner 0 is the origin, all else is on the unit sphere, and the face opposite the origin is open.
    """
    low = np.full(3, queries.min())
    per_unit = side / max(queries.max() - low[0], _ROUNDING)
    order, starts = _bucket(queries, low, per_unit, side)
    owners = np.full(len(queries), -1, np.int32)
    weights = np.zeros((len(queries), 4))
    slopes = np.empty((4, 3))
    box = np.empty((3, 2), np.int64)
    for tet in range(len(tets)):
        volume = volume_gradients(points, tets, tet, slopes)
        # Wherever folded tetrahedra lie, upright ones lie too, and outnumber them by one.
        if volume <= 0:
            continue
        pad = _ROUNDING
        if rays:
            for axis in range(3):
                for corner in range(1, 4):
                    pad += (points[tets[tet, corner], axis] - points[tets[tet, corner % 3 + 1], axis]) ** 2 / 4
        for axis in range(3):
            least, most = np.inf, -np.inf
            for corner in range(int(rays), 4):
                least = min(least, points[tets[tet, corner], axis])
                most = max(most, points[tets[tet, corner], axis])
            box[axis, 0] = min(max(int((least - pad - low[axis]) * per_unit), 0), side - 1)
            box[axis, 1] = min(max(int((most + pad - low[axis]) * per_unit), 0), side - 1) + 1
        x0, y0, z0 = points[tets[tet, 0], 0], points[tets[tet, 0], 1], points[tets[tet, 0], 2]
        slack = -_ROUNDING * volume
        for i in range(box[0, 0], box[0, 1]):
            for j in range(box[1, 0], box[1, 1]):
                row = (i * side + j) * side
                for slot in range(starts[row + box[2, 0]], starts[row + box[2, 1]]):
                    query = order[slot]
                    x, y, z = queries[query, 0] - x0, queries[query, 1] - y0, queries[query, 2] - z0
                    b = slopes[1, 0] * x + slopes[1, 1] * y + slopes[1, 2] * z
                    c = slopes[2, 0] * x + slopes[2, 1] * y + slopes[2, 2] * z
                    d = slopes[3, 0] * x + slopes[3, 1] * y + slopes[3, 2] * z
                    a = volume - b - c - d
                    if min(b, c, d, b if rays else a) >= slack:
                        owners[query] = tet
                        weights[query, 0], weights[query, 1] = a / volume, b / volume
                        weights[query, 2], weights[query, 3] = c / volume, d / volume
    return owners, weights


def locate_points(points: Floats, tets: Indices, queries: Floats) -> tuple[Indices, Floats]:
    """For queries (Q, 3): the upright tetrahedron that holds each, or −1, and barycentric coordinates (Q, 4) in it."""
    return _locate(points, tets, np.ascontiguousarray(queries), max(round(len(queries) ** (1 / 3)), 1), False)


def locate_rays(points: Floats, triangles: Indices, queries: Floats) -> tuple[Indices, Floats]:
    """Find where the rays from the origin through queries (Q, 3) cross a closed surface that is star-shaped about it.

    Returns the corners (Q, 3) of each crossed triangle and weights (Q, 3) with query = Σ weight · corner. The weights
    sum to 1 on the surface, and to less inside it.
    """
    radii = np.maximum(np.linalg.norm(points, axis=1), 1e-300)
    lengths = np.sqrt(np.einsum("qa,qa->q", queries, queries))[:, None]
    directions = np.ascontiguousarray(np.where(lengths > 0, queries / np.maximum(lengths, 1e-300), (1.0, 0.0, 0.0)))
    owners, weights = _locate(*cones(points / radii[:, None], triangles), directions, 96, True)
    if owners.min() < 0:
        raise MapError("The mesh's boundary does not wrap the cube. Use omt.solver=entropic, which needs no mesh.")
    corners = triangles[owners]
    return corners, weights[:, 1:] * lengths / radii[corners]


@njit(cache=True)
def interpolate(values: Floats, corners: Indices, weights: Floats) -> Floats:
    """Σ weight · value at each query's corners: (V, 3), (Q, n), (Q, n) → (Q, 3)."""
    result = np.zeros((len(corners), 3))
    for query in range(len(corners)):
        for corner in range(corners.shape[1]):
            for axis in range(3):
                result[query, axis] += weights[query, corner] * values[corners[query, corner], axis]
    return result


def invert_on_grid(points: Floats, image: Floats, tets: Indices, triangles: Indices, size: int) -> Floats:
    """Where the map `points → image` takes the size³ cell centres of the unit cube from: (size³, 3), in C order.

    Boundary triangles that straddle an edge of the cube cut it off, so the image is a little smaller than the cube.
    A ray that leaves the image a gap g short of the cube has its last 3g squeezed into the image's last 2g. That is
    continuous and one-to-one, and moves no other point.
    """
    line = (np.arange(size) + 0.5) / size - 0.5
    queries = np.stack(np.meshgrid(line, line, line, indexing="ij", copy=False), axis=-1).reshape(-1, 3)
    reach = 2 * np.abs(line)
    levels = np.maximum(np.maximum.outer(reach, reach)[..., None], reach).ravel()
    surface = 2 * image[triangles]
    widest_gap = 1 - np.maximum(surface.min(axis=1), -surface.max(axis=1)).max(axis=1).min()
    outer = np.flatnonzero(levels > max(1 - 3 * widest_gap, 0))
    if len(outer):
        level = levels[outer]
        exit_level = level / locate_rays(image, triangles, queries[outer])[1].sum(axis=1)
        squeezed = np.clip(exit_level - (1 - level) * 2 / 3, exit_level * level, level)
        queries[outer] *= (squeezed / level)[:, None]
    owners, weights = locate_points(image, tets, queries)
    if owners.min() < 0:
        raise MapError(
            f"The mapped mesh leaves {np.count_nonzero(owners < 0)} cube points uncovered. "
            "Use omt.solver=entropic, which needs no mesh."
        )
    return interpolate(points, tets[owners], weights)
