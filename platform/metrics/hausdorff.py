"""The 95th-percentile Hausdorff distance between two masks, weighted by surface area."""

from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.rules import WORST_HD95_MM
from omtseg.metrics.surfels import areas_mm2, block_codes


def hd95(a: NDArray[np.bool_], b: NDArray[np.bool_], spacing_mm: Sequence[float]) -> float:
    """max(h(A, B), h(B, A)) in mm, where 95% of the area of A's surface lies within h(A, B) of B's surface.

    Masks are (I, J, K). Two empty masks score 0, and one scores WORST_HD95_MM. The cost is linear in the volume of
    the box around both masks, whatever their shapes.
    """
    box = bounding_box(a | b) or EMPTY_BOX
    a, b = a[box], b[box]
    if not (a.any() and b.any()):
        return WORST_HD95_MM if a.size else 0.0
    spacing = tuple(float(step) for step in spacing_mm)
    areas = areas_mm2(spacing)
    codes_a, codes_b = block_codes(a), block_codes(b)
    return max(_directed(codes_a, codes_b, spacing, areas), _directed(codes_b, codes_a, spacing, areas))


def _directed(
    source: NDArray[np.uint8], target: NDArray[np.uint8], spacing_mm: tuple[float, ...], areas: NDArray[np.float64]
) -> float:
    squared_mm2, codes = _squared_distances(source, target, np.array(spacing_mm), int(np.count_nonzero(source)))
    order = np.argsort(squared_mm2)
    covered = np.cumsum(areas[codes[order]])
    return float(np.sqrt(np.float64(squared_mm2[order[np.searchsorted(covered, 0.95 * covered[-1])]])))


@numba.njit(cache=True, nogil=True)
def _squared_distances(
    source: NDArray[np.uint8], target: NDArray[np.uint8], spacing_mm: NDArray[np.float64], count: int
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """For each of the `count` non-zero points of `source`: its squared distance to `target`'s, and its value.

    This is the exact separable distance transform, one axis after another. It skips the lines that hold no target and
    those that lead to no source, which for thin surfaces is most of them.
    """
    size_i, size_j, size_k = source.shape
    longest = max(size_i, size_j, size_k)
    apexes, starts = np.empty(longest, np.int64), np.empty(longest, np.float64)
    line, result = np.empty(longest, np.float32), np.empty(longest, np.float32)
    wanted = np.zeros((size_j, size_k), np.uint8)
    for i in range(size_i):
        for j in range(size_j):
            for k in range(size_k):
                wanted[j, k] |= source[i, j, k]
    wanted_k = wanted.sum(axis=0)

    in_plane = np.full((size_i, size_k, size_j), np.inf, np.float32)
    along_k = np.empty((size_j, size_k), np.float32)
    for i in range(size_i):
        if not target[i].any():
            continue
        for j in range(size_j):
            for k in range(size_k):
                line[k] = 0.0 if target[i, j, k] else np.inf
            _lower_envelope(line[:size_k], spacing_mm[2], along_k[j], apexes, starts)
        for k in range(size_k):
            if wanted_k[k]:
                for j in range(size_j):
                    line[j] = along_k[j, k]
                _lower_envelope(line[:size_j], spacing_mm[1], in_plane[i, k], apexes, starts)

    squared_mm2, codes = np.empty(count, np.float32), np.empty(count, np.uint8)
    found = 0
    for k in range(size_k):
        for j in range(size_j):
            if wanted[j, k]:
                for i in range(size_i):
                    line[i] = in_plane[i, k, j]
                _lower_envelope(line[:size_i], spacing_mm[0], result, apexes, starts)
                for i in range(size_i):
                    if source[i, j, k]:
                        squared_mm2[found], codes[found] = result[i], source[i, j, k]
                        found += 1
    return squared_mm2, codes


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _lower_envelope(
    heights: NDArray[np.float32],
    step_mm: float,
    out: NDArray[np.float32],
    apexes: NDArray[np.int64],
    starts: NDArray[np.float64],
) -> None:
    """out[p] = min over q of heights[q] + (step · (p − q))², in linear time (Felzenszwalb and Huttenlocher).

    `apexes` and `starts` are scratch space for the parabolas of the envelope and where each becomes the lowest.
    """
    weight = step_mm * step_mm
    top = -1
    for q in range(heights.size):
        if heights[q] == np.inf:
            continue
        start = -np.inf
        while top >= 0:
            p = apexes[top]
            start = (np.float64(heights[q]) - heights[p]) / (2 * weight * (q - p)) + (q + p) / 2
            if start > starts[top]:
                break
            top -= 1
        top += 1
        apexes[top], starts[top] = q, start
    if top < 0:
        out[:] = np.inf
        return
    for p in range(heights.size - 1, -1, -1):
        while starts[top] > p:
            top -= 1
        out[p] = heights[apexes[top]] + weight * (p - apexes[top]) ** 2
