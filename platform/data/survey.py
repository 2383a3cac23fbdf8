"""What `omtseg check` learns about each case, and which cases are the same scan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import BaseModel

from omtseg.config.schemes import SCHEMES, is_glioma
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_order
from omtseg.config.task import Task
from omtseg.data.case import Case, add_labels, read_case
from omtseg.data.find.files import CaseFiles
from omtseg.data.images import fingerprints
from omtseg.data.labels import by_region
from omtseg.errors import InputError


class CaseSummary(BaseModel):
    """What could not be read stays None, and `problems` says why."""

    name: str
    labelled: bool
    shape: tuple[int, ...] | None = None  # the whole grid, in RAS order
    spacing_mm: tuple[float, float, float] | None = None
    brain_ml: float | None = None
    scheme: str | None = None
    own_task: Task | None = None  # where `scheme` is none that omtseg knows by name
    class_ml: dict[str, float] = {}  # by each class's `tissue`
    region_ml: dict[str, float] | None = None
    fingerprint: str | None = None
    other_fingerprints: list[str] = []  # of its later sequences, by which a copy without the first is known
    preparation: str | None = None  # what registration and finding the brain did, for raw scans
    problems: list[str] = []
    review_reasons: list[str] = []  # what looks wrong in the scans or the label, though not clearly enough to refuse

    @property
    def fingerprints(self) -> set[str]:
        return set(filter(None, [self.fingerprint, *self.other_fingerprints]))

    @property
    def task(self) -> Task | None:
        return self.own_task or SCHEMES.get(self.scheme or "")


def survey_case(files: CaseFiles, modalities: Sequence[str] = GLIOMA_SEQUENCES) -> CaseSummary:
    """Read those of `modalities` that the case has, with every check. A label's fault leaves the scans' figures."""
    summary = CaseSummary(
        name=files.name, labelled=files.label is not None, scheme=files.scheme.name if files.scheme else None
    )
    try:
        case = read_case(files, files.among(modalities))
        voxel_ml = float(np.prod(case.spacing_mm)) / 1000
        summary.shape, summary.spacing_mm = case.frame.grid.shape, case.frame.grid.spacing_mm
        summary.brain_ml = int(np.count_nonzero(case.brain)) * voxel_ml
        summary.fingerprint, *summary.other_fingerprints = fingerprints_of(case).values()
        summary.preparation = str(case.preparation) if case.preparation else None
        summary.review_reasons += case.review_reasons
        if summary.labelled:
            case = add_labels(case, files)
            summary.review_reasons += case.label_review_reasons
        if task := case.task:
            summary.scheme, summary.own_task = task.name, None if task == SCHEMES.get(task.name) else task
            summary.class_ml = {kind.tissue: ml for kind, ml in zip(task.classes, case.class_ml, strict=True)}
            summary.region_ml = by_region(case.class_ml, task)
    except InputError as error:
        summary.problems.append(str(error))
    return summary


def fingerprints_of(case: Case) -> dict[str, str]:
    """A one-way hash of which voxels are brighter than their neighbours, for each sequence, with FLAIR first.

    It survives renaming, another axis order, numeric type or compression, cropping and padding of the background,
    rescaled intensities, and leaving out other sequences. It does not survive resampling or clipping.
    """
    found = case.fine_fingerprints or dict(zip(case.modalities, map(fingerprints.of_scan, case.image), strict=True))
    return {name: found[name] for name in sorted(found, key=sequence_order)}


def identities(summaries: Iterable[CaseSummary]) -> dict[str, str | None]:
    """Each case's fingerprint. A copy that lacks the first sequences takes that of the case that has them."""
    fullest_last = sorted(summaries, key=lambda summary: len(summary.other_fingerprints))
    fuller = {other: summary.fingerprint for summary in fullest_last for other in summary.other_fingerprints}
    return {summary.name: fuller.get(summary.fingerprint or "", summary.fingerprint) for summary in fullest_last}


def find_duplicates(summaries: Iterable[CaseSummary]) -> list[list[str]]:
    """The names of each scan that appears more than once."""
    names = defaultdict(list)
    for name, identity in identities(summaries).items():
        if identity:
            names[identity].append(name)
    return sorted(sorted(group) for group in names.values() if len(group) > 1)


def hold_binary_masks(summaries: Iterable[CaseSummary]) -> bool:
    """Whether labels that were read as BraTS's tissues have the value 1 and no other, in every case that has any."""
    drawn = [(summary.task, summary.class_ml) for summary in summaries if any(summary.class_ml.values())]
    return bool(drawn) and all(
        task and is_glioma(task) and all(1 in kind.values for kind in task.classes if class_ml[kind.tissue])
        for task, class_ml in drawn
    )
