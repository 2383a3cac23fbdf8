"""The cells of cases.csv and lesions.csv that a mask gives by itself, whoever made it."""

from collections.abc import Sequence
from typing import Any

from omtseg.config.task import Task
from omtseg.data.labels import Labels, by_region, count_classes, volume_column
from omtseg.data.mask_notes import MaskNote
from omtseg.data.masks import Mask
from omtseg.infer.lesion_table import LESION_ROWS
from omtseg.infer.lesions import measure_lesions, voxel_volume_ml

Row = dict[str, Any]

_GUESSED = "guessed_voxels"


def noted_row(noted: MaskNote) -> Row | None:
    """The row of an intact prediction, with its lesions. None if the release that wrote it noted no lesions."""
    return noted.row | {LESION_ROWS: noted.note["lesions"]} if "lesions" in noted.note else None


def corrected_cells(noted: MaskNote) -> Row:
    """What still holds of a prediction's row once a user has edited the mask."""
    kept = {column: noted.row.get(column) for column in ("trained_on", "validated_on", "sequences")}
    return {"status": "corrected", "review": False, "review_reason": "", "model": noted.note.get("model"), **kept}


def guess_note(labels: Labels, task: Task, row: Row) -> Row:
    """For a prediction's note: how many voxels it holds of each region that was not assessed."""
    regions = [region for region in task.region_names if row[volume_column(region)] is None]
    if not regions:
        return {}
    voxels = by_region(count_classes(labels, task), task)
    return {_GUESSED: {region: int(voxels[region]) for region in regions}}


def mask_row(mask: Mask, brain_centre_mm: Sequence[float] | None = None) -> Row:
    """The scheme, the volumes and the lesions. A mask that omtseg wrote knows its brain's centre, edited or not."""
    note, task = mask.note or {}, mask.task
    if task is None:
        return {"labels": None, "lesions": 0, LESION_ROWS: []}
    voxels = by_region(count_classes(mask.labels, task), task)
    # Where the model could not look for a region, its guess means nothing, until somebody draws the region.
    written, guessed = note.get("row") or {}, note.get(_GUESSED, {})
    not_assessed = [
        region
        for region in task.region_names
        if written.get(volume_column(region), 0) in (None, "")
        and not (mask.edited and voxels[region] not in (0, guessed.get(region)))
    ]
    centre_mm = note.get("brain_centre_mm") or brain_centre_mm
    lesions = measure_lesions(mask.labels, mask.affine, task, brain_centre_mm=centre_mm, not_assessed=not_assessed)
    voxel_ml = voxel_volume_ml(mask.affine)
    volumes = {
        volume_column(region): None if region in not_assessed else round(count * voxel_ml, 3)
        for region, count in voxels.items()
    }
    counts = {"lesions": lesions.count, LESION_ROWS: lesions.rows}
    return {"labels": task.name, **volumes, "not_assessed": ", ".join(not_assessed), **counts}
