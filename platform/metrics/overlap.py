"""Scores that count voxels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Overlap:
    """Voxel counts of a prediction, a reference and their intersection.

    When both masks are empty, Dice, sensitivity and precision are 1. When one is, they are 0.
    """

    predicted: int
    true: int
    shared: int

    @classmethod
    def of(cls, predicted: NDArray[Any], truth: NDArray[Any]) -> "Overlap":
        """Count the non-zero voxels of two arrays of one shape."""
        if predicted.shape != truth.shape:
            raise ValueError(f"Masks of shapes {predicted.shape} and {truth.shape} cannot be compared.")
        return cls(*(int(np.count_nonzero(mask)) for mask in (predicted, truth, np.logical_and(predicted, truth))))

    @property
    def dice(self) -> float:
        return self._share((self.predicted + self.true) / 2)

    @property
    def sensitivity(self) -> float:
        return self._share(self.true)

    @property
    def precision(self) -> float:
        return self._share(self.predicted)

    def specificity(self, grid_voxels: int) -> float:
        """The share of the grid outside the reference that the prediction leaves alone."""
        negatives = grid_voxels - self.true
        return 1 - (self.predicted - self.shared) / negatives if negatives else 1.0

    def _share(self, total: float) -> float:
        return self.shared / total if total else float(self.predicted == self.true == 0)


def dice(a: NDArray[Any], b: NDArray[Any]) -> float:
    """2 |A ∩ B| / (|A| + |B|) of the non-zero voxels, and 1 when there are none."""
    return Overlap.of(a, b).dice


def bounding_box(mask: NDArray[Any], margin: int = 0) -> Box:
    """The smallest box around the non-zero voxels of (I, J, K), widened within the grid. Empty if there are none."""
    rows = np.flatnonzero(mask.any(axis=(1, 2)))
    if not rows.size:
        return (slice(0, 0),) * 3
    shadow = np.asarray(mask[rows[0] : rows[-1] + 1].any(axis=0))
    occupied = (rows, np.flatnonzero(shadow.any(axis=1)), np.flatnonzero(shadow.any(axis=0)))
    return tuple(
        slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, length))
        for indices, length in zip(occupied, mask.shape, strict=True)
    )
