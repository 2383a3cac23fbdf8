"""Masks without their scans: predictions and references, as scoring needs them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data import anatomy, nifti
from omtseg.data.discovery import MaskFile, find_masks
from omtseg.data.frame import Box, Grid, occupied_box
from omtseg.data.labels import SCHEMES, to_depth
from omtseg.errors import InputError

__all__ = ["Mask", "MaskFile", "find_masks", "label_values", "read_mask", "read_note", "stated_scheme"]


@dataclass(frozen=True, eq=False)
class Mask:
    depth: NDArray[np.uint8]  # the whole grid, in RAS order
    spacing_mm: tuple[float, float, float]
    affine: NDArray[np.float64]
    scheme: str | None  # None only for an empty mask, which needs none
    note: dict[str, Any] | None


def read_mask(path: str, scheme: str | None = None, *, trust: bool = False) -> Mask:
    """Read a label map. The scheme in one of our own masks' notes overrides `scheme`.

    Other masks are refused when their labels seem permuted, unless `trust` is set.
    """
    file = nifti.read(path)
    if file.stored.shape[3] != 1:
        raise InputError(f"{path} holds {file.stored.shape[3]} volumes, so it is not a mask. Supply a 3D label map.")
    grid = Grid.of(file)
    box, values = label_values(file, grid)
    scheme = stated_scheme(file, values, scheme)
    depth = np.zeros(grid.shape, np.uint8)
    depth[box] = tumour = to_depth(values, scheme, path)
    note = file.note()[0]
    if scheme and note is None and not trust:
        anatomy.check_nesting(tumour, grid.spacing_mm, scheme, path)
    return Mask(depth, grid.spacing_mm, grid.affine, scheme, note)


def read_note(path: str) -> tuple[dict[str, Any] | None, bool]:
    """The note that `Frame.encode` stored, and whether the voxels and the affine are still those written with it."""
    file = nifti.read(path)
    Grid.of(file)  # refuses a header without an affine
    note, digest = file.note()
    return note, note is not None and digest == file.digest()


def label_values(file: nifti.Nifti, grid: Grid) -> tuple[Box, NDArray[Any]]:
    """The box around a label file's non-zero voxels, in RAS order, and the values in it."""
    values = grid.to_ras(file.scaled(file.stored[..., 0]))
    box = occupied_box(values, 0) or (slice(0, 1),) * 3
    return box, np.ascontiguousarray(values[box])


def stated_scheme(file: nifti.Nifti, values: NDArray[Any], given: str | None) -> str | None:
    """The scheme in the file's note, or else `given`. A note outlives edits, so one that no longer fits is ignored."""
    noted = str((file.note()[0] or {}).get("labels"))
    return noted if noted in SCHEMES and np.isin(values[values != 0], list(SCHEMES[noted])).all() else given
