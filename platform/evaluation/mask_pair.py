"""Scoring one predicted mask against its reference, whatever their tasks and however they were cropped."""

from dataclasses import dataclass, replace

import numpy as np

from omtseg.config.task import Task
from omtseg.data.images.placing import lacks_affine, on_one_grid
from omtseg.data.labels import Labels
from omtseg.data.masks import Mask
from omtseg.errors import InputError
from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.cases import MISSING, OK, TRAINED_ON, CaseScores, score_labels
from omtseg.metrics.common_task import common_task
from omtseg.metrics.rules import Rule


@dataclass(frozen=True, eq=False)
class MaskPair:
    """A prediction and its reference on one grid and in one `task`. No prediction is None."""

    task: Task
    predicted: Mask | None
    truth: Mask

    @classmethod
    def of(cls, predicted: Mask | None, truth: Mask) -> "MaskPair":
        """Raises InputError if the masks lie on different grids or share no region. `truth` must have a task."""
        assert truth.task is not None
        common = common_task(truth.task, (predicted and predicted.task) or truth.task)
        if predicted is not None:
            predicted, truth = _aligned(predicted, truth)
            predicted = replace(
                predicted, labels=_renumbered(predicted.labels, common.from_predicted), task=common.task
            )
        truth = replace(truth, labels=_renumbered(truth.labels, common.from_truth), task=common.task)
        return cls(common.task, predicted, truth)

    @property
    def predicted_labels(self) -> Labels:
        return self.predicted.labels if self.predicted else np.zeros_like(self.truth.labels)

    def scores(self, case: str, rule: Rule) -> CaseScores:
        """No prediction counts as an empty one."""
        regions, confusion = score_labels(
            self.predicted_labels, self.truth.labels, self.task, spacing_mm=self.truth.spacing_mm, rule=rule
        )
        if self.predicted is None:
            status, message = MISSING, "There is no prediction, so it counts as empty."
        else:
            row = (self.predicted.note or {}).get("row")
            status = TRAINED_ON if isinstance(row, dict) and row.get("trained_on") in (True, "True") else OK
            message = "The prediction has been changed since omtseg wrote it." if self.predicted.edited else ""
        return CaseScores(case, rule, status, regions=dict(regions), message=message, confusion=confusion)


def _aligned(predicted: Mask, truth: Mask) -> tuple[Mask, Mask]:
    """Both masks on one grid, if one was only cropped, padded or saved with no affine. Otherwise InputError."""
    if lacks_affine(truth.grid, beside=predicted.grid) and np.allclose(truth.affine[:3, :3], predicted.affine[:3, :3]):
        # The reference's origin of zero may be its real one, and the prediction shifted.
        apart_mm = predicted.grid.offset_mm(truth.grid)
        raise InputError(
            f"The grids of {predicted.grid.path} and {truth.grid.path} lie {apart_mm:.1f} mm apart. "
            "If the reference was saved without its affine, copy the scan's header to it."
        )
    predicted_labels, true_labels, grid = on_one_grid(predicted.labels, predicted.grid, truth.labels, truth.grid)
    return replace(predicted, labels=predicted_labels, grid=grid), replace(truth, labels=true_labels, grid=grid)


def _renumbered(labels: Labels, indices: tuple[int, ...]) -> Labels:
    if indices == tuple(range(len(indices))):
        return labels
    box, renumbered = bounding_box(labels) or EMPTY_BOX, np.zeros_like(labels)
    renumbered[box] = np.array(indices, np.uint8).take(labels[box])
    return renumbered
