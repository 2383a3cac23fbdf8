"""Cut one sequence out of its file: in RAS order, at the working resolution, and with one value of background."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.images import fingerprints, nifti
from omtseg.data.images.background import find_tissue, is_plain
from omtseg.data.images.frame import Frame, Grid, copy_volume
from omtseg.data.images.resolution import block_means, block_steps
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box, bounding_box

MARGIN_VOXELS = 2


@dataclass(frozen=True, eq=False)
class Cut:
    """One sequence, apart from its voxels. The frame's box is its own foreground with the margin."""

    frame: Frame
    background: Any
    slope: float
    intercept: float
    fingerprint: str | None  # of the file's own voxels, if they were averaged


def cut(file: nifti.Nifti, volume: int, working_mm: float) -> tuple[Cut, NDArray[Any]]:
    """A sequence, and the values in its box, not yet scaled by the file's slope and intercept."""
    grid = Grid.of(file)
    stored = grid.to_ras(file.stored[..., volume])
    background = commonest_corner(stored)
    box = _foreground_box(stored, background, file.path)
    plain = is_plain(stored[box], background, grid.spacing_mm)
    if not np.isfinite(background):
        background = 0
    steps = block_steps(grid.spacing_mm, working_mm)
    whole = Frame.whole(grid, steps)
    fingerprint = None
    if max(steps) > 1:
        fingerprint = fingerprints.of_scan(stored[box], background)
        stored = _averaged(stored, whole, box if plain else None, background)
        box = _foreground_box(stored, background, file.path)
    if not plain:
        stored, background = _cleaned(stored, background, whole)
        box = _foreground_box(stored, background, file.path)
    box = tuple(
        slice(max(span.start - MARGIN_VOXELS, 0), min(span.stop + MARGIN_VOXELS, size))
        for span, size in zip(box, stored.shape, strict=True)
    )
    inside = np.empty(stored[box].shape, stored.dtype.newbyteorder("="))
    copy_volume(stored[box], inside)
    if inside.dtype.kind == "f" and not np.isfinite(inside).all():
        # Stray ones, which `is_plain` may miss, are harmless outside the brain.
        inside, background = _cleaned(inside, background, whole)
    return Cut(Frame(grid, box, steps), background, file.slope, file.intercept, fingerprint), inside


def commonest_corner(volume: NDArray[Any]) -> Any:
    """The background: zero as published, and some other constant after normalisation."""
    corners, counts = np.unique(volume[np.ix_([0, -1], [0, -1], [0, -1])], return_counts=True)
    return corners[counts.argmax()]


@contextmanager
def in_range(path: str) -> Iterator[None]:
    try:
        with np.errstate(over="raise", invalid="ignore"):
            yield
    except FloatingPointError:
        raise InputError(f"{path} holds intensities beyond 1e38. Export the scan again.") from None


def _foreground_box(stored: NDArray[Any], background: Any, path: str) -> Box:
    box = bounding_box(stored, background)
    if box is None:
        raise InputError(f"{path} is blank: every voxel of a sequence has one value. Export the scan again.")
    return box


def _averaged(stored: NDArray[Any], whole: Frame, box: Box | None, background: Any) -> NDArray[np.float32]:
    """The whole grid in blocks. Only `box` is read, if the rest is known to be background."""
    frame = whole if box is None else whole.around(box)
    with in_range(whole.grid.path):
        means = np.full(whole.shape, background, np.float32)
        means[frame.box] = block_means(stored[frame.grid_box], frame.steps, background)
    return means


def _cleaned(stored: NDArray[Any], background: Any, frame: Frame) -> tuple[NDArray[Any], Any]:
    """The scan with one value all around its tissue, and that value. It stays as it is if no tissue stands out."""
    volume, path = np.empty(stored.shape, np.float32), frame.grid.path
    with in_range(path):
        copy_volume(stored, volume)
        found = find_tissue(volume, frame.spacing_mm, averaged=max(frame.steps) > 1)
    missing = ~np.isfinite(volume)
    if found is None:
        tissue, floor = ~missing & (volume != np.float32(background)), background
    else:
        tissue, floor = found
    if missing.any():
        _check_missing(missing, tissue, path)
    elif found is None:
        return stored, background
    return np.where(tissue, volume, np.float32(floor)), np.float32(floor)


def _check_missing(missing: NDArray[np.bool_], tissue: NDArray[np.bool_], path: str) -> None:
    """NaN may stand for the background, and then for holes in the brain mask too. Otherwise it is a fault."""
    enclosed = missing.copy()
    for axis in range(3):
        enclosed &= np.logical_or.accumulate(tissue, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    count = np.count_nonzero(enclosed)
    if count > 0.5 * np.count_nonzero(missing) or count > 0.05 * np.count_nonzero(tissue):
        raise InputError(
            f"{path} holds {count:,} NaN or infinite voxels inside the brain. "
            "Export it again, or set them to the background value."
        )
