"""What `omtseg check` learns about each case, and which cases are the same scan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import BaseModel

from omtseg.data.case import Case, add_labels, read_case
from omtseg.data.find.files import MODALITIES, CaseFiles
from omtseg.data.images import fingerprints
from omtseg.data.labels import REGIONS
from omtseg.errors import InputError


class CaseSummary(BaseModel):
    """What could not be read stays None, and `problems` says why."""

    name: str
    labelled: bool
    shape: tuple[int, ...] | None = None  # the whole grid, in RAS order
    spacing_mm: tuple[float, float, float] | None = None
    brain_ml: float | None = None
    scheme: str | None = None
    region_ml: dict[str, float] | None = None  # by WT, TC and ET
    fingerprint: str | None = None
    problems: list[str] = []
    review_reasons: list[str] = []  # what looks wrong in the scans or the label, though not clearly enough to refuse


def survey_case(files: CaseFiles, modalities: Sequence[str] = MODALITIES) -> CaseSummary:
    """Read the case with every check. A fault of the labels leaves the scans' figures in place."""
    summary = CaseSummary(name=files.name, labelled=files.label is not None, scheme=files.scheme)
    try:
        case = read_case(files, modalities)
        voxel_ml = float(np.prod(case.spacing_mm)) / 1000
        summary.shape, summary.spacing_mm = case.frame.grid.shape, case.frame.grid.spacing_mm
        summary.brain_ml = int(np.count_nonzero(case.brain)) * voxel_ml
        summary.fingerprint = fingerprint(case)
        summary.review_reasons += case.review_reasons
        if summary.labelled:
            case = add_labels(case, files)
            summary.scheme = case.scheme
            summary.review_reasons += case.label_review_reasons
            summary.region_ml = dict(zip(REGIONS, case.region_ml or (), strict=True))
    except InputError as error:
        summary.problems.append(str(error))
    return summary


def fingerprint(case: Case) -> str:
    """A one-way hash of which voxels are brighter than their neighbours, in the FLAIR or else the next sequence.

    It survives renaming, another axis order, numeric type or compression, cropping and padding of the background,
    rescaled intensities, and leaving out other sequences. It does not survive resampling or clipping.
    """
    scan = case.image[case.modalities.index(min(case.modalities, key=MODALITIES.index))]
    return case.fine_fingerprint or fingerprints.of_scan(scan)


def find_duplicates(summaries: Iterable[CaseSummary]) -> list[list[str]]:
    """The names of each scan that appears more than once."""
    names = defaultdict(list)
    for summary in summaries:
        if summary.fingerprint:
            names[summary.fingerprint].append(summary.name)
    return sorted(sorted(group) for group in names.values() if len(group) > 1)
