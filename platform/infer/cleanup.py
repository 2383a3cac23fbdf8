"""Rules that remove small and doubtful pieces from a finished mask."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.config.settings import PieceRule, PredictSettings
from omtseg.config.task import ENHANCING, NECROSIS, Task
from omtseg.data.labels import Labels, in_region
from omtseg.metrics.boxes import bounding_box


@dataclass(frozen=True)
class Removed:
    pieces: int  # of the whole mask
    voxels: int  # in those pieces
    enhancing_voxels: int | None  # that were removed or became another class, if the task has enhancing tumour


@dataclass(frozen=True, eq=False)
class Pieces:
    """A region's 26-connected pieces. Entry 0 of each list stands for all that lies outside them."""

    numbers: NDArray[np.int32]  # (I, J, K)
    voxels: NDArray[np.int64]
    confidences: NDArray[np.float64]  # mean probabilities

    @classmethod
    def of(cls, mask: NDArray[np.bool_], probability: NDArray[np.float32] | None = None) -> "Pieces":
        numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
        inside = numbers[mask]
        voxels = np.bincount(inside, minlength=count + 1)
        sums = voxels if probability is None else np.bincount(inside, probability[mask], count + 1)
        return cls(numbers, voxels, sums / np.maximum(voxels, 1))

    def kept(self, rule: PieceRule, voxel_mm3: float) -> NDArray[np.bool_]:
        others = (self.voxels * voxel_mm3 >= rule.min_mm3) & (self.confidences >= rule.min_confidence)
        largest = self.confidences >= rule.largest_confidence
        return np.where(self.voxels == self.voxels.max(), largest, others) & (self.voxels > 0)


def clean_up(
    labels: Labels, probabilities: NDArray[np.float32], task: Task, voxel_mm3: float, settings: PredictSettings
) -> Removed:
    """Change `labels` (I, J, K) in place, given the probabilities (R, I, J, K) of the task's regions.

    Regions are cleaned from the outside in, and a piece that one loses stays in the region around it. Too little
    enhancing tumour becomes non-enhancing core, where the task has both.
    """
    enhancing, necrosis = task.index_of_tissue(ENHANCING), task.index_of_tissue(NECROSIS)
    if (box := bounding_box(labels)) is None:
        return Removed(0, 0, None if enhancing is None else 0)
    tumour = labels[box]
    before = tumour.copy()
    if settings.min_component_mm3:
        pieces = Pieces.of(tumour != 0)
        tumour[~pieces.kept(PieceRule(min_mm3=settings.min_component_mm3), voxel_mm3)[pieces.numbers]] = 0
    for region in sorted(task.region_names, key=lambda name: -len(task.indices(name))):
        if region in settings.clean_up:
            inside = in_region(tumour, task.indices(region))
            pieces = Pieces.of(inside, probabilities[task.region_names.index(region)][box])
            if not (kept := pieces.kept(settings.clean_up[region], voxel_mm3))[1:].all():
                tumour[inside & ~kept[pieces.numbers]] = class_around(region, task)
    lost = None
    if enhancing is not None:
        if necrosis is not None and np.count_nonzero(tumour == enhancing) * voxel_mm3 < settings.min_et_mm3:
            tumour[tumour == enhancing] = necrosis
        lost = int(np.count_nonzero(before == enhancing) - np.count_nonzero(tumour == enhancing))
    gone = (before != 0) & (tumour == 0)
    voxels = Pieces.of(gone[bounding_box(gone)]).voxels if gone.any() else np.zeros(1, np.int64)
    return Removed(len(voxels) - 1, int(voxels.sum()), lost)


def class_around(region: str, task: Task) -> int:
    """The class that a piece removed from `region` takes: one of the smallest region around it, or else background."""
    own = set(task.indices(region))
    present = {index for index, name in enumerate(task.class_names, 1) if name not in task.absent}
    rings = [set(task.indices(name)) & present - own for name in task.region_names if set(task.indices(name)) > own]
    return min(((len(ring), min(ring)) for ring in rings if ring), default=(0, 0))[1]
