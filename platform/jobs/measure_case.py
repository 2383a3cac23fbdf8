"""What `measure` does for one mask: read it, measure it and draw it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain
from omtseg.config.schemes import GLIOMA
from omtseg.config.task import Task
from omtseg.data.case import Case, read_case
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import Labels, count_classes
from omtseg.data.mask_notes import MaskNote
from omtseg.data.masks import Mask, MaskFile, read_mask
from omtseg.errors import InputError
from omtseg.infer.lesion_table import LESION_ROWS
from omtseg.infer.lesions import centre_of_brain_mm, voxel_volume_ml
from omtseg.infer.mask_row import corrected_cells, mask_row, noted_row
from omtseg.report.figures import case_figure, figure_name, lesion_centres, on_grid_of, pictured_sequences
from omtseg.storage.outputs import OutputFolder, require_shared

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class MaskJob:
    case: str
    file: MaskFile
    scans: CaseFiles | None
    row: Row | None  # in the cases.csv beside the mask
    out: str
    declared: bool  # the user gave the file's scheme
    trust: bool


@dataclass(frozen=True)
class Measured:
    row: Row
    task: Task | None = None
    states_scheme: bool = False
    values: frozenset[int] = frozenset()  # that its task writes for the classes in it


def measure_mask(job: MaskJob) -> Measured:
    require_shared(job.out)
    outputs, figure = OutputFolder(job.out), figure_name(job.case)
    outputs.remove(figure)  # first, so that no failure leaves the picture of an earlier mask
    remarks = []
    try:
        file = job.file
        mask = read_mask(file.path, file.scheme, trust=job.trust, declared=job.declared, case=job.case, row=job.row)
        case = labels = None
        try:
            case, labels = _on_scans(mask, job.scans) if job.scans else (None, None)
        except InputError as error:
            remarks.append(f"The scans were not used: {explain(error)}")
        row = _row(mask, case)
    except Exception as error:  # One bad mask must not stop the others.
        return _failed(job, explain(error))
    task = mask.task or GLIOMA  # an empty mask has none
    try:
        if case is None or labels is None:
            outputs.write(figure, case_figure({}, mask.spacing_mm, task, mask.labels))
        else:
            shown = dict(zip(case.modalities, case.image, strict=True))
            centres = lesion_centres(row[LESION_ROWS], case.frame.affine)
            outputs.write(figure, case_figure(shown, case.spacing_mm, task, labels, centres=centres))
    except Exception as error:  # The figures stand without their picture.
        remarks.append(f"No picture: {explain(error)}")
    values = frozenset(compress(task.written_values[1:], count_classes(mask.labels, task)))
    return Measured({"case": job.case, **row, "message": " ".join(remarks)}, mask.task, mask.states_scheme, values)


def lost_mask(job: MaskJob) -> Measured:
    with suppress(storage.StorageError):
        OutputFolder(job.out).remove(figure_name(job.case))
    return _failed(job, LOST)


def _failed(job: MaskJob, message: str) -> Measured:
    return Measured({"case": job.case, "status": "failed", "message": message})


def _row(mask: Mask, case: Case | None) -> Row:
    """An intact prediction keeps the figures and the flag that it was written with."""
    noted = MaskNote(mask.note, intact=not mask.edited) if mask.note else None
    if noted and noted.intact and (row := noted_row(noted)):
        return row
    row = mask_row(mask, centre_of_brain_mm(case.brain, case.frame.affine) if case else None)
    if noted:
        return (noted.row if noted.intact else corrected_cells(noted)) | row
    return {"status": "ok" if row["lesions"] else "nothing detected", "review": False, **row}


def _on_scans(mask: Mask, scans: CaseFiles) -> tuple[Case, Labels]:
    """The scans that a picture shows, and the mask on their grid."""
    case = read_case(scans, pictured_sequences(scans.scans), surveyed=True)
    labels = on_grid_of(case, mask.labels, mask.affine)
    in_brain_ml = np.count_nonzero(labels[case.brain]) * math.prod(case.spacing_mm) / 1000
    if in_brain_ml < np.count_nonzero(mask.labels) * voxel_volume_ml(mask.affine) / 2:
        raise InputError("most of the mask lies outside their brain. Check that they are this mask's scans.")
    return case, labels
