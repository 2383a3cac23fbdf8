"""Scoring one predicted mask against its reference, whatever their tasks and however they were cropped."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from omtseg.config.task import Task
from omtseg.data.images.placing import lacks_affine, on_one_grid
from omtseg.data.labels import Labels
from omtseg.data.masks import Mask
from omtseg.errors import InputError
from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.cases import MISSING, OK, TEST, TRAINED_ON, VALIDATION, CaseScores
from omtseg.metrics.common_task import common_task
from omtseg.metrics.region import score_labels
from omtseg.metrics.rules import Rule


@dataclass(frozen=True, eq=False)
class MaskPair:
    """A prediction and its reference on one grid and in one `task`. No prediction is None."""

    task: Task
    predicted: Mask | None
    truth: Mask
    not_assessed: frozenset[str] = frozenset()  # the regions of `task` that the prediction's model did not judge

    @classmethod
    def of(cls, predicted: Mask | None, truth: Mask) -> "MaskPair":
        """Raises InputError if the masks lie on different grids or share no region. `truth` must have a task."""
        assert truth.task is not None
        common = common_task(truth.task, (predicted and predicted.task) or truth.task)
        not_assessed: frozenset[str] = frozenset()
        if predicted is not None:
            not_assessed = _not_assessed(predicted, truth.task)
            predicted, truth = _aligned(predicted, truth)
            predicted = replace(
                predicted, labels=_renumbered(predicted.labels, common.from_predicted), task=common.task
            )
        truth = replace(truth, labels=_renumbered(truth.labels, common.from_truth), task=common.task)
        return cls(common.task, predicted, truth, not_assessed)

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
            status = TRAINED_ON if _says(self.predicted, "trained_on") else OK
            message = "The prediction has been changed since omtseg wrote it." if self.predicted.edited else ""
        return CaseScores(
            case,
            rule,
            status,
            regions=dict(regions),
            message=message,
            confusion=confusion,
            not_assessed=self.not_assessed,
            split=VALIDATION if self.predicted and _says(self.predicted, "validated_on") else TEST,
        )


def was_moved(truth: Mask, placed: Mask) -> bool:
    """Whether following the registration of raw scans has changed a reference."""
    return placed is not truth and not (truth.grid.matches(placed.grid) and np.array_equal(truth.labels, placed.labels))


def _noted(mask: Mask, column: str) -> Any:
    """A cell of the row that `predict` noted for its mask."""
    row = (mask.note or {}).get("row")
    return row.get(column) if isinstance(row, dict) else None


def _says(mask: Mask, column: str) -> bool:
    return str(_noted(mask, column)).casefold() == "true"  # a spreadsheet saves True as TRUE


def _not_assessed(predicted: Mask, truth: Task) -> frozenset[str]:
    """The regions that the prediction's row lists as not assessed, under the reference's names."""
    listed = f", {_noted(predicted, 'not_assessed') or ''}, "  # a region's own name may hold a comma
    shared = truth.shared_regions(predicted.task or truth)
    return frozenset(own for own, theirs in shared.items() if f", {theirs}, " in listed)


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
