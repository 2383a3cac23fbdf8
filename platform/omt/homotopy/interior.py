"""Algorithm 2 of paper 1: carry the interior along as the boundary moves to the cube."""

import numpy as np
from numba import njit
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from omtseg.omt.homotopy.folds import repair_folds
from omtseg.omt.homotopy.simplices import Flags, Floats, Indices, incidence, volume_gradients

_CG_TOLERANCE = 0.02
_MAX_CG_ROUNDS = 300


class MassLaplacian:
    """L_V of eq. 8 for tetrahedra (T, 4) with masses (T,), reassembled in place on one sparsity pattern.

    A tetrahedron of image volume V adds ∇_i V · ∇_j V / mass to entry ij, which is eq. 8 without its angles. So
    L_V(f)·f is the gradient of the stretch energy ½ Σ V²/mass, and for a given total volume that energy is least
    when every volume is proportional to its mass.
    """

    def __init__(self, tets: Indices, masses: Floats, vertex_count: int) -> None:
        self.tets, self.masses = tets, masses
        self.rings = incidence(tets, vertex_count)
        self._matrix = (self.rings @ self.rings.T).tocsr()
        self._matrix.sort_indices()
        self._slots = _find_slots(tets, self._matrix.indptr, self._matrix.indices)

    def at(self, image: Floats) -> sparse.csr_array:
        """The matrix (V, V) for the map with these images (V, 3) of the vertices. The next call overwrites it."""
        _assemble(image, self.tets, self.masses, self._slots, self._matrix.data)
        return self._matrix


def map_interior(
    points: Floats, tets: Indices, masses: Floats, boundary: Indices, target: Floats, partitions: int
) -> tuple[Floats, int]:
    """Move `points[boundary]` to `target` (B, 3) in equal steps (eq. 7), solving eq. 9 for the interior at each.

    Returns the image (V, 3), and how many tetrahedra the last solve left folded before they were repaired.

    Eq. 9 does nothing to keep a tetrahedron upright, and a folded one spoils the next step's Laplacian, so
    `repair_folds` follows every step.
    """
    laplacian = MassLaplacian(tets, masses, len(points))
    free = np.ones(len(points), bool)
    free[boundary] = False
    stride = (target - points[boundary]) / partitions
    homogeneous = np.hstack([points, np.ones((len(points), 1))])
    # The first solve starts from the affine motion that is nearest the boundary's, later ones from the last motion.
    motion = homogeneous @ np.linalg.lstsq(homogeneous[boundary], stride)[0]
    image, folded = points, 0
    for step in range(1, partitions + 1):
        guess = image + motion
        guess[boundary] = points[boundary] + step * stride
        solution = _solve_dirichlet(laplacian.at(image), guess, free)
        if step > 1:
            motion = solution - image
        image = solution
        folded = repair_folds(image, tets, masses, laplacian.rings, free, 100 if step == partitions else 10)
    return image, folded


def _solve_dirichlet(matrix: sparse.csr_array, guess: Floats, free: Flags) -> Floats:
    """Solve (matrix · x)[free] = 0 for x (V, 3), equal to `guess` elsewhere, by Jacobi-preconditioned CG.

    An inexact solve leaves a mass error that the next step corrects, so the tolerance is loose.
    """

    def multiply(vector: Floats) -> Floats:
        return _multiply(matrix.indptr, matrix.indices, matrix.data, free, vector.reshape(-1, 3)).ravel()

    shape = (guess.size, guess.size)
    scales = np.repeat(1 / matrix.diagonal(), 3)
    correction, _ = cg(
        LinearOperator(shape, multiply, dtype=np.float64),
        -multiply(guess),
        rtol=_CG_TOLERANCE,
        atol=1e-12,
        maxiter=_MAX_CG_ROUNDS,
        M=LinearOperator(shape, lambda vector: scales * vector, dtype=np.float64),
    )
    return np.asarray(guess + correction.reshape(-1, 3))


@njit(cache=True)
def _find_slots(tets: Indices, starts: Indices, columns: Indices) -> Indices:
    slots = np.empty((len(tets), 4, 4), np.int32)
    for tet in range(len(tets)):
        for i in range(4):
            for j in range(4):
                slot = starts[tets[tet, i]]
                while columns[slot] != tets[tet, j]:
                    slot += 1
                slots[tet, i, j] = slot
    return slots


@njit(cache=True)
def _assemble(image: Floats, tets: Indices, masses: Floats, slots: Indices, entries: Floats) -> None:
    entries[:] = 0
    slopes = np.empty((4, 3))
    for tet in range(len(tets)):
        volume_gradients(image, tets, tet, slopes)
        weight = 1 / masses[tet]
        for i in range(4):
            for j in range(4):
                product = slopes[i, 0] * slopes[j, 0] + slopes[i, 1] * slopes[j, 1] + slopes[i, 2] * slopes[j, 2]
                entries[slots[tet, i, j]] += weight * product


@njit(cache=True)
def _multiply(starts: Indices, columns: Indices, entries: Floats, free: Flags, vectors: Floats) -> Floats:
    """The free rows of a CSR matrix times (V, 3), in one pass over the matrix."""
    result = np.zeros_like(vectors)
    for row in range(len(free)):
        if free[row]:
            x = y = z = 0.0
            # Unsigned indices spare Numba its check for negative ones.
            for slot in range(np.uint32(starts[row]), np.uint32(starts[row + 1])):
                entry, column = entries[slot], np.uint32(columns[slot])
                x, y, z = x + entry * vectors[column, 0], y + entry * vectors[column, 1], z + entry * vectors[column, 2]
            result[row, 0], result[row, 1], result[row, 2] = x, y, z
    return result
