"""Opening folded tetrahedra by moving their vertices."""

import numpy as np
from numba import njit
from scipy import sparse

from omtseg.omt.homotopy.simplices import Flags, Floats, Indices, signed_volumes, volume_gradients

# A tetrahedron with less than this share of the volume that its mass calls for is pushed open.
_CRUSHED = 0.2


def repair_folds(
    image: Floats, tets: Indices, masses: Floats, rings: sparse.csr_array, free: Flags, sweeps: int
) -> int:
    """Move `free` vertices of `image` in place to open folded and crushed tetrahedra. Returns how many were folded.

    One vertex at a time descends the stretch energy plus a steep penalty on volumes below a fifth of their due.
    Volumes are linear in a single vertex, so each of these small problems is convex.
    """
    volumes = signed_volumes(image, tets)
    due = masses * (volumes.sum() / masses.sum())
    folded = int(np.count_nonzero(volumes <= 0))
    _relax(image, tets, due, volumes, rings.indptr, rings.indices, free, sweeps)
    return folded


@njit(cache=True)
def _relax(
    image: Floats,
    tets: Indices,
    due: Floats,
    volumes: Floats,
    starts: Indices,
    rings: Indices,
    free: Flags,
    sweeps: int,
) -> None:
    gradients = np.empty((4, 3))
    slopes = np.empty((np.diff(starts).max(), 3))
    for sweep in range(sweeps):
        stiffness = 30.0 * (1 + sweep)
        active = np.zeros(len(free), np.bool_)
        for tet in range(len(tets)):
            if volumes[tet] < _CRUSHED / 2 * due[tet]:
                for corner in range(4):
                    active[tets[tet, corner]] = free[tets[tet, corner]]
        if not active.any():
            return
        for vertex in np.flatnonzero(active):
            ring = rings[starts[vertex] : starts[vertex + 1]]
            for place, tet in enumerate(ring):
                volume_gradients(image, tets, tet, gradients)
                for corner in range(4):
                    if tets[tet, corner] == vertex:
                        for axis in range(3):
                            slopes[place, axis] = gradients[corner, axis]
            for _ in range(3):
                _descend(image[vertex], ring, slopes, due, volumes, stiffness)


@njit(cache=True)
def _descend(point: Floats, ring: Indices, slopes: Floats, due: Floats, volumes: Floats, stiffness: float) -> None:
    """One step of steepest descent for a vertex, with its ring's `volumes` kept up to date."""
    x = y = z = 0.0
    for place, tet in enumerate(ring):
        ratio = volumes[tet] / due[tet]
        pressure = 1 - ratio + stiffness * max(_CRUSHED - ratio, 0.0)
        x, y, z = x + pressure * slopes[place, 0], y + pressure * slopes[place, 1], z + pressure * slopes[place, 2]
    length = 0.0
    # Newton's method along that direction, on a piecewise quadratic.
    for _ in range(4):
        descent, curvature = 0.0, 1e-300
        for place, tet in enumerate(ring):
            rate = x * slopes[place, 0] + y * slopes[place, 1] + z * slopes[place, 2]
            ratio = (volumes[tet] + length * rate) / due[tet]
            penalty = stiffness if ratio < _CRUSHED else 0.0
            descent += rate * (1 - ratio + penalty * (_CRUSHED - ratio))
            curvature += rate * rate * (1 + penalty) / due[tet]
        length += descent / curvature
    for place, tet in enumerate(ring):
        volumes[tet] += length * (x * slopes[place, 0] + y * slopes[place, 1] + z * slopes[place, 2])
    point[0] += length * x
    point[1] += length * y
    point[2] += length * z
