"""Read one case: its scans in RAS order, cropped to the brain, and on request its labels."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data import anatomy, nifti, storage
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


@dataclass(frozen=True, eq=False)
class _Scan:
    """One sequence, cut to its own foreground so that the rest of the file can be freed. `stored` is in RAS order."""

    path: str
    grid: Grid
    box: Box
    stored: NDArray[Any]
    background: Any
    slope: float
    intercept: float


def read_case(files: CaseFiles, modalities: Sequence[str] = MODALITIES, *, with_labels: bool = False) -> Case:
    """Raises InputError for every fault that this case shows. The label file is opened only `with_labels`."""
    with _naming(files):
        case = _assemble(files, _read_scans(files, modalities))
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


def _read_scans(files: CaseFiles, modalities: Sequence[str]) -> dict[str, _Scan]:
    if missing := [modality for modality in modalities if modality not in files.scans]:
        raise InputError(f"there is no {' or '.join(missing)} scan beside {files.scan_paths[0]}. Add the missing file.")
    if not files.channels:
        return {modality: _cut(_read_file(files, files.scans[modality], 1), 0) for modality in modalities}
    file = _read_file(files, files.scan_paths[0], len(files.channels))
    return {modality: _cut(file, files.channels.index(modality)) for modality in modalities}


def _read_file(files: CaseFiles, path: str, volumes: int) -> nifti.Nifti:
    file = nifti.read(path)
    if file.stored.shape[3] != volumes:
        raise InputError(
            f"{path} holds {file.stored.shape[3]} volume(s), not {volumes}. Name each file after its one sequence, "
            "or list a 4D file's sequences in order with --channels flair,t1,t1ce,t2."
        )
    if path in files.twins:
        twin = nifti.read(files.twins[path])
        if not np.array_equal(file.scaled(file.stored), twin.scaled(twin.stored), equal_nan=True):
            raise InputError(f"{path} and {twin.path} differ, so it is unclear which is meant. Remove one.")
    return file


def _cut(file: nifti.Nifti, volume: int) -> _Scan:
    grid = Grid.of(file)
    stored = grid.to_ras(file.stored[..., volume])
    # The commonest corner value: zero as published, and some other constant after normalisation.
    corners, counts = np.unique(stored[np.ix_([0, -1], [0, -1], [0, -1])], return_counts=True)
    background = corners[counts.argmax()]
    box = occupied_box(stored, background)
    if box is None:
        raise InputError(f"{file.path} is blank: every voxel of a sequence has one value. Export the scan again.")
    inside = stored[box].copy(order="K")
    if inside.dtype.kind == "f" and not np.isfinite([inside.min(), inside.max()]).all():
        raise InputError(
            f"{file.path} holds {np.count_nonzero(~np.isfinite(inside)):,} NaN or infinite voxels. "
            "Export it again, or set them to the background value."
        )
    return _Scan(file.path, grid, box, inside, background, file.slope, file.intercept)


def _assemble(files: CaseFiles, scans: dict[str, _Scan]) -> Case:
    grid = _common_grid(scans)
    box = tuple(
        slice(
            max(min(scan.box[axis].start for scan in scans.values()) - MARGIN_VOXELS, 0),
            min(max(scan.box[axis].stop for scan in scans.values()) + MARGIN_VOXELS, size),
        )
        for axis, size in enumerate(grid.shape)
    )
    image = np.zeros((len(scans), *(span.stop - span.start for span in box)), np.float32)
    brain = np.zeros(image.shape[1:], bool)
    for channel, scan in zip(image, scans.values(), strict=True):
        if scan.background:
            channel.fill(scan.background)
        with np.errstate(over="raise"):
            try:
                copy_volume(scan.stored, channel[_relative(scan.box, box)])
                brain |= channel != np.float32(scan.background)
                if (scan.slope, scan.intercept) != (1, 0):
                    channel *= scan.slope
                    channel += scan.intercept
            except FloatingPointError:
                raise InputError(f"{scan.path} holds intensities beyond 1e38. Export the scan again.") from None
    for channel, scan in zip(image, scans.values(), strict=True):
        if scan.background or scan.intercept:
            channel[~brain] = 0
    case = Case(files.name, tuple(scans), image, brain, grid.spacing_mm, Frame(grid, box), scheme=files.scheme)
    _check_distinct(case, files)
    if not files.trust:
        anatomy.check_scans(image, brain, case.spacing_mm, {modality: scan.path for modality, scan in scans.items()})
    return case


def _common_grid(scans: dict[str, _Scan]) -> Grid:
    first, *others = scans.values()
    if all(first.grid.matches(scan.grid) for scan in others):
        return first.grid
    grids = "; ".join(f"{scan.path} is {scan.grid}" for scan in scans.values())
    offset_mm = max(first.grid.offset_mm(scan.grid) for scan in others)
    apart = f", up to {offset_mm:.1f} mm apart" if np.isfinite(offset_mm) else ""
    if any(
        anatomy.has_skull(scan.stored[None], scan.stored != scan.background, scan.grid.spacing_mm)
        for scan in scans.values()
    ):
        raise InputError(
            f"the skull is still on, and the sequences are on different grids: {grids}. {anatomy.SKULL_REMEDY}"
        )
    raise InputError(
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
    whole = np.zeros(grid.shape, np.uint8)
    whole[box] = tumour
    depth = whole[case.frame.box].copy()
    region_voxels = count_regions(tumour)
    if scheme and not files.trust:
        anatomy.check_label_place(depth, case.brain, region_voxels[0], file.path)
        anatomy.check_nesting(tumour, case.spacing_mm, scheme, file.path)
        image = dict(zip(case.modalities, case.image, strict=True))
        anatomy.check_enhancement(depth, image, case.brain, case.spacing_mm, scheme, file.path)
    return replace(case, depth=depth, region_voxels=region_voxels, scheme=scheme)


def _relative(box: Box, outer: Box) -> Box:
    return tuple(slice(span.start - at.start, span.stop - at.start) for span, at in zip(box, outer, strict=True))
