"""Read one case: its scans in RAS order, cropped to the brain, and on request its labels."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.task import Task
from omtseg.data import anatomy
from omtseg.data.find.files import CaseFiles
from omtseg.data.images.frame import Frame, Grid
from omtseg.data.images.resolution import WORKING_MM
from omtseg.data.images.sequence import Cut, cut, in_range
from omtseg.data.labels import Labels, count_classes, in_task, looks_binary, to_classes
from omtseg.data.masks import stated_scheme
from omtseg.data.opening import OwnBrain, read_file, read_own_brain, read_sequences, with_series_opened
from omtseg.data.placed_label import PlacedLabel, moved_label
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box

if TYPE_CHECKING:
    from omtseg.data.clinical.preparation import Preparation

__all__ = ["Case", "add_labels", "read_case", "relabelled"]

_CLEAR_UPTAKE = 0.5
_BRATS_SHAPE = (240, 240, 155)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    modalities: tuple[str, ...]
    image: NDArray[np.float32]  # (C, I, J, K) raw intensities, zero outside the brain
    brain: NDArray[np.bool_]  # (I, J, K): where any sequence differs from its background, or what was found in a head
    spacing_mm: tuple[float, float, float]  # of these arrays; the files' is `frame.grid.spacing_mm`
    frame: Frame
    task: Task | None = None  # of `labels`, unless they are empty and nothing names it
    labels: Labels | None = None  # (I, J, K) class indices
    class_voxels: tuple[int, ...] = ()  # of each class over the whole label, cropped or not
    class_ml: tuple[float, ...] = ()  # the same, but measured in the label file itself
    review_reasons: tuple[str, ...] = ()  # what the checks of the scans found doubtful
    label_review_reasons: tuple[str, ...] = ()  # kept apart, so that a label never shapes a prediction's row
    # By sequence, where `image` is averaged or resampled, and so no longer gives the scans' fingerprints.
    fine_fingerprints: Mapping[str, str] = field(default_factory=dict)
    preparation: "Preparation | None" = None  # where the scans had to be registered or stripped
    label_affine: NDArray[np.float64] | None = None  # then from the label file's RAS indices to the mm of `frame`

    @property
    def registered_to(self) -> str | None:
        """The sequence on whose grid the mask lies, if the scans had to be registered or stripped."""
        return self.preparation.reference if self.preparation else None


def read_case(
    files: CaseFiles,
    modalities: Sequence[str] = GLIOMA_SEQUENCES,
    *,
    with_labels: bool = False,
    working_mm: float = WORKING_MM,
    surveyed: bool = False,
) -> Case:
    """Raises InputError for every fault that this case shows. The label file is opened only `with_labels`.

    Scans that have the skull on, lie on different grids or do not align are registered and stripped first. Scans much
    finer than `working_mm` are averaged down to about that size. With 0 they never are. Scans that are `surveyed`
    have passed the checks by anatomy before, and get no `review_reasons`.
    """
    with _naming(files):
        files = with_series_opened(files, modalities)
        case, findings = _as_needed(files, modalities, working_mm, only_curable=surveyed)
        if not surveyed:
            _check_distinct(case, files)
            reasons = anatomy.refuse_or_flag(findings, files.scans, trust=files.trust)
            case = replace(case, review_reasons=(*case.review_reasons, *reasons))
    return add_labels(case, files) if with_labels else case


def add_labels(case: Case, files: CaseFiles) -> Case:
    """The case with its labels, checked against its grid and its anatomy."""
    with _naming(files):
        return _labelled(case, files)


def relabelled(case: Case, task: Task) -> Case:
    """The case with its labels as the classes of `task`, such as the one that pools several releases."""
    assert case.labels is not None
    if case.task is None:
        return replace(case, task=task, class_voxels=(0,) * len(task.classes), class_ml=(0.0,) * len(task.classes))
    targets = [index or 0 for index in case.task.indices_in(task)[1:]]
    voxels, ml = (
        np.bincount(targets, amounts, minlength=len(task.classes) + 1)[1:]
        for amounts in (case.class_voxels, case.class_ml)
    )
    return replace(
        case,
        task=task,
        labels=in_task(case.labels, case.task, task),
        class_voxels=tuple(voxels.astype(int).tolist()),
        class_ml=tuple(ml.tolist()),
    )


@contextmanager
def _naming(files: CaseFiles) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{files.name}: {error}") from None
    except MemoryError:
        raise InputError(
            f"{files.name}: {files.scan_paths[0]} is too large for this machine's memory. Resample it to about 1 mm."
        ) from None


def _as_needed(
    files: CaseFiles, modalities: Sequence[str], working_mm: float, *, only_curable: bool
) -> tuple[Case, list[anatomy.Finding]]:
    """The case, with no more done to it than it needs, and what the checks then find."""

    def checked(case: Case) -> tuple[Case, list[anatomy.Finding]]:
        if only_curable and case.preparation and case.preparation.brain_found_in:
            return case, []
        stated = _states_size(case.frame.grid)
        arrays = case.modalities, case.image, case.brain, case.spacing_mm
        return case, anatomy.scan_findings(
            *arrays,
            size_stated=stated,
            file_spacing_mm=case.frame.grid.spacing_mm if case.preparation else None,
            only_curable=only_curable,
        )

    def cures(findings: list[anatomy.Finding]) -> set[str]:
        return {finding.cure for finding in findings if finding.cure}

    own_brain = read_own_brain(files)
    as_given = None if own_brain else _assemble(files, modalities, working_mm)
    findings = checked(as_given)[1] if as_given else []
    if as_given and not cures(findings):
        return as_given, findings
    case, preparation = _prepared(files, modalities, working_mm, own_brain, has_skull=own_brain is not None)
    if as_given and cures(findings) == {"registration"} and not any(preparation.moved_mm.values()):
        return as_given, findings
    case, findings = checked(case)
    if "stripping" in cures(findings) and not (own_brain or preparation.brain_found_in):
        # A small head shows its skull only in several sequences together, and only once they align is that sure.
        case, findings = checked(_prepared(files, modalities, working_mm, None, has_skull=True)[0])
    return case, [_uncured(finding) for finding in findings]


def _uncured(finding: anatomy.Finding) -> anatomy.Finding:
    if finding.cure == "registration":
        return replace(finding, reason=f"the registration is poor, as {finding.reason}")
    if finding.cure == "stripping":
        return replace(finding, reason="the brain mask is implausible: it still holds some skull", clear=False)
    return finding


def _prepared(
    files: CaseFiles, modalities: Sequence[str], working_mm: float, own_brain: OwnBrain | None, *, has_skull: bool
) -> tuple[Case, "Preparation"]:
    from omtseg.data.clinical.preparation import prepare  # only such scans pay for importing SciPy
    from omtseg.data.clinical.raw_scan import RawScan

    scans = {
        modality: RawScan.of(file, volume, working_mm, has_skull=has_skull)
        for modality, file, volume in read_sequences(files, modalities)
    }
    prepared = prepare({modality: scans[modality] for modality in modalities}, own_brain, working_mm)
    case = Case(
        name=files.name,
        modalities=tuple(modalities),
        image=prepared.image,
        brain=prepared.brain,
        spacing_mm=prepared.frame.spacing_mm,
        frame=prepared.frame,
        review_reasons=prepared.preparation.review_reasons,
        fine_fingerprints={name: scans[name].fingerprint for name in modalities},
        preparation=prepared.preparation,
    )
    return case, prepared.preparation


def _assemble(files: CaseFiles, modalities: Sequence[str], working_mm: float) -> Case | None:
    """The scans as they are, or None if they are plainly raw."""
    scans: dict[int, Cut] = {}
    for modality, file, volume in read_sequences(files, modalities):
        grid = Grid.of(file)
        if modality in GLIOMA_SEQUENCES and anatomy.is_head(grid.to_ras(file.stored[..., volume]), grid.spacing_mm):
            return None
        scan, stored = cut(file, volume, working_mm)
        del file
        if not scans:
            frame, box = scan.frame, scan.frame.box
            image, brain = np.zeros((len(modalities), *stored.shape), np.float32), np.zeros(stored.shape, bool)
        elif not frame.grid.matches(scan.frame.grid) or frame.steps != scan.frame.steps:
            return None
        growth = [
            (max(old.start - new.start, 0), max(new.stop - old.stop, 0))
            for old, new in zip(box, scan.frame.box, strict=True)
        ]
        if np.any(growth):
            image, brain = np.pad(image, [(0, 0), *growth]), np.pad(brain, growth)
            box = tuple(slice(old.start - low, old.stop + high) for old, (low, high) in zip(box, growth, strict=True))
        within = _relative(scan.frame.box, box)
        brain[within] |= stored != scan.background
        with in_range(scan.frame.grid.path):
            image[modalities.index(modality)][within] = stored
        scans[modalities.index(modality)] = scan
        del stored
    for index, channel in enumerate(image):
        scan = scans[index]
        if (scan.background, scan.slope, scan.intercept) != (0, 1, 0):
            with in_range(scan.frame.grid.path):
                values = np.full_like(channel, scan.background)
                within = _relative(scan.frame.box, box)
                values[within] = channel[within]
                channel[...] = np.where(brain, values * scan.slope + scan.intercept, 0)
    return Case(
        name=files.name,
        modalities=tuple(modalities),
        image=image,
        brain=brain,
        spacing_mm=frame.spacing_mm,
        frame=replace(frame, box=box),
        fine_fingerprints={modalities[at]: scan.fingerprint for at, scan in scans.items() if scan.fingerprint},
    )


def _states_size(grid: Grid) -> bool:
    """Whether the voxel size is more than a default. BraTS's grid is 1 mm, and some releases give it the identity."""
    return grid.is_located or grid.spacing_mm != (1, 1, 1) or sorted(grid.shape) == sorted(_BRATS_SHAPE)


def _check_distinct(case: Case, files: CaseFiles) -> None:
    middle = case.image.shape[1] // 2
    for (first, one), (second, other) in itertools.combinations(zip(case.modalities, case.image, strict=True), 2):
        if np.array_equal(one[middle], other[middle]) and np.array_equal(one, other):
            raise InputError(
                f"the same scan is given twice, as {first} ({files.scans[first]}) and as {second} "
                f"({files.scans[second]}). Replace the copy with the missing sequence."
            )


def _labelled(case: Case, files: CaseFiles) -> Case:
    if files.label is None and files.series and not files.label_problem:
        raise InputError("there is no label file. For DICOM, list it in a manifest with the columns dicom,label.")
    if files.label is None or files.label_problem:
        raise InputError(
            files.label_problem
            or f"there is no label file for the scans in {storage.parent(files.scan_paths[0])}. "
            f"Add one named like {files.name}_seg.nii.gz, or leave the case out."
        )
    file = read_file(files, files.label, 1, files.scheme)
    frame = case.frame
    image = dict(zip(case.modalities, case.image, strict=True))
    if case.preparation:
        grid = Grid.of(file)
        placements = case.preparation.placements(grid)
        placed = moved_label(grid.to_ras(file.scaled(file.stored[..., 0])), placements, frame, image, case.brain)
    else:
        placed = PlacedLabel.beside(file, frame)
    values, stored = placed.values, placed.rough_values()
    task = stated_scheme(file, values, files.scheme, trust=files.trust)
    if task is None and _shows_brats2021(stored, image, case.brain):
        task = SCHEMES["brats2021"]
    elif task is None and looks_binary(values):
        task = SCHEMES["binary"]
    if not files.trust and (task is None or not task.background):
        anatomy.check_label_extent(stored, case.brain, file.path)
    if task is None and not files.trust:
        # A label that does not fit the scans cannot show its scheme, and to ask for that would hide the real fault.
        voxels = int(np.count_nonzero(values) * placed.voxel_ml * 1000 / math.prod(case.spacing_mm) + 1e-6)
        labelled = np.minimum(stored, 1)
        anatomy.check_label(
            labelled, image, case.brain, case.spacing_mm, task=None, tumour_voxels=voxels, path=file.path
        )
    whole = to_classes(values, task, file.path)
    case = replace(case, label_affine=placed.affine if case.preparation else None)
    if task is None:  # the label is empty, and needs no scheme
        return replace(case, labels=np.zeros(frame.shape, np.uint8))
    labels, class_voxels = placed.in_frame(whole, task)
    class_ml = np.array(count_classes(whole, task)) * placed.voxel_ml
    reasons = anatomy.check_label(
        labels,
        image,
        case.brain,
        case.spacing_mm,
        task=task,
        tumour_voxels=int(class_voxels.sum()),
        path=file.path,
        trust=files.trust,
    )
    return replace(
        case,
        task=task,
        labels=labels,
        class_voxels=tuple(class_voxels.tolist()),
        class_ml=tuple(class_ml.tolist()),
        label_review_reasons=reasons,
    )


def _shows_brats2021(stored: NDArray[np.uint8], image: Mapping[str, NDArray[Any]], brain: NDArray[np.bool_]) -> bool:
    """Whether the labels are among 1, 2 and 4, and 4 clearly takes up contrast, as it does in no other scheme."""
    enhancing, others = stored == 4, (stored == 1) | (stored == 2)
    only_these = np.count_nonzero(stored) == np.count_nonzero(enhancing | others)
    if not (only_these and enhancing.any() and (stored == 2).any() and {"t1", "t1ce"} <= image.keys()):
        return False

    def lead(volume: NDArray[Any]) -> float:
        """Of label 4 over the others, in units of the brain's interquartile range."""
        spread = np.ptp(np.percentile(volume[::2, ::2, ::2][brain[::2, ::2, ::2]], (25, 75)))
        return float((np.median(volume[enhancing]) - np.median(volume[others])) / spread) if spread else 0.0

    # Blood in a cavity is bright on T1CE too, but it was so before the contrast agent.
    return lead(image["t1ce"]) > _CLEAR_UPTAKE + max(lead(image["t1"]), 0)


def _relative(box: Box, outer: Box) -> Box:
    return tuple(slice(span.start - at.start, span.stop - at.start) for span, at in zip(box, outer, strict=True))
