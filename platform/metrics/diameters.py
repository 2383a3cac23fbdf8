"""Diameters of a shape on a grid of any voxel size and tilt.

A diameter joins the centres of two voxels, so it falls short of the true one by up to a voxel. It is never less than
one voxel's shortest side.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_POINTS_WITHOUT_HULL = 1000
_MOST_ENDS = 800  # in a slice. Only a very fine grid or a very ragged outline has more
_PAIRS_AT_ONCE = 2048
_SINE_OF_TOLERANCE = np.sin(np.radians(5))


class Cross(NamedTuple):
    """Two perpendicular diameters in one slice."""

    long_mm: float
    short_mm: float

    @property
    def product_mm2(self) -> float:
        return self.long_mm * self.short_mm


def longest_diameter_mm(inside: NDArray[np.bool_], axes_mm: NDArray[np.float64]) -> float:
    """The greatest distance between two voxels of `inside` (I, J, K), whose steps are the columns of `axes_mm`."""
    points = np.argwhere(_row_ends(inside)) @ axes_mm.T
    if len(points) > _MOST_POINTS_WITHOUT_HULL:
        from scipy.spatial import ConvexHull

        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return max(float(np.sqrt(_squared_distances(points).max())), float(np.linalg.norm(axes_mm, axis=0).min()))


def largest_cross(ends: NDArray[np.bool_], within: NDArray[np.bool_], axes_mm: NDArray[np.float64]) -> Cross:
    """The perpendicular diameters with the largest product, among those of the slices `[:, :, k]`.

    A diameter begins and ends in `ends` (I, J, K), which must not be empty, and never leaves `within`, which holds
    `ends`. A slice's long diameter is its longest, and its short one the longest that crosses that at a right angle.
    """
    in_plane_mm = np.linalg.qr(axes_mm[:, :2], mode="r")  # from (i, j) to two perpendicular axes of the slice
    pixel_mm = np.linalg.norm(in_plane_mm, axis=0)
    least_mm = float(pixel_mm.min())
    best = Cross(least_mm, least_mm)
    areas = np.count_nonzero(within, axis=(0, 1)) * ends.any(axis=(0, 1))
    for k in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]:
        pixels = np.argwhere(_outline(ends[:, :, k]))
        pixels = pixels[:: -(-len(pixels) // _MOST_ENDS)]
        points, region = pixels @ in_plane_mm.T, within[:, :, k]
        # The short diameter is no longer than the long one, so shorter pairs cannot give a larger product.
        squared = _squared_distances(points)
        first, second = np.nonzero(np.triu(squared > best.product_mm2, 1))
        pair = _longest_within(region, pixels[first], pixels[second], squared[first, second])
        if pair is None:
            continue
        start, long_mm = points[first[pair]], float(np.sqrt(squared[first[pair], second[pair]]))
        direction = (points[second[pair]] - start) / long_mm
        along, across = (points - start) @ direction, (points - start) @ [-direction[1], direction[0]]
        left, right = np.flatnonzero(across <= 1e-6), np.flatnonzero(across >= -1e-6)
        widths, skews = across[right] - across[left, None], np.abs(along[right] - along[left, None])
        upright = skews <= np.maximum(_SINE_OF_TOLERANCE * widths, pixel_mm.max() / 2)
        first, second = np.nonzero(upright & (widths * long_mm > best.product_mm2))
        pair = _longest_within(region, pixels[left[first]], pixels[right[second]], widths[first, second])
        short_mm = least_mm if pair is None else max(float(widths[first[pair], second[pair]]), least_mm)
        if long_mm * short_mm > best.product_mm2:
            best = Cross(long_mm, min(short_mm, long_mm))
    return best


def _row_ends(inside: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The voxels that are first or last in their row along every axis. They include the convex hull's corners."""
    ends = inside.copy()
    for axis, length in enumerate(inside.shape):
        places = np.arange(length).reshape([-1 if other == axis else 1 for other in range(3)])
        last = length - 1 - np.flip(inside, axis).argmax(axis, keepdims=True)
        ends &= (places == inside.argmax(axis, keepdims=True)) | (places == last)
    return ends


def _outline(plane: NDArray[np.bool_]) -> NDArray[np.bool_]:
    outline = plane.copy()
    outline[1:-1, 1:-1] &= ~(plane[:-2, 1:-1] & plane[2:, 1:-1] & plane[1:-1, :-2] & plane[1:-1, 2:])
    return outline


def _squared_distances(points: NDArray[Any]) -> NDArray[Any]:
    squares = np.square(points).sum(axis=1)
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0))


def _longest_within(
    region: NDArray[np.bool_], starts: NDArray[np.intp], stops: NDArray[np.intp], lengths: NDArray[Any]
) -> int | None:
    """The number of the longest of the segments (N, 2) → (N, 2) that lie in `region`, sampled at every half pixel."""
    order = np.argsort(-lengths)
    samples = 2 * int(np.abs(stops - starts).max(initial=0)) + 2
    for at in range(0, len(order), _PAIRS_AT_ONCE):
        pairs = order[at : at + _PAIRS_AT_ONCE]
        pairs = pairs[_lie_within(region, starts[pairs], stops[pairs], samples=8)]  # which rules out most, cheaply
        for few in np.split(pairs, [16, 128]):
            if (passed := few[_lie_within(region, starts[few], stops[few], samples)]).size:
                return int(passed[0])
    return None


def _lie_within(
    region: NDArray[np.bool_], starts: NDArray[np.intp], stops: NDArray[np.intp], samples: int
) -> NDArray[np.bool_]:
    shares = (np.arange(samples) + 0.5) / samples
    rows, columns = np.rint(starts.T[..., None] + (stops - starts).T[..., None] * shares).astype(np.intp)
    return np.asarray(region[rows, columns].all(axis=1))
