"""Measures, incidence and conforming bisection of triangles and tetrahedra."""

from itertools import combinations

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Flags = NDArray[np.bool_]
Vector = tuple[float, float, float]


@njit(cache=True, inline="always")
def _normal(points: Floats, a: int, b: int, c: int) -> Vector:
    ux, uy, uz = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1], points[b, 2] - points[a, 2]
    vx, vy, vz = points[c, 0] - points[a, 0], points[c, 1] - points[a, 1], points[c, 2] - points[a, 2]
    return (uy * vz - uz * vy) / 6, (uz * vx - ux * vz) / 6, (ux * vy - uy * vx) / 6


@njit(cache=True, inline="always")
def volume_gradients(points: Floats, tets: Indices, tet: int, gradients: Floats) -> float:
    """Return one tetrahedron's signed volume, and write its gradient at each corner into `gradients` (4, 3).

    The gradient at a corner is a third of the opposite face's inward area vector.
    """
    a, b, c, d = tets[tet, 0], tets[tet, 1], tets[tet, 2], tets[tet, 3]
    gradients[1, 0], gradients[1, 1], gradients[1, 2] = _normal(points, a, c, d)
    gradients[2, 0], gradients[2, 1], gradients[2, 2] = _normal(points, a, d, b)
    gradients[3, 0], gradients[3, 1], gradients[3, 2] = _normal(points, a, b, c)
    volume = 0.0
    for axis in range(3):
        gradients[0, axis] = -(gradients[1, axis] + gradients[2, axis] + gradients[3, axis])
        volume += gradients[3, axis] * (points[d, axis] - points[a, axis])
    return volume


@njit(cache=True)
def signed_volumes(points: Floats, tets: Indices) -> Floats:
    """Volumes (T,) of tetrahedra (T, 4) over points (V, 3); negative where one is inside out."""
    volumes = np.empty(len(tets))
    gradients = np.empty((4, 3))
    for tet in range(len(tets)):
        volumes[tet] = volume_gradients(points, tets, tet, gradients)
    return volumes


def cone_volumes(points: Floats, triangles: Indices) -> Floats:
    """Signed volumes (F,) of the cones from the origin over triangles (F, 3); positive where they face outward."""
    return signed_volumes(*cones(points, triangles))


def cones(points: Floats, triangles: Indices) -> tuple[Floats, Indices]:
    """The points with the origin appended, and tetrahedra whose first corner is that origin."""
    apex = np.full((len(triangles), 1), len(points), np.int32)
    return np.vstack([points, np.zeros(3)]), np.hstack([apex, triangles])


def triangle_areas(points: Floats, triangles: Indices) -> Floats:
    """Areas (F,) of triangles (F, 3)."""
    a, b, c = points[triangles.T]
    return np.asarray(np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2)


def incidence(simplices: Indices, vertex_count: int) -> sparse.csr_array:
    """The (V, S) matrix with a one where a vertex is a corner of a simplex."""
    starts = np.arange(0, simplices.size + 1, simplices.shape[1], dtype=np.int32)
    by_simplex = sparse.csc_array((np.ones(simplices.size), simplices.ravel(), starts), (vertex_count, len(simplices)))
    return by_simplex.tocsr()


def ring_sums(simplices: Indices, values: Floats, vertex_count: int) -> Floats:
    """For each vertex, the sum of `values` (S,) over the simplices that meet there."""
    return np.asarray(np.bincount(simplices.ravel(), np.repeat(values, simplices.shape[1]), vertex_count), np.float64)


def ring_mean(simplices: Indices, vertex_count: int) -> sparse.csr_array:
    """The (V, V) matrix that averages vertex values over each 1-ring."""
    rings = incidence(simplices, vertex_count)
    shared = rings @ rings.T
    return (sparse.diags_array(1 / shared.sum(axis=1)) @ shared).tocsr()


def bisect(simplices: Indices, edges: Indices, vertex_count: int) -> Indices:
    """Cut triangles or tetrahedra at the midpoints of `edges` (E, 2); edge e's midpoint is vertex `vertex_count + e`.

    Every simplex cuts its listed edges in the order of the list. A face's pieces then depend on that face alone, so
    neighbours agree and no vertex hangs. Orientation is kept.
    """
    shape = (vertex_count + len(edges),) * 2
    remaining = np.arange(len(edges), 0, -1, dtype=np.int32)
    priority = sparse.csr_array((remaining, (edges[:, 0], edges[:, 1])), shape)
    priority = priority + priority.T
    touched = np.zeros(shape[0], bool)
    touched[edges] = True
    first, second = np.array(list(combinations(range(simplices.shape[1]), 2))).T
    near = touched[simplices].sum(axis=1) > 1
    whole, pending = [simplices[~near]], simplices[near]
    while len(pending):
        ranks = priority[pending[:, first].ravel(), pending[:, second].ravel()].reshape(len(pending), -1)
        cut = ranks.any(axis=1)
        whole.append(pending[~cut])
        pending, ranks = pending[cut], ranks[cut]
        rows, edge = np.arange(len(pending)), ranks.argmax(axis=1)
        other = pending.copy()
        pending[rows, first[edge]] = other[rows, second[edge]] = shape[0] - ranks[rows, edge]
        pending = np.vstack([pending, other])
    return np.vstack(whole)
