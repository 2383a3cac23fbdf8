"""Put a label map on another grid without resampling it: one that was cropped or padded, or saved with no affine."""

import math

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from omtseg.data.images import nifti
from omtseg.data.images.frame import Grid, farthest_apart_mm
from omtseg.errors import InputError

# Headers that went through other tools differ by rounding, which moves no corner of the grid this far.
_TOLERANCE_VOXELS = 0.25
_COPY_HEADER = "copy the header: nibabel.Nifti1Image(voxels, scan.affine, scan.header)"

Labels = NDArray[np.uint8]


def on_one_grid(first: Labels, first_grid: Grid, second: Labels, second_grid: Grid) -> tuple[Labels, Labels, Grid]:
    """Two whole masks, in RAS order, on the smallest grid that holds both. Raises InputError if they share no lattice.

    Nothing here can check a guess, so a mask with no affine is placed only if its voxel order is beyond doubt.
    """
    if lacks_affine(second_grid, beside=first_grid):
        second, first, grid = on_one_grid(second, second_grid, first, first_grid)
        return first, second, grid
    if lacks_affine(first_grid, beside=second_grid):
        if not np.array_equal(second_grid.orientation, orientations.io_orientation(np.eye(4))):
            raise InputError(
                f"{first_grid.path} has no affine, so its voxels may lie in RAS order or in that of "
                f"{second_grid.path}, which differs. If it is the latter, {_COPY_HEADER}."
            )
        return second_grid.to_ras(first_grid.from_ras(first)), second, second_grid
    start = first_voxel(first_grid, second_grid)
    low, high = np.minimum(start, 0), np.maximum(start + first_grid.shape, second_grid.shape)
    shape = tuple((high - low).tolist())
    if math.prod(shape) > nifti.MAX_VOXELS:
        raise _different(first_grid, second_grid, "They lie far apart: check that they belong to one case.")
    return placed(first, start - low, shape), placed(second, -low, shape), second_grid.window(low, shape)


def lacks_affine(grid: Grid, *, beside: Grid) -> bool:
    """Whether `grid` holds the array of `beside`, saved without its geometry."""
    same_array = grid.stored_shape == beside.stored_shape
    return same_array and not grid.is_located and beside.is_located and not grid.matches(beside)


def first_voxel(grid: Grid, target: Grid) -> NDArray[np.int64]:
    """The index in `target` of the first voxel of `grid`, both in RAS order. Raises InputError unless it is certain."""
    if grid.matches(target):
        return np.zeros(3, np.int64)
    start = np.linalg.solve(target.affine, grid.affine[:, 3])[:3].round().clip(-1e6, 1e6).astype(np.int64)
    apart_mm = farthest_apart_mm(grid.shape, grid.affine, target.window(start, grid.shape).affine)
    on_lattice = apart_mm <= _TOLERANCE_VOXELS * min(target.spacing_mm)
    for one, other, offset in ((grid, target, -start), (target, grid, start)):
        # An identity is a true affine after all, if the other grid was cut out of it.
        holds_other = on_lattice and (offset >= 0).all() and (offset + other.shape <= one.shape).all()
        if not one.is_located and other.is_located and not holds_other:
            remedy = f"{one.path} has no affine. Save it in the scans' shape, and {_COPY_HEADER}."
            raise _different(grid, target, remedy)
    if grid.shape == target.shape:
        if on_lattice and not start.any():
            return start
        raise _different(
            grid,
            target,
            f"They lie up to {grid.offset_mm(target):.1f} mm apart. If only the header is wrong, {_COPY_HEADER}. "
            "Otherwise resample the labels (nearest neighbour).",
        )
    if not on_lattice:
        raise _different(grid, target, "Resample the labels to the scans' grid (nearest neighbour).")
    if np.allclose(grid.origin_mm, target.origin_mm, atol=_TOLERANCE_VOXELS * min(target.spacing_mm)):
        # This is what cropping or padding an array, on any side, and saving it with its old affine leaves behind.
        raise _different(
            grid,
            target,
            "Their shapes differ but their origins do not, so it is unclear which side was cropped or padded. "
            "Save the labels in the scans' shape.",
        )
    return start


def placed(labels: Labels, start: NDArray[np.int64], shape: tuple[int, ...]) -> Labels:
    """An array of `shape` that holds `labels` from the index `start` on, and zero elsewhere. What sticks out is cut."""
    if labels.shape == shape and not start.any():
        return labels
    whole = np.zeros(shape, labels.dtype)
    low, high = np.maximum(start, 0), np.minimum(start + labels.shape, shape)
    if (low < high).all():
        whole[*map(slice, low, high)] = labels[*map(slice, low - start, high - start)]
    return whole


def _different(grid: Grid, target: Grid, remedy: str) -> InputError:
    return InputError(f"{grid.path} and {target.path} are on different grids: {grid}, against {target}. {remedy}")
