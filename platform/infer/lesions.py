"""A mask's lesions: its connected pieces, each with its volumes, diameters, place and confidence."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.config.task import ENHANCING, NECROSIS, Task
from omtseg.data.labels import Labels, by_region, count_classes, volume_column
from omtseg.metrics.boxes import bounding_box
from omtseg.metrics.diameters import largest_cross, longest_diameter_mm

Row = dict[str, Any]

MAX_LESIONS = 1000  # that have a row. More than that are noise
MEASURABLE_MM = 10.0  # in both of RANO's diameters
BOTH_SIDES_SHARE = 0.2
CENTRAL_MM = 15.0
REVIEW_CONFIDENCE = 0.85
REVIEW_ML = 0.5
_MOST_NAMED = 3


@dataclass(frozen=True)
class Lesions:
    count: int
    rows: list[Row]  # of lesions.csv, without the case, largest first
    brain_centre_mm: Sequence[float] | None = None  # from which their sides were judged


@dataclass(frozen=True, eq=False)
class Probability:
    """That of any tumour, on a grid of its own."""

    values: NDArray[Any]  # (I, J, K)
    affine: NDArray[np.float64]
    corner: Sequence[int] = (0, 0, 0)  # the voxel of that grid at which `values` begin

    def mean_at(self, points_mm: NDArray[np.float64]) -> float:
        voxels = np.rint(apply_affine(np.linalg.inv(self.affine), points_mm)).astype(np.intp) - self.corner
        return float(self.values[*np.clip(voxels, 0, np.array(self.values.shape) - 1).T].mean(dtype=np.float64))


def numbered_pieces(labels: Labels) -> tuple[NDArray[np.int32], int]:
    """Each voxel's piece, counted from 1 by falling size, and how many there are. Touching at a corner connects."""
    pieces, count = ndimage.label(labels, np.ones((3, 3, 3)))
    if count < 2:
        return pieces, count
    numbers = np.zeros(count + 1, np.int32)
    numbers[1 + np.argsort(-np.bincount(pieces[pieces > 0])[1:], kind="stable")] = np.arange(1, count + 1)
    return numbers[pieces], count


def centre_of_brain_mm(brain: NDArray[np.bool_], affine: NDArray[np.float64]) -> list[float]:
    """The centroid of the brain (I, J, K), in the scanner's RAS coordinates."""
    across_slices = np.count_nonzero(brain, axis=2)
    profiles = across_slices.sum(axis=1), across_slices.sum(axis=0), np.count_nonzero(brain, axis=(0, 1))
    voxel = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    return [round(float(value), 1) for value in apply_affine(affine, voxel)]


def measure_lesions(
    labels: Labels,
    affine: NDArray[np.float64],
    task: Task,
    *,
    brain_centre_mm: Sequence[float] | None = None,
    probability: Probability | None = None,
    not_assessed: Collection[str] = (),
) -> Lesions:
    """The pieces of `labels` (I, J, K), which are class indices of `task` in RAS order, on the grid of `affine`.

    A piece has a side only if the brain's centre is known. The regions `not_assessed` get no volume.
    """
    if (box := bounding_box(labels)) is None:
        return Lesions(0, [], brain_centre_mm)
    tumour, axes_mm = np.ascontiguousarray(labels[box]), affine[:3, :3]
    pieces, count = numbered_pieces(tumour)
    voxel_ml = voxel_volume_ml(affine)
    rows: list[Row] = []
    for number, piece_box in enumerate(ndimage.find_objects(pieces, min(count, MAX_LESIONS)), 1):
        inside = pieces[piece_box] == number
        classes = tumour[piece_box] * inside
        corner = [outer.start + inner.start for outer, inner in zip(box, piece_box, strict=True)]
        voxels = np.transpose(np.unravel_index(np.flatnonzero(inside), inside.shape))
        points_mm = apply_affine(affine, voxels + corner)
        volumes = {
            volume_column(region): None if region in not_assessed else round(amount * voxel_ml, 3)
            for region, amount in by_region(count_classes(classes, task), task).items()
        }
        rows.append(
            {
                "lesion": number,
                **volumes,
                "longest_mm": round(longest_diameter_mm(inside, axes_mm), 1),
                **_rano(classes, axes_mm, task, not_assessed),
                **_place(points_mm, axes_mm, brain_centre_mm),
                **({"confidence": round(probability.mean_at(points_mm), 3)} if probability else {}),
            }
        )
    return Lesions(count, rows, brain_centre_mm)


def voxel_volume_ml(affine: NDArray[np.float64]) -> float:
    """Where slices are sheared, this is less than the product of the voxel's sides."""
    return abs(float(np.linalg.det(affine[:3, :3]))) / 1000


def review_lesions(lesions: Lesions) -> list[str]:
    """A reason for each lesion beside the largest that is large enough to matter, and that the model is unsure of."""
    reasons = []
    for row in lesions.rows[1:]:
        volume_ml = max((ml for column, ml in row.items() if column.endswith("_ml") and ml), default=0)
        if volume_ml >= REVIEW_ML and row.get("confidence", 1) < REVIEW_CONFIDENCE:
            place = " ".join(filter(None, [row.get("side"), row.get("position")])).replace("both", "midline")
            reasons.append(f"lesion {row['lesion']} ({volume_ml:.1f} mL, {place}) may be false")
    more = len(reasons) - _MOST_NAMED
    return reasons[:_MOST_NAMED] + ([f"so may {more} more"] if more > 0 else [])


def _rano(classes: Labels, axes_mm: NDArray[np.float64], task: Task, not_assessed: Collection[str]) -> Row:
    """The diameters end in enhancing tumour. They may cross necrosis, but no cavity, cyst, oedema or brain."""
    enhancing = task.index_of_tissue(ENHANCING)
    holding = (name for name in task.region_names if enhancing in task.indices(name))
    # A T1CE alone may not show the whole tumour, and still shows what enhances.
    if enhancing is None or min(holding, key=lambda name: len(task.indices(name)), default="") in not_assessed:
        return {}
    if (box := bounding_box(ends := classes == enhancing)) is None:
        return {}
    within = np.isin(classes[box], [enhancing, task.index_of_tissue(NECROSIS) or enhancing])
    cross = largest_cross(ends[box], within, axes_mm)
    long_mm, short_mm = round(cross.long_mm, 1), round(cross.short_mm, 1)
    # RANO asks for at least twice the slices' thickness too.
    least_mm = max(MEASURABLE_MM, round(2 * float(np.linalg.norm(axes_mm[:, 2])), 1))
    return {
        "rano_long_mm": long_mm,
        "rano_short_mm": short_mm,
        "rano_product_mm2": round(long_mm * short_mm, 1),
        "rano_measurable": short_mm >= least_mm,
    }


def _place(points_mm: NDArray[np.float64], axes_mm: NDArray[np.float64], centre_mm: Sequence[float] | None) -> Row:
    """The centroid, and its place in the brain. Directions are the grid's, which the scanner lines up with the head."""
    centroid_mm = points_mm.mean(axis=0)
    row: Row = dict(zip(("x_mm", "y_mm", "z_mm"), (centroid_mm.round(1) + 0.0).tolist(), strict=True))
    if centre_mm is None:
        return row
    to_head = np.linalg.inv(axes_mm / np.linalg.norm(axes_mm, axis=0))
    right_share = np.mean((points_mm - centre_mm) @ to_head[0] > 0)
    side = "left" if right_share < BOTH_SIDES_SHARE else "right" if right_share > 1 - BOTH_SIDES_SHARE else "both"
    offsets_mm = to_head[1:] @ (centroid_mm - centre_mm)
    words = [
        names[int(offset_mm > 0)]
        for names, offset_mm in zip((("posterior", "anterior"), ("inferior", "superior")), offsets_mm, strict=True)
        if abs(offset_mm) > CENTRAL_MM
    ]
    return {"side": side, "position": " ".join(words) or "central"} | row
