"""Surface elements: the piece of a mask's marching-cubes surface inside each 2×2×2 block of voxels.

A block's *code* has bit 4i + 2j + k set when its voxel (i, j, k) is in the mask. The area of each of the 256 codes is
derived here from the geometry of the block.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

# An edge of the block, from a corner inside the surface to one outside it.
Edge = tuple[int, int]
Triangle = tuple[Edge, Edge, Edge]

_BITS = (4, 2, 1)


def block_codes(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Codes (I + 1, J + 1, K + 1) of the blocks around every voxel corner, with 0 for those that hold no surface."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:, :, :-1] + codes[:, :, 1:] * np.uint8(2)
    codes = codes[:, :-1] + codes[:, 1:] * np.uint8(4)
    codes = codes[:-1] + codes[1:] * np.uint8(16)
    codes *= codes != 255
    return np.ascontiguousarray(codes)


def areas_mm2(spacing_mm: tuple[float, ...]) -> NDArray[np.float64]:
    """The area (256,) of each code. Stretching space multiplies a normal's component by the other two spacings."""
    stretch = np.prod(spacing_mm) / np.array(spacing_mm)
    return np.asarray(np.linalg.norm(_normals() * stretch, axis=2).sum(axis=1))


@functools.cache
def _normals() -> NDArray[np.float64]:
    """Area vectors (256, 4, 3) of each code's triangles in a unit block, padded with zeros."""
    normals = np.zeros((256, 4, 3))
    for code in range(1, 255):
        corners = {corner for corner in range(8) if code >> corner & 1}
        # As in the original marching cubes, the surface wraps whichever side has fewer corners.
        if len(corners) > 4:
            corners = set(range(8)) - corners
        vectors = [_area_vector(triangle) for loop in _loops(corners) for triangle in _flattest(loop)]
        normals[code, : len(vectors)] = vectors
    return normals


def _loops(inside: set[int]) -> Iterator[tuple[Edge, ...]]:
    """The closed polygons in which the surface meets the block's faces, as the edges that they cross in turn."""
    crossed = {(corner, corner ^ bit) for corner in inside for bit in _BITS if corner ^ bit not in inside}

    def neighbours(edge: Edge) -> Iterator[Edge]:
        # On each of the edge's two faces, walk round through inside corners to the next crossing.
        for side in (bit for bit in _BITS if bit != edge[0] ^ edge[1]):
            corner, step, other = edge[0], side, edge[0] ^ edge[1]
            while corner ^ step in inside:
                corner, step, other = corner ^ step, other, step
            yield corner, corner ^ step

    while crossed:
        loop: list[Edge] = []
        edge: Edge | None = min(crossed)
        while edge is not None:
            loop.append(edge)
            crossed.remove(edge)
            edge = next((other for other in neighbours(edge) if other in crossed), None)
        yield tuple(loop)


@functools.cache
def _flattest(loop: tuple[Edge, ...]) -> list[Triangle]:
    """The triangulation of a bent polygon with the largest flat facet."""

    def largest_facet(triangles: list[Triangle]) -> float:
        facets: dict[tuple[float, ...], float] = {}
        for vector in map(_area_vector, triangles):
            area = sum(component**2 for component in vector) ** 0.5
            direction = tuple(round(component / area, 6) for component in vector)
            facets[direction] = facets.get(direction, 0.0) + area
        return round(max(facets.values()), 6)

    return max(_triangulations(loop), key=largest_facet)


def _triangulations(loop: tuple[Edge, ...]) -> Iterator[list[Triangle]]:
    if len(loop) < 3:
        yield []
    for apex in range(1, len(loop) - 1):
        for before, after in itertools.product(_triangulations(loop[: apex + 1]), _triangulations(loop[apex:])):
            yield [*before, (loop[0], loop[apex], loop[-1]), *after]


@functools.cache
def _area_vector(triangle: Triangle) -> tuple[float, ...]:
    """Half the cross product of two sides. The vertices are the midpoints of the block's edges."""
    a, b, c = ([(bool(start & bit) + bool(end & bit)) / 2 for bit in _BITS] for start, end in triangle)
    return tuple(
        ((b[m] - a[m]) * (c[n] - a[n]) - (b[n] - a[n]) * (c[m] - a[m])) / 2 for m, n in ((1, 2), (2, 0), (0, 1))
    )
