"""Fine scans are averaged over blocks of whole voxels, and results are interpolated back.

Block b of an axis with step s holds the voxels b·s to b·s + s − 1, so voxel v lies at (v + ½) / s − ½ among the blocks.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORKING_MM = 1.0

Steps = tuple[int, ...]

_FINE_BELOW = 0.79  # of the working size, as the side of a cube with the voxel's volume
_COARSEST = 1.25  # of the working size
_VALUES_AT_ONCE = 1 << 22


def block_steps(spacing_mm: Sequence[float], working_mm: float) -> Steps:
    """The voxels to average along each axis. Thick slices with fine pixels are few enough to be left as they are."""
    spacing_mm = [round(size, 3) for size in spacing_mm]  # or the noise in a case's headers could split its sequences
    if math.prod(spacing_mm) >= (_FINE_BELOW * working_mm) ** 3:
        return (1, 1, 1)
    return tuple(max(min(round(working_mm / size), int(_COARSEST * working_mm / size)), 1) for size in spacing_mm)


def block_means(volume: NDArray[Any], steps: Steps, background: Any = 0) -> NDArray[np.float32]:
    """The mean of each block, a few planes at a time. A block of pure `background` keeps exactly that value."""
    axes = np.argsort(np.abs(volume.strides))[::-1]
    planes, (thickness, height, width) = volume.transpose(axes), np.take(steps, axes)
    rows, columns = (np.arange(0, size, step) for size, step in zip(planes.shape[1:], (height, width), strict=True))
    areas = np.outer(np.diff(rows, append=planes.shape[1]), np.diff(columns, append=planes.shape[2]))
    means = np.empty((-(-len(planes) // thickness), *areas.shape), np.float32)
    total = np.zeros((len(rows) * height, len(columns) * width), np.float32)
    covered = total[: planes.shape[1], : planes.shape[2]]
    for index, mean in enumerate(means):
        slab = planes[index * thickness : (index + 1) * thickness]
        covered[...] = (np.subtract(slab, background, dtype=float) if background else slab).sum(0, np.float32)
        strips = total.reshape(len(rows), height, -1).sum(axis=1)
        mean[...] = sum(strips[:, column::width] for column in range(width)) / (areas * len(slab))
    means += np.float32(background)
    return np.ascontiguousarray(means.transpose(np.argsort(axes)))


def block_labels(labels: NDArray[np.uint8], steps: Steps) -> NDArray[np.uint8]:
    """The commonest label of each block that is mostly labelled. Its first voxel breaks ties, so none gains."""
    first = labels[*(slice(None, None, step) for step in steps)]
    commonest, highest, labelled = np.zeros(first.shape, np.uint8), *np.zeros((2, *first.shape), np.float32)
    for label in range(1, int(labels.max()) + 1):
        share = block_means(labels == label, steps)
        commonest[(share > highest) | ((share == highest) & (first == label))] = label
        np.maximum(highest, share, out=highest)
        labelled += share
    half = np.isclose(labelled, 0.5)
    commonest[np.where(half, first == 0, labelled < 0.5)] = 0
    return commonest


def refined_labels(labels: NDArray[Any], steps: Steps) -> NDArray[Any]:
    """Blocks back to voxels: each takes the label whose indicator, interpolated trilinearly, is highest there.

    Only blocks at a boundary are interpolated. The result does not depend on how the labels are numbered.
    """
    neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(labels, 1, mode="edge"), (3, 3, 3))
    at_boundary = np.zeros(labels.shape, bool)
    for a, b, c in itertools.product(range(3), repeat=3):
        at_boundary |= neighbours[..., a, b, c] != labels
    voxels = reduce(lambda array, axis: array.repeat(steps[axis], axis), (2, 1, 0), labels)
    blocks = voxels.reshape([size for pair in zip(labels.shape, steps, strict=True) for size in pair])
    weights = reduce(np.kron, map(_neighbour_weights, steps))  # (27, voxels of a block)
    present, first_places = np.unique(labels, return_index=True)
    present = present[first_places.argsort()]  # ties go to the label that occurs first, whatever its number
    boundary = np.argwhere(at_boundary)
    for part in np.array_split(boundary, 1 + len(boundary) * max(weights.shape) // _VALUES_AT_ONCE):
        i, j, k = part.T
        around = neighbours[i, j, k].reshape(len(part), 27)
        scores = [(around == label) @ weights for label in present]
        blocks[i, :, j, :, k, :] = present[np.argmax(scores, axis=0)].reshape(len(part), *steps)
    return voxels


def labels_from_shares(shares: NDArray[np.float32], values: NDArray[Any]) -> NDArray[Any]:
    """Of `values`, the one with the largest of the (values, I, J, K) shares, where together they reach a half."""
    labels = np.zeros(shares.shape[1:], values.dtype)
    if len(values):
        labelled = shares.sum(axis=0) >= 0.5
        labels[labelled] = values[shares[:, labelled].argmax(axis=0)]
    return labels


def interpolated(values: NDArray[np.float32], positions: NDArray[np.float64], axis: int) -> NDArray[np.float32]:
    """`values` at fractional `positions` along one axis, linearly, and constant beyond its ends."""
    positions = positions.clip(0, values.shape[axis] - 1)
    low, high = (values.take(index.astype(int), axis) for index in (np.floor(positions), np.ceil(positions)))
    share = (positions % 1).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    return low + share * (high - low)


def _neighbour_weights(step: int) -> NDArray[np.float32]:
    """(3, step): the weights of the previous block, this one and the next. Whole numbers, so that sums are exact."""
    offsets = 2 * np.arange(step) + 1 - step
    return np.array([np.maximum(-offsets, 0), 2 * step - np.abs(offsets), np.maximum(offsets, 0)], np.float32)
