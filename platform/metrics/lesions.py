"""Matching the lesions of a reference with the connected components of a prediction."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.metrics.boxes import EMPTY_BOX, Box, bounding_box
from omtseg.metrics.rules import Rule

_TOUCHING = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class Matching:
    """Which predicted components touch which lesion. Labels count from 1."""

    truth: NDArray[np.bool_]
    # The dilated reference and the prediction, each labelled by 26-connected component.
    blobs: NDArray[np.int32]
    components: NDArray[np.int32]
    component_count: int
    # The components that touch each lesion that is large enough to score.
    touching: dict[int, NDArray[np.int64]]
    false_count: int

    def pairs(self) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.bool_]]]:
        """For each scored lesion, the union of its components and the lesion itself, cropped to the box of both."""
        blob_boxes, component_boxes = ndimage.find_objects(self.blobs), ndimage.find_objects(self.components)
        for lesion, labels in self.touching.items():
            box = _enclosing([blob_boxes[lesion - 1], *(component_boxes[label - 1] for label in labels)])
            chosen = np.zeros(self.component_count + 1, bool)
            chosen[labels] = True
            yield chosen[self.components[box]], (self.blobs[box] == lesion) & self.truth[box]


def match_lesions(predicted: NDArray[np.bool_], truth: NDArray[np.bool_], voxel_mm3: float, rule: Rule) -> Matching:
    """Match masks (I, J, K) in a few passes over the volume, however many components there are."""
    blobs = np.zeros(truth.shape, np.int32)
    near = bounding_box(truth, margin=rule.dilation) or EMPTY_BOX
    blob_count = 0
    if truth[near].size:
        blobs[near], blob_count = ndimage.label(dilate(truth[near], rule.dilation), _TOUCHING)
    components, component_count = ndimage.label(predicted, _TOUCHING)

    contact = (blobs[near] > 0) & predicted[near]
    contacts = np.unique(blobs[near][contact].astype(np.int64) * (component_count + 1) + components[near][contact])
    lesions, labels = np.divmod(contacts, component_count + 1)
    first = np.searchsorted(lesions, np.arange(blob_count + 2))
    volumes_mm3 = np.bincount(blobs[near][truth[near]], minlength=1) * voxel_mm3
    # Headers hold spacings in single precision, which must not lift a lesion of exactly the limit over it.
    kept = np.flatnonzero(volumes_mm3 > rule.ignored_mm3 * (1 + 1e-6))
    touching = {int(lesion): labels[first[lesion] : first[lesion + 1]] for lesion in kept}
    return Matching(truth, blobs, components, component_count, touching, component_count - np.unique(labels).size)


def dilate(mask: NDArray[np.bool_], steps: int) -> NDArray[np.bool_]:
    """Dilate by the 18-neighbour element, which is the union of a 3×3 square in each of the three planes."""
    for _ in range(steps):
        along_i, along_j = _widen(mask, 0), _widen(mask, 1)
        mask = _widen(along_i, 1) | _widen(along_i | along_j, 2)
    return mask


def _widen(mask: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    lower, upper = ((slice(None),) * axis + (part,) for part in (slice(None, -1), slice(1, None)))
    wider = mask.copy()
    wider[lower] |= mask[upper]
    wider[upper] |= mask[lower]
    return wider


def _enclosing(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides)) for sides in zip(*boxes, strict=True)
    )
