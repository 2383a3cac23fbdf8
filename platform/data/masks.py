"""Masks without their scans: predictions and references, as scoring needs them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.schemes import SCHEMES, is_glioma, with_all_classes
from omtseg.config.task import Task
from omtseg.data import anatomy, images
from omtseg.data.find.masks import MaskFile, find_masks
from omtseg.data.images import nifti
from omtseg.data.images.frame import Grid, voxel_ml
from omtseg.data.labels import Labels, in_task, looks_binary, to_classes
from omtseg.data.mask_notes import MaskNote, find_note
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box, bounding_box

__all__ = [
    "Mask",
    "MaskFile",
    "find_masks",
    "label_values",
    "mask_of",
    "own_prediction",
    "read_mask",
    "read_note",
    "stated_scheme",
]

_SAME_VOLUMES_ML = 0.005  # a note's volumes are rounded to 0.001 mL


@dataclass(frozen=True, eq=False)
class Mask:
    labels: Labels  # class indices on the whole grid, in RAS order
    grid: Grid
    task: Task | None  # None only for an empty mask, which needs none
    note: dict[str, Any] | None  # of a mask that omtseg wrote, even if it has been edited
    edited: bool = False  # since omtseg wrote it
    states_scheme: bool = False  # the file itself settles `task`

    @property
    def is_prediction(self) -> bool:
        """Whether it is still just as omtseg predicted it."""
        return self.note is not None and not self.edited

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        return self.grid.spacing_mm

    @property
    def affine(self) -> NDArray[np.float64]:
        return self.grid.affine


def read_mask(
    path: str,
    scheme: Task | None = None,
    *,
    trust: bool = False,
    declared: bool = False,
    shared: bool = False,
    case: str | None = None,
    row: Mapping[str, Any] | None = None,
) -> Mask:
    """Read a label map. `case` and `row` help `find_note`, and most other arguments are those of `mask_of`.

    A declaration that is `shared` with other files may have been meant for those, so it overrides no note.
    """
    file = images.read(path, scheme)
    noted = find_note(file, case, row)
    return mask_of(file, noted, scheme, trust=trust, declared=declared and not (shared and noted))


def mask_of(
    file: nifti.Nifti,
    noted: MaskNote | None,
    scheme: Task | None = None,
    *,
    trust: bool = False,
    declared: bool = False,
) -> Mask:
    """The file's labels in `scheme`, unless it is one of our masks, whose note gives the scheme.

    Once the voxels have changed, a scheme that the user `declared` for this very file overrides the note. Labels that
    seem permuted are refused, unless `trust` is set or the file settles its scheme. A mask of one class is binary
    if no scheme is known, or if nobody declared the one that lacks its value.
    """
    if file.stored.shape[3] != 1:
        raise InputError(
            f"{file.path} holds {file.stored.shape[3]} volumes, so it is not a mask. Supply a 3D label map."
        )
    grid = Grid.of(file)
    box, values = label_values(file, grid)
    task, settled = _choose_scheme(file, values, noted, scheme, declared=declared)
    if not (task and (declared or settled or _fits(task, [np.rint(values.max())]))) and looks_binary(values):
        task = SCHEMES["binary"]
    labels = np.zeros(grid.shape, np.uint8)
    labels[box] = tumour = to_classes(values, task, file.path)
    if task and not settled and not trust:
        anatomy.check_nesting(tumour, grid.spacing_mm, task, file.path)
    if noted is None:
        return Mask(labels, grid, task, note=None, states_scheme=settled)
    return Mask(labels, grid, task, note=noted.note, edited=not noted.intact, states_scheme=settled)


def read_note(path: str) -> tuple[dict[str, Any] | None, bool]:
    """The note of a mask that omtseg wrote, and whether the voxels and the affine are still those written with it."""
    file = images.read(path)
    Grid.of(file)  # refuses a header without an affine
    noted = find_note(file)
    return (noted.note, noted.intact) if noted else (None, False)


def label_values(file: nifti.Nifti, grid: Grid) -> tuple[Box, NDArray[Any]]:
    """The box around a label file's non-zero voxels, in RAS order, and the values in it."""
    values = grid.to_ras(file.scaled(file.stored[..., 0]))
    box = bounding_box(values, 0) or (slice(0, 1),) * 3
    return box, np.ascontiguousarray(values[box])


def stated_scheme(file: nifti.Nifti, values: NDArray[Any], given: Task | None, *, trust: bool) -> Task | None:
    """The scheme that a label file itself states, or else `given`. Without `trust`, a prediction is refused."""
    noted = find_note(file)
    if noted and noted.intact and not trust:
        raise own_prediction(file.path)
    return _choose_scheme(file, values, noted, given, declared=False)[0]


def own_prediction(path: str) -> InputError:
    """The refusal of an uncorrected prediction as a label or a reference."""
    return InputError(
        f"{path} is a mask that omtseg predicted, and nobody has corrected it, so it is not the truth. "
        "Move it out of the data set. If you mean to use a model's masks as labels, add --trust-names."
    )


def _choose_scheme(
    file: nifti.Nifti, values: NDArray[Any], noted: MaskNote | None, given: Task | None, *, declared: bool
) -> tuple[Task | None, bool]:
    """The scheme of `values`, and whether the file settles it."""
    if file.scheme:
        return file.scheme, True
    written = noted.task if noted else None
    if noted is None or written is None:
        return given, False
    if noted.intact:
        return written, True
    task, settled = _scheme_after_editing(file, values, noted, written, given, declared=declared)
    if task is written and task != given:
        return _with_added_classes(written, given, np.unique(np.rint(values[values != 0])).tolist()), settled
    return task, settled


def _with_added_classes(written: Task, given: Task | None, present: list[float]) -> Task | None:
    """Values that the model never writes were added by hand, and its own task would merge or drop them."""
    tissues = {kind.values[0]: kind.tissue for kind in written.classes if kind.name not in written.absent}
    if set(present) <= tissues.keys() or (written.any_value and len(present) == 1):
        return written
    if written.any_value:
        return given
    if given and _fits(given, present) and tissues.items() <= given.tissue_of_value.items():
        return given
    return with_all_classes(written)


def _scheme_after_editing(
    file: nifti.Nifti, values: NDArray[Any], noted: MaskNote, written: Task, given: Task | None, *, declared: bool
) -> tuple[Task | None, bool]:
    present, counts = np.unique(np.rint(values[values != 0]), return_counts=True)
    releases = [task for task in SCHEMES.values() if is_glioma(task) and is_glioma(written)]
    # In this order, so that a tie goes to the scheme that the mask was written in.
    candidates = dict.fromkeys([written, given, *releases])
    fitting = [task for task in candidates if task and _fits(task, present.tolist())]
    if declared and given in fitting:
        return given, False
    written_ml = _class_ml(noted, written)
    if written_ml is None or not fitting or not releases:
        return (written if written in fitting else given or written), False

    # A correction changes each tissue's volume a little, and a relabelling exchanges them.
    spacing_mm = Grid.of(file).spacing_mm
    value_ml = counts * voxel_ml(Grid.of(file).affine)
    change_ml = {}
    for task in fitting:
        class_ml = np.bincount(in_task(to_classes(present, task), task, written), value_ml, len(written_ml) + 1)
        change_ml[task] = float(np.abs(class_ml[1:] - written_ml).sum())
    nearest = min(fitting, key=change_ml.__getitem__)
    rivals_ml = [change for change in change_ml.values() if change != change_ml[nearest]]
    clear = all(change_ml[nearest] < change / 2 for change in rivals_ml)
    if change_ml[nearest] <= _SAME_VOLUMES_ML or nearest.name == written.name:
        return nearest, clear
    if written in fitting:
        undecided = change_ml[nearest] >= change_ml[written] / 2
        if undecided or (_nests(values, written, spacing_mm) and not _nests(values, nearest, spacing_mm)):
            return written, False
    if given in change_ml and change_ml[given] == change_ml[nearest]:
        return given, False
    raise InputError(
        f"{file.path} was written with {written.name} labels, but it has been changed, and now looks like "
        f"{nearest.name}. State its scheme with --labels."
    )


def _fits(task: Task, values: Iterable[float]) -> bool:
    return task.any_value or set(values) <= task.index_of_value.keys()


def _class_ml(noted: MaskNote, task: Task) -> NDArray[np.float64] | None:
    """The volume of each class when the mask was written, solved from those of the regions, which are their sums."""
    if (region_ml := noted.region_ml(task)) is None:
        return None
    holds = [
        [name in region.classes and name not in task.absent for name in task.class_names] for region in task.regions
    ]
    return np.asarray(np.linalg.lstsq(np.array(holds, float), np.array(region_ml))[0], np.float64)


def _nests(values: NDArray[Any], task: Task, spacing_mm: tuple[float, float, float]) -> bool:
    try:
        anatomy.check_nesting(to_classes(values, task), spacing_mm, task, "")
    except InputError:
        return False
    return True
