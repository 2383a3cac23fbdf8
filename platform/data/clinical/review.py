"""Checks of a mask that only raw scans need."""

import math

import numpy as np

from omtseg.data.anatomy.lattice import Mask
from omtseg.data.images.frame import Frame
from omtseg.data.labels import Labels
from omtseg.metrics.boxes import bounding_box

# Gliomas often reach the cortex. Of 91 labelled ones, five cover more of the brain's surface than this.
LARGEST_CONTACT_CM2 = 15.0
_MOST_BEYOND_SHARE = 0.02


def review_edge(labels: Labels, brain: Mask, spacing_mm: tuple[float, ...]) -> list[str]:
    """Finding the brain can cut away a tumour at the surface, and what is left then ends at the mask's edge."""
    if (area_cm2 := contact_cm2(labels, brain, spacing_mm)) > LARGEST_CONTACT_CM2:
        return [f"the tumour lies along {area_cm2:.0f} cm² of the edge of the brain mask, which may have cut it"]
    return []


def contact_cm2(labels: Labels, brain: Mask, spacing_mm: tuple[float, ...]) -> float:
    """The area of the voxel faces between the tumour and what is not brain, less the third that steps add to it."""
    if (box := bounding_box(labels, margin=1)) is None:
        return 0.0
    tumour, outside = (labels[box] > 0) & brain[box], ~brain[box]
    area_mm2 = 0.0
    for axis, side_mm in enumerate(spacing_mm):
        inner, outer = tumour.swapaxes(0, axis), outside.swapaxes(0, axis)
        faces = np.count_nonzero(inner[1:] & outer[:-1]) + np.count_nonzero(inner[:-1] & outer[1:])
        area_mm2 += float(faces) * math.prod(spacing_mm) / side_mm
    return area_mm2 / 1.5 / 100


def review_field_of_view(labels: Labels, frame: Frame, reference: str) -> list[str]:
    """The saved mask ends where the reference scan does, though another scan may show more."""
    within = tuple(
        slice(max(-span.start, 0), max(math.ceil(size / side) - span.start, 0))
        for span, side, size in zip(frame.box, frame.scales, frame.grid.shape, strict=True)
    )
    share = 1 - np.count_nonzero(labels[within]) / max(int(np.count_nonzero(labels)), 1)
    if labels.any() and share > _MOST_BEYOND_SHARE:
        return [f"{share:.0%} of the tumour lies beyond the field of view of {reference}, and so is not in the mask"]
    return []
