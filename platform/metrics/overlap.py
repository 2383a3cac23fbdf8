"""Scores that count voxels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

type Voxels = NDArray[Any] | Tensor


@dataclass(frozen=True)
class Overlap:
    """Voxel counts of a prediction, a reference and their intersection.

    When both masks are empty, Dice, sensitivity and precision are 1. When one is, they are 0.
    """

    predicted: float
    true: float
    shared: float

    @classmethod
    def of(cls, predicted: Voxels, truth: Voxels) -> "Overlap":
        """Count the non-zero voxels of two arrays of one shape. Tensors are counted on their own device."""
        if predicted.shape != truth.shape:
            raise ValueError(f"Masks of shapes {predicted.shape} and {truth.shape} cannot be compared.")
        if isinstance(predicted, np.ndarray) or isinstance(truth, np.ndarray):
            return cls(*(int(np.count_nonzero(mask)) for mask in (predicted, truth, np.logical_and(predicted, truth))))
        return cls(*(int(mask.count_nonzero()) for mask in (predicted, truth, predicted.logical_and(truth))))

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


def dice(a: Voxels, b: Voxels) -> float:
    """2 |A ∩ B| / (|A| + |B|) of the non-zero voxels, and 1 when there are none."""
    return Overlap.of(a, b).dice
