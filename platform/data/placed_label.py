"""Bring a label file to the arrays of its case. It goes wherever the scan went that it was drawn on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.task import Task
from omtseg.data import anatomy
from omtseg.data.clinical.volume import Affine, Volume, shift
from omtseg.data.images import nifti, placing
from omtseg.data.images.frame import Frame, Grid, voxel_ml
from omtseg.data.images.resolution import block_labels
from omtseg.data.labels import Labels, count_classes
from omtseg.data.masks import label_values
from omtseg.metrics.boxes import bounding_box

_MOST_VALUES = 16  # of a label map. A file with more is about to be refused, and only its extent matters


@dataclass(frozen=True, eq=False)
class PlacedLabel:
    """A label on the lattice of the scans."""

    values: NDArray[Any]  # the file's own, in RAS order and in the box around them
    start: NDArray[np.int64]  # of that box in the file
    affine: Affine  # from the file's RAS indices to the millimetres of `frame`
    frame: Frame

    @classmethod
    def beside(cls, file: nifti.Nifti, frame: Frame) -> "PlacedLabel":
        grid = Grid.of(file)
        if placing.lacks_affine(grid, beside=frame.grid):
            grid = frame.grid  # the voxels are taken in the scans' order, which the checks by anatomy then test
        affine = frame.grid.window(placing.first_voxel(grid, frame.grid), grid.shape).affine
        box, values = label_values(file, grid)
        return cls(values, np.array([span.start for span in box]), affine, frame)

    @property
    def voxel_ml(self) -> float:
        return voxel_ml(self.affine)

    def rough_values(self) -> Labels:
        """The file's values in the frame, for the checks that come before their meaning is known."""
        stored = self._cropped(self._as_bytes())[*(slice(step // 2, None, step) for step in self.frame.steps)]
        return placing.placed(stored, np.zeros(3, np.int64), self.frame.shape)

    def in_frame(self, classes: Labels, task: Task) -> tuple[Labels, NDArray[np.int64]]:
        """From the classes of `values`: those in the frame, and each class's size in its voxels, inside it or not."""
        labels, voxels, steps = self._cropped(classes), np.array(count_classes(classes, task)), self.frame.steps
        if max(steps) == 1:
            return labels, voxels
        outside = (voxels - count_classes(labels, task)) // math.prod(steps)
        labels = block_labels(labels, steps)
        return labels, outside + count_classes(labels, task)

    def _as_bytes(self) -> Labels:
        with np.errstate(invalid="ignore"):  # `to_classes` refuses what does not fit
            return np.asarray(np.abs(self.values.round()).clip(max=255).astype(np.uint8))

    def _cropped(self, boxed: Labels) -> Labels:
        box = self.frame.grid_box
        start = np.linalg.solve(self.frame.grid.affine, self.affine @ [*self.start, 1])[:3].round().astype(np.int64)
        start -= [span.start for span in box]
        return placing.placed(boxed, start, tuple(span.stop - span.start for span in box))


class _MovedLabel(PlacedLabel):
    """A label of scans that were resampled."""

    def rough_values(self) -> Labels:
        stored = self._as_bytes()
        return self._moved(stored if len(np.unique(stored)) <= _MOST_VALUES else np.minimum(stored, 1))[0]

    def in_frame(self, classes: Labels, task: Task) -> tuple[Labels, NDArray[np.int64]]:
        labels, whole = self._moved(classes)
        return labels, np.array(count_classes(whole, task))

    def _moved(self, boxed: Labels) -> tuple[Labels, Labels]:
        """The labels in the frame, and all of them."""
        start, whole = Volume(boxed, self.affine @ shift(self.start)).labels_on(self.frame.affine)
        return placing.placed(whole, start, self.frame.shape), whole


def moved_label(
    values: NDArray[Any],
    placements: Sequence[Affine],
    frame: Frame,
    image: Mapping[str, NDArray[np.float32]],
    brain: NDArray[np.bool_],
) -> PlacedLabel:
    """A label file's `values`, in RAS order, at the one of `placements` where it best follows the scans' edges.

    There are several where scans that share its grid have moved apart, and nothing else says which it was drawn on.
    """

    def fit(label: PlacedLabel) -> float:
        labelled = np.minimum(label.rough_values(), 1)
        return max(anatomy.outline_fits(labelled, [(1,)], image, brain, frame.spacing_mm), default=0.0)

    box = bounding_box(values, 0) or (slice(0, 1),) * 3
    boxed, start = np.ascontiguousarray(values[box]), np.array([span.start for span in box])
    candidates = [_MovedLabel(boxed, start, affine, frame) for affine in placements]
    return max(candidates, key=fit) if len(candidates) > 1 else candidates[0]
