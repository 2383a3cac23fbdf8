"""Tetrahedral meshes of a mask, with a boundary of genus zero by construction.

A body-centred cubic lattice fills a cube. Each of its boundary vertices slides along its ray from the mask's centre
until the surface just encloses every voxel, and the interior follows. Only positions change, so the mesh is a ball
whatever tunnels, cavities or islands the mask has. The empty space that it takes in is given almost no mass, and the
map squeezes it.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
from numba import njit
from scipy import sparse

from omtseg.omt.homotopy.folds import repair_folds
from omtseg.omt.homotopy.locate import locate_rays
from omtseg.omt.homotopy.simplices import Flags, Floats, Indices, bisect, incidence, ring_mean, signed_volumes

# Limits on how fast the surface's log radius may change across the lattice, tried in turn. Zero gives a box.
_SLOPES = (2.0, 1.3, 0.8, 0.4, 0.0)
# No tetrahedron may shrink below this share of the volume that its distance from the centre calls for.
_THINNEST = 0.05
# 20 evenly spread points of a tetrahedron, in barycentric coordinates.
_QUADRATURE = (np.array([counts for counts in product(range(4), repeat=4) if sum(counts) == 3]) + 0.25) / 4


@dataclass(frozen=True)
class Mesh:
    """Points (V, 3), upright tetrahedra (T, 4) and the outward triangles (F, 3) of their boundary."""

    points: Floats
    tets: Indices
    triangles: Indices

    def surface(self) -> tuple[Indices, Indices]:
        """The boundary's vertices (B,), and its triangles (F, 3) as indices into them."""
        vertices, triangles = np.unique(self.triangles, return_inverse=True)
        return vertices, triangles.reshape(-1, 3).astype(np.int32)


@lru_cache(maxsize=4)
def lattice(cells: int) -> Mesh:
    """The cube [−1, 1]³ in cells³ cells of 12 tetrahedra each.

    Every tetrahedron has a cell's centre as a corner. One with four boundary corners would map to a face, flat.
    """
    corner_ids = np.arange((cells + 1) ** 3).reshape((cells + 1,) * 3)
    centre_ids = np.arange(cells**3).reshape((cells,) * 3) + corner_ids.size
    grids = [np.indices(corner_ids.shape), np.indices(centre_ids.shape) + 0.5]
    points = np.vstack([grid.reshape(3, -1).T for grid in grids]) * 2 / cells - 1
    upper_half = np.arange(cells) >= cells / 2
    rising = np.equal.outer(upper_half, upper_half)
    inner, outer = [], []
    for axis in range(3):
        corners, centres = np.moveaxis(corner_ids, axis, 0), np.moveaxis(centre_ids, axis, 0)
        ring = np.stack([corners[:, :-1, :-1], corners[:, 1:, :-1], corners[:, 1:, 1:], corners[:, :-1, 1:]])
        for side in range(4):
            inner.append(np.stack([centres[:-1], centres[1:], ring[side - 1, 1:-1], ring[side, 1:-1]], axis=-1))
        for end in (0, -1):
            # Diagonals point at the cube's corners, where they are the shorter ones once the cube is rounded.
            a, b, c, d = np.where(rising, ring[:, end], np.roll(ring[:, end], 1, axis=0))
            outer += [np.stack([centres[end], a, b, c], axis=-1), np.stack([centres[end], a, c, d], axis=-1)]
    tets = np.vstack([block.reshape(-1, 4) for block in outer + inner]).astype(np.int32)
    points = np.ascontiguousarray(points)
    inverted = signed_volumes(points, tets) < 0
    tets[inverted] = tets[inverted][:, [0, 1, 3, 2]]
    # Neighbours in space become neighbours in memory.
    return Mesh(points, tets[np.argsort(tets[:, 0], kind="stable")], tets[: 12 * cells**2, 1:].copy())


def mask_frame(mask: Flags) -> tuple[Floats, Floats]:
    """The centre and half-sides, in voxels, of the box with the mask's centroid and its variance along each axis."""
    centre, half_sides = np.empty(3), np.empty(3)
    for axis in range(3):
        counts = np.count_nonzero(mask, axis=tuple(other for other in range(3) if other != axis))
        index = np.arange(len(counts))
        centre[axis] = np.average(index, weights=counts)
        half_sides[axis] = np.sqrt(3 * np.average((index - centre[axis]) ** 2, weights=counts) + 0.25)
    return centre, half_sides


def mesh_mask(mask: Flags, cells: int) -> Mesh:
    """Mesh a mask (I, J, K), in voxel index coordinates, with `cells` lattice cells across it.

    The mesh holds the centre of every voxel of the mask and every corner of the mask's surface.
    """
    cube = lattice(cells)
    vertices, triangles = cube.surface()
    directions = cube.points[vertices]
    centre, half_sides = mask_frame(mask)
    rim = locate_rays(directions, triangles, (_surface_corners(mask) - centre) / half_sides)
    radii = _wrap(*rim, ring_mean(triangles, len(vertices)), np.linalg.norm(directions, axis=1))
    for voxels in np.array_split(np.argwhere(mask), mask.size // 2**20 + 1):
        scaled = (voxels - centre) / half_sides
        scaled = scaled[np.maximum.reduce(list(np.abs(scaled.T))) > radii.min()]
        if len(scaled):
            radii = _push_out(radii, *locate_rays(directions, triangles, scaled), 0.0)

    levels = np.abs(cube.points).max(axis=1)
    corners, weights = locate_rays(directions, triangles, cube.points)
    volumes = signed_volumes(cube.points, cube.tets)
    rings = incidence(cube.tets, len(levels))
    free = np.ones(len(levels), bool)
    free[vertices] = False
    for slope in _SLOPES:
        log_radii = _limit_slope(np.log(radii), triangles, slope * 2 / cells)
        # The surface's relief fades towards the centre, slowly enough that each ray stays in order.
        core = min(log_radii.mean(), log_radii.min() + 0.6)
        scales = np.exp((weights * log_radii[corners]).sum(axis=1) + (1 - levels) * core)
        points = cube.points * scales[:, None]
        due = volumes * scales[cube.tets[:, 0]] ** 3
        repair_folds(points, cube.tets, due, rings, free, 20)
        if np.all(signed_volumes(points, cube.tets) > _THINNEST * due):
            break
    return Mesh(centre + points * half_sides, cube.tets, cube.triangles)


def _surface_corners(mask: Flags) -> Floats:
    """Voxel corners (N, 3) that touch both the mask and its outside."""
    some = every = np.pad(mask, 1)
    for _ in range(3):
        some, every = np.moveaxis(some[1:] | some[:-1], 0, 2), np.moveaxis(every[1:] & every[:-1], 0, 2)
    return np.subtract(np.argwhere(some & ~every), 0.5, dtype=np.float64)


def _wrap(corners: Indices, weights: Floats, smooth: sparse.csr_array, lengths: Floats) -> Floats:
    """Radii of a tight, smooth surface around the points that `locate_rays` placed on the lattice's boundary.

    A radius is the factor by which a boundary vertex, `lengths` from the lattice's centre, is moved outward.
    """
    levels = weights.sum(axis=1)
    nearest = corners[np.arange(len(corners)), weights.argmax(axis=1)]
    radii, innermost = np.zeros(len(lengths)), np.full(len(lengths), np.inf)
    np.maximum.at(radii, nearest, levels)
    np.minimum.at(innermost, nearest, levels)
    least = np.maximum(np.nan_to_num(innermost, posinf=0), 0.3 * np.median(levels))
    for _ in range(8):
        # Averaging radii keeps a box's faces flat, and averaging distances keeps a ball free of ridges.
        averaged = np.minimum(smooth @ radii, smooth @ (radii * lengths) / lengths)
        radii = _push_out(np.maximum(averaged, least), corners, weights, 1.0)
    return _push_out(radii, corners, weights, 0.0)


@njit(cache=True)
def _push_out(radii: Floats, corners: Indices, weights: Floats, focus: float) -> Floats:
    """Raise the radii around each point that is outside the surface.

    With focus 0 all three corners rise by the point's excess, which encloses it. With 1 the nearer ones rise most.
    """
    growth = np.ones(len(radii))
    for point in range(len(corners)):
        excess, largest = -1.0, 0.0
        for corner in range(3):
            excess += weights[point, corner] / radii[corners[point, corner]]
            largest = max(largest, weights[point, corner])
        if excess > 0:
            for corner in range(3):
                share = 1 - focus + focus * weights[point, corner] / largest
                growth[corners[point, corner]] = max(growth[corners[point, corner]], 1 + share * excess)
    return radii * growth


@njit(cache=True)
def _limit_slope(heights: Floats, triangles: Indices, step: float) -> Floats:
    """The least heights, none below those given, that differ by at most `step` within each triangle."""
    heights = heights.copy()
    changed = True
    while changed:
        changed = False
        for a, b, c in triangles:
            least = max(heights[a], heights[b], heights[c]) - step
            for vertex in (a, b, c):
                if heights[vertex] < least:
                    heights[vertex] = least
                    changed = True
    return heights


def refine_mesh(mesh: Mesh, region: Flags, spacing_mm: Floats) -> Mesh:
    """Halve every edge whose midpoint is in `region` (I, J, K), longest first: eight pieces a tetrahedron inside it."""
    rings = incidence(mesh.tets, len(mesh.points))
    edges = np.stack(sparse.triu(rings @ rings.T, 1).coords, axis=1).astype(np.int32)
    start, end = mesh.points[edges.T]
    middles = (start + end) / 2
    voxels = np.clip(np.rint(middles).astype(np.intp), 0, np.array(region.shape) - 1)
    chosen = np.flatnonzero(region[tuple(voxels.T)])
    if not len(chosen):
        return mesh
    chosen = chosen[np.argsort(-np.linalg.norm((end - start)[chosen] * spacing_mm, axis=1), kind="stable")]
    count = len(mesh.points)
    return Mesh(
        np.vstack([mesh.points, middles[chosen]]),
        bisect(mesh.tets, edges[chosen], count),
        bisect(mesh.triangles, edges[chosen], count),
    )


def sample_density(mesh: Mesh, density: Floats) -> tuple[Floats, Floats]:
    """Each tetrahedron's mean density (T,), and the share of it (T,) in which the density is positive."""
    return _sample(mesh.points, mesh.tets, density, _QUADRATURE)


@njit(cache=True)
def _sample(points: Floats, tets: Indices, density: Floats, quadrature: Floats) -> tuple[Floats, Floats]:
    means, filled = np.zeros(len(tets)), np.zeros(len(tets))
    for tet in range(len(tets)):
        for node in range(len(quadrature)):
            i = j = k = 0.5
            for corner in range(4):
                weight, vertex = quadrature[node, corner], tets[tet, corner]
                i, j, k = i + weight * points[vertex, 0], j + weight * points[vertex, 1], k + weight * points[vertex, 2]
            if 0 <= i < density.shape[0] and 0 <= j < density.shape[1] and 0 <= k < density.shape[2]:
                value = density[int(i), int(j), int(k)]
                means[tet] += value
                filled[tet] += value > 0
    return means / len(quadrature), filled / len(quadrature)
