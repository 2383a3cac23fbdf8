"""Read one case: its scans in RAS order, cropped to the brain, and on request its labels."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data import anatomy, images, nifti, storage
from omtseg.data.files import MODALITIES, CaseFiles
from omtseg.data.frame import Box, Frame, Grid, copy_volume, occupied_box
from omtseg.data.labels import count_regions, to_depth
from omtseg.data.masks import label_values, stated_scheme
from omtseg.errors import InputError

__all__ = ["MODALITIES", "Case", "add_labels", "read_case"]

MARGIN_VOXELS = 2


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    modalities: tuple[str, ...]
    image: NDArray[np.float32]  # (C, I, J, K) raw intensities, zero outside the brain
    brain: NDArray[np.bool_]  # (I, J, K): where any sequence differs from its background
    spacing_mm: tuple[float, float, float]
    frame: Frame
    depth: NDArray[np.uint8] | None = None
    region_voxels: tuple[int, int, int] | None = None  # WT, TC and ET over the whole label, cropped or not
    scheme: str | None = None
    review_reasons: tuple[str, ...] = ()  # what the checks of the scans found doubtful


@dataclass(frozen=True, eq=False)
class _Scan:
    """One sequence, apart from its voxels. `box` is its own foreground with the margin."""

    path: str
    grid: Grid
    box: Box
    background: Any
    slope: float
    intercept: float


def read_case(files: CaseFiles, modalities: Sequence[str] = MODALITIES, *, with_labels: bool = False) -> Case:
    """Raises InputError for every fault that this case shows. The label file is opened only `with_labels`."""
    with _naming(files):
        case = _assemble(files, modalities)
        _check_distinct(case, files)
        if not files.trust:
            paths = {modality: files.scans[modality] for modality in modalities}
            anatomy.check_scans(case.image, case.brain, case.spacing_mm, paths)
    return add_labels(case, files) if with_labels else case


def add_labels(case: Case, files: CaseFiles) -> Case:
    """The case with its labels, checked against its grid and its anatomy."""
    with _naming(files):
        return _labelled(case, files)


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


def _read_scans(files: CaseFiles, modalities: Sequence[str]) -> Iterator[tuple[_Scan, NDArray[Any]]]:
    """One at a time: each file's memory is then reused for the next, which is quicker than asking for more."""
    if missing := [modality for modality in modalities if modality not in files.scans]:
        raise InputError(f"there is no {' or '.join(missing)} scan beside {files.scan_paths[0]}. Add the missing file.")
    if files.channels:
        file = _read_file(files, files.scan_paths[0], len(files.channels))
        yield from (_cut(file, files.channels.index(modality)) for modality in modalities)
    else:
        yield from (_cut(_read_file(files, files.scans[modality], 1), 0) for modality in modalities)


def _read_file(files: CaseFiles, path: str, volumes: int) -> nifti.Nifti:
    file = images.read(path)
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


def _cut(file: nifti.Nifti, volume: int) -> tuple[_Scan, NDArray[Any]]:
    """A sequence, and the stored values in its box in RAS order."""
    grid = Grid.of(file)
    stored = grid.to_ras(file.stored[..., volume])
    # The commonest corner value: zero as published, and some other constant after normalisation.
    corners, counts = np.unique(stored[np.ix_([0, -1], [0, -1], [0, -1])], return_counts=True)
    background = corners[counts.argmax()]
    box = occupied_box(stored, background)
    if box is None:
        raise InputError(f"{file.path} is blank: every voxel of a sequence has one value. Export the scan again.")
    box = tuple(
        slice(max(span.start - MARGIN_VOXELS, 0), min(span.stop + MARGIN_VOXELS, size))
        for span, size in zip(box, grid.shape, strict=True)
    )
    inside = np.empty(stored[box].shape, stored.dtype.newbyteorder("="))
    copy_volume(stored[box], inside)
    if inside.dtype.kind == "f" and not np.isfinite(inside).all():
        raise InputError(
            f"{file.path} holds {np.count_nonzero(~np.isfinite(inside)):,} NaN or infinite voxels. "
            "Export it again, or set them to the background value."
        )
    return _Scan(file.path, grid, box, background, file.slope, file.intercept), inside


def _assemble(files: CaseFiles, modalities: Sequence[str]) -> Case:
    scans: list[_Scan] = []
    for scan, stored in _read_scans(files, modalities):
        if not scans:
            grid, box = scan.grid, scan.box
            image, brain = np.zeros((len(modalities), *stored.shape), np.float32), np.zeros(stored.shape, bool)
        elif not grid.matches(scan.grid):
            raise _different_grids(files, modalities)
        growth = [
            (max(old.start - new.start, 0), max(new.stop - old.stop, 0)) for old, new in zip(box, scan.box, strict=True)
        ]
        if np.any(growth):
            image, brain = np.pad(image, [(0, 0), *growth]), np.pad(brain, growth)
            box = tuple(slice(old.start - low, old.stop + high) for old, (low, high) in zip(box, growth, strict=True))
        within = _relative(scan.box, box)
        brain[within] |= stored != scan.background
        with _in_range(scan.path):
            image[len(scans)][within] = stored
        scans.append(scan)
        del stored
    for channel, scan in zip(image, scans, strict=True):
        if (scan.background, scan.slope, scan.intercept) != (0, 1, 0):
            with _in_range(scan.path):
                values = np.full_like(channel, scan.background)
                values[_relative(scan.box, box)] = channel[_relative(scan.box, box)]
                channel[...] = np.where(brain, values * scan.slope + scan.intercept, 0)
    return Case(files.name, tuple(modalities), image, brain, grid.spacing_mm, Frame(grid, box), scheme=files.scheme)


@contextmanager
def _in_range(path: str) -> Iterator[None]:
    try:
        with np.errstate(over="raise"):
            yield
    except FloatingPointError:
        raise InputError(f"{path} holds intensities beyond 1e38. Export the scan again.") from None


def _different_grids(files: CaseFiles, modalities: Sequence[str]) -> InputError:
    scans, skull = [], False
    for scan, stored in _read_scans(files, modalities):
        scans.append(scan)
        skull |= anatomy.has_skull(stored[None], stored != scan.background, scan.grid.spacing_mm)
    grids = "; ".join(f"{scan.path} is {scan.grid}" for scan in scans)
    if skull:
        return InputError(
            f"the skull is still on, and the sequences are on different grids: {grids}. {anatomy.SKULL_REMEDY}"
        )
    offset_mm = max(scans[0].grid.offset_mm(scan.grid) for scan in scans)
    apart = f", up to {offset_mm:.1f} mm apart" if np.isfinite(offset_mm) else ""
    return InputError(
        f"the sequences are on different grids{apart}: {grids}. "
        "Co-registration is missing: register and resample them to one grid first (see docs/data.md)."
    )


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
    file = _read_file(files, files.label, 1)
    grid = Grid.of(file)
    if not grid.matches(case.frame.grid):
        raise InputError(
            f"the labels and the scans are on different grids: {file.path} is {grid}, and the scans are "
            f"{case.frame.grid}. Resample the labels to the scans' grid (nearest neighbour)."
        )
    box, values = label_values(file, grid)
    if not files.trust:
        anatomy.check_label_extent(values, case.brain, file.path)
    scheme = stated_scheme(file, values, files.scheme)
    tumour = to_depth(values, scheme, file.path)

    def cropped(boxed: NDArray[Any]) -> NDArray[np.uint8]:
        whole = np.zeros(grid.shape, np.uint8)
        whole[box] = boxed
        return whole[case.frame.box].copy()

    depth = cropped(tumour)
    region_voxels = count_regions(tumour)
    if scheme and not files.trust:
        anatomy.check_label_place(depth, case.brain, region_voxels[0], file.path)
        anatomy.check_nesting(tumour, case.spacing_mm, scheme, file.path)
        image = dict(zip(case.modalities, case.image, strict=True))
        anatomy.check_enhancement(cropped(values.round()), image, case.brain, case.spacing_mm, scheme, file.path)
    return replace(case, depth=depth, region_voxels=region_voxels, scheme=scheme)


def _relative(box: Box, outer: Box) -> Box:
    return tuple(slice(span.start - at.start, span.stop - at.start) for span, at in zip(box, outer, strict=True))
