"""Read one case: its scans in RAS order, cropped to the brain, and on request its labels."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_order
from omtseg.config.task import Task
from omtseg.data import anatomy, images
from omtseg.data.find.files import CaseFiles
from omtseg.data.images import nifti, placing
from omtseg.data.images.frame import Frame, Grid
from omtseg.data.images.resolution import WORKING_MM, block_labels
from omtseg.data.images.sequence import Cut, cut, in_range
from omtseg.data.labels import Labels, count_classes, in_task, looks_binary, to_classes
from omtseg.data.masks import label_values, stated_scheme
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box

__all__ = ["Case", "add_labels", "read_case", "relabelled"]

_CLEAR_UPTAKE = 0.5
_BRATS_SHAPE = (240, 240, 155)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    modalities: tuple[str, ...]
    image: NDArray[np.float32]  # (C, I, J, K) raw intensities, zero outside the brain
    brain: NDArray[np.bool_]  # (I, J, K): where any sequence differs from its background
    spacing_mm: tuple[float, float, float]  # of these arrays; the files' is `frame.grid.spacing_mm`
    frame: Frame
    task: Task | None = None  # of `labels`, unless they are empty and nothing names it
    labels: Labels | None = None  # (I, J, K) class indices
    class_voxels: tuple[int, ...] = ()  # of each class over the whole label, cropped or not
    class_ml: tuple[float, ...] = ()  # the same, but measured in the label file itself
    review_reasons: tuple[str, ...] = ()  # what the checks of the scans found doubtful
    label_review_reasons: tuple[str, ...] = ()  # kept apart, so that a label never shapes a prediction's row
    fine_fingerprint: str | None = None  # where `image` is averaged, and so no longer gives the scan's fingerprint

    @property
    def registered_to(self) -> str | None:
        """The sequence on whose grid the mask lies, if the scans had to be registered or stripped."""
        return None


def read_case(
    files: CaseFiles,
    modalities: Sequence[str] = GLIOMA_SEQUENCES,
    *,
    with_labels: bool = False,
    working_mm: float = WORKING_MM,
    surveyed: bool = False,
) -> Case:
    """Raises InputError for every fault that this case shows. The label file is opened only `with_labels`.

    Scans much finer than `working_mm` are averaged down to about that size. With 0 they never are. Scans that are
    `surveyed` have passed the checks by anatomy before, and get no `review_reasons`.
    """
    with _naming(files):
        case = _assemble(files, modalities, working_mm)
        if not surveyed:
            _check_distinct(case, files)
            paths = {modality: files.scans[modality] for modality in modalities}
            stated = _states_size(case.frame.grid)
            reasons = anatomy.check_scans(
                case.image, case.brain, case.spacing_mm, paths, trust=files.trust, size_stated=stated
            )
            case = replace(case, review_reasons=reasons)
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


def _read_scans(files: CaseFiles, modalities: Sequence[str], working_mm: float) -> Iterator[tuple[Cut, NDArray[Any]]]:
    """One at a time: each file's memory is then reused for the next, which is quicker than asking for more."""
    if missing := [modality for modality in modalities if modality not in files.scans]:
        raise InputError(f"there is no {' or '.join(missing)} scan beside {files.scan_paths[0]}. Add the missing file.")
    first = min(modalities, key=sequence_order)
    path = files.scan_paths[0]
    may_be_large = len(files.channels or ()) > 1 and path.lower().endswith(".nii.gz") and path not in files.twins
    if files.channels and may_be_large and (volumes := nifti.read_volumes(path, len(files.channels))):
        cuts = {
            channel: cut(volume, 0, working_mm, identify=channel == first)
            for channel, volume in zip(files.channels, volumes, strict=True)
            if channel in modalities
        }
        yield from map(cuts.pop, modalities)
    elif files.channels:
        file = _read_file(files, path, len(files.channels))
        for modality in modalities:
            yield cut(file, files.channels.index(modality), working_mm, identify=modality == first)
    else:
        for modality in modalities:
            yield cut(_read_file(files, files.scans[modality], 1), 0, working_mm, identify=modality == first)


def _read_file(files: CaseFiles, path: str, volumes: int, scheme: Task | None = None) -> nifti.Nifti:
    file = files.opened.get(path) or images.read(path, scheme)
    if file.stored.shape[3] != volumes:
        raise InputError(
            f"{path} holds {file.stored.shape[3]} volume(s), not {volumes}. Name each file after its one sequence, "
            "or list a 4D file's sequences in order with --channels flair,t1,t1ce,t2."
        )
    if path in files.twins:
        twin = images.read(files.twins[path])
        if not np.array_equal(file.scaled(file.stored), twin.scaled(twin.stored), equal_nan=True):
            raise InputError(f"{path} and {twin.path} differ, so it is unclear which is meant. Remove one.")
    return file


def _assemble(files: CaseFiles, modalities: Sequence[str], working_mm: float) -> Case:
    scans: list[Cut] = []
    for scan, stored in _read_scans(files, modalities, working_mm):
        if not scans:
            frame, box = scan.frame, scan.frame.box
            image, brain = np.zeros((len(modalities), *stored.shape), np.float32), np.zeros(stored.shape, bool)
        elif not frame.grid.matches(scan.frame.grid) or frame.steps != scan.frame.steps:
            raise _different_grids(files, modalities)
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
            image[len(scans)][within] = stored
        scans.append(scan)
        del stored
    for channel, scan in zip(image, scans, strict=True):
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
        fine_fingerprint=next((scan.fingerprint for scan in scans if scan.fingerprint), None),
    )


def _different_grids(files: CaseFiles, modalities: Sequence[str]) -> InputError:
    scans, skull = [], False
    for scan, stored in _read_scans(files, modalities, WORKING_MM):
        scans.append(scan.frame.grid)
        skull |= anatomy.has_skull(stored[None], stored != scan.background, scan.frame.spacing_mm)
    grids = "; ".join(f"{grid.path} is {grid}" for grid in scans)
    if skull:
        return InputError(
            f"the skull is still on, and the sequences are on different grids: {grids}. {anatomy.SKULL_REMEDY}"
        )
    offset_mm = max(scans[0].offset_mm(grid) for grid in scans)
    apart = f", up to {offset_mm:.1f} mm apart" if np.isfinite(offset_mm) else ""
    return InputError(
        f"the sequences are on different grids{apart}: {grids}. "
        "Co-registration is missing: register and resample them to one grid first (see docs/data.md)."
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
    if files.label is None or files.label_problem:
        raise InputError(
            files.label_problem
            or f"there is no label file for the scans in {storage.parent(files.scan_paths[0])}. "
            f"Add one named like {files.name}_seg.nii.gz, or leave the case out."
        )
    file = _read_file(files, files.label, 1, files.scheme)
    grid, frame = Grid.of(file), case.frame
    if placing.lacks_affine(grid, beside=frame.grid):
        grid = frame.grid  # the voxels are taken in the scans' order, which the checks by anatomy then test
    start = placing.first_voxel(grid, frame.grid)
    box, values = label_values(file, grid)
    start += [span.start - at.start for span, at in zip(box, frame.grid_box, strict=True)]

    def cropped(boxed: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return placing.placed(boxed, start, tuple(span.stop - span.start for span in frame.grid_box))

    image = dict(zip(case.modalities, case.image, strict=True))
    with np.errstate(invalid="ignore"):  # `to_classes` refuses what does not fit
        stored = cropped(np.abs(values.round()).clip(max=255).astype(np.uint8))
    stored = stored[*(slice(step // 2, None, step) for step in frame.steps)]
    stored = placing.placed(stored, np.zeros(3, np.int64), frame.shape)
    task = stated_scheme(file, values, files.scheme, trust=files.trust)
    if task is None and _shows_brats2021(stored, image, case.brain):
        task = SCHEMES["brats2021"]
    elif task is None and looks_binary(values):
        task = SCHEMES["binary"]
    if not files.trust and (task is None or not task.background):
        anatomy.check_label_extent(stored, case.brain, file.path)
    if task is None and not files.trust:
        # A label that does not fit the scans cannot show its scheme, and to ask for that would hide the real fault.
        voxels = int(np.count_nonzero(values)) // math.prod(frame.steps)
        labelled = np.minimum(stored, 1)
        anatomy.check_label(
            labelled, image, case.brain, case.spacing_mm, task=None, tumour_voxels=voxels, path=file.path
        )
    whole = to_classes(values, task, file.path)
    if task is None:  # the label is empty, and needs no scheme
        return replace(case, labels=np.zeros(frame.shape, np.uint8))
    labels, class_voxels = cropped(whole), np.array(count_classes(whole, task))
    class_ml = class_voxels * math.prod(frame.grid.spacing_mm) / 1000
    if max(frame.steps) > 1:
        outside = (class_voxels - count_classes(labels, task)) // math.prod(frame.steps)
        labels = block_labels(labels, frame.steps)
        class_voxels = outside + count_classes(labels, task)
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
