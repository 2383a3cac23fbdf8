"""Where voxels are: a file's grid seen in RAS order, and the way from a cropped array back to that file's grid."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from nibabel import orientations
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from omtseg.config.task import Task
from omtseg.data.images import nifti
from omtseg.data.images.resolution import Steps, interpolated, labels_from_shares, refined_labels
from omtseg.data.labels import Labels, count_classes
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box, bounding_box

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns; any other means mm
_VOXEL_RANGE_MM = (0.05, 20.0)
_TOLERANCE_MM = 0.2
_STRIP_VOXELS = 80


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's voxel grid, with its axes permuted and flipped to run nearest to right, anterior and superior.

    `shape` and `affine` (voxel to world, in mm) describe that RAS array.
    """

    path: str
    header: Nifti1Header
    orientation: NDArray[np.float64]
    shape: tuple[int, ...]
    affine: NDArray[np.float64]

    @classmethod
    def of(cls, file: nifti.Nifti) -> "Grid":
        if not file.header["sform_code"] and not file.header["pixdim"][1:4].all():
            raise nifti.no_voxel_size(file.path)
        try:
            with np.errstate(all="ignore"):
                affine = np.array(file.header.get_best_affine(), np.float64)
        except (HeaderDataError, ValueError):
            affine = np.full((4, 4), np.nan)
        affine[:3] *= _MM_PER_UNIT.get(int(file.header["xyzt_units"]) % 8, 1.0)
        sizes_mm = np.linalg.norm(affine[:3, :3], axis=0)
        if not nifti.spans_space(affine):
            raise InputError(f"{file.path} has no usable qform or sform. Convert the scan again from its source.")
        if sizes_mm.min() < _VOXEL_RANGE_MM[0] or sizes_mm.max() > _VOXEL_RANGE_MM[1]:
            raise InputError(
                f"{file.path} has voxels of {_times(sizes_mm)} mm, which no brain scan has. "
                "Correct the voxel size or its unit in the header."
            )
        orientation = orientations.io_orientation(affine)
        stored_shape = file.stored.shape[:3]
        shape = tuple(stored_shape[axis] for axis in np.argsort(orientation[:, 0]))
        return cls(
            file.path, file.header, orientation, shape, affine @ orientations.inv_ornt_aff(orientation, stored_shape)
        )

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        # Rounded, so that a header's float32 noise does not make 1 mm differ from 1 mm.
        right, anterior, superior = np.linalg.norm(self.affine[:3, :3], axis=0).round(5).tolist()
        return right, anterior, superior

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[int(axis)] for axis in self.orientation[:, 0])

    @property
    def origin_mm(self) -> NDArray[np.float64]:
        """The place of the file's first voxel."""
        ras_to_stored = orientations.inv_ornt_aff(self.orientation, self.stored_shape)
        return (self.affine @ np.linalg.inv(ras_to_stored))[:3, 3]

    @property
    def is_located(self) -> bool:
        """False for a bare array: one saved with no affine, or with the identity of nibabel (RAS) or of ITK (LPS)."""
        if not (self.header["qform_code"] or self.header["sform_code"]):
            return False
        stored = self.header.get_best_affine()
        return not any(np.allclose(stored, np.diag([sign, sign, 1, 1])) for sign in (1, -1))

    def window(self, start: Any, shape: tuple[int, ...]) -> "Grid":
        """Another extent on the same lattice, from the RAS index `start`. It describes no file."""
        affine = self.affine.copy()
        affine[:, 3] = affine @ [*start, 1]
        return replace(self, shape=shape, affine=affine)

    def from_ras(self, ras: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `to_ras`."""
        back = orientations.ornt_transform(orientations.io_orientation(np.eye(4)), self.orientation)
        return orientations.apply_orientation(ras, back)  # type: ignore[no-any-return]

    def to_ras(self, stored: NDArray[Any]) -> NDArray[Any]:
        """A view of an array in the file's axes. Axes after the third are kept."""
        return orientations.apply_orientation(stored, self.orientation)  # type: ignore[no-any-return]

    def offset_mm(self, other: "Grid") -> float:
        """How far apart the two grids put one voxel, at worst. Infinite when their shapes differ."""
        if self.shape != other.shape:
            return float("inf")
        return farthest_apart_mm(self.shape, self.affine, other.affine)

    def matches(self, other: "Grid") -> bool:
        return self.offset_mm(other) <= _TOLERANCE_MM

    def __str__(self) -> str:
        origin = ", ".join(f"{value + 0.0:g}" for value in self.affine[:3, 3].round(1))
        return f"{_times(self.shape)} voxels of {_times(self.spacing_mm)} mm from ({origin})"


@dataclass(frozen=True, eq=False)
class Frame:
    """The place of a cropped RAS array: `box` within `grid`, counted in blocks of `steps` of the grid's voxels.

    The steps are 1 unless the scan is finer than the model needs.
    """

    grid: Grid
    box: Box
    steps: Steps = (1, 1, 1)

    @classmethod
    def whole(cls, grid: Grid, steps: Steps) -> "Frame":
        return cls(grid, (), steps).around(tuple(slice(0, size) for size in grid.shape))

    def around(self, grid_box: Box) -> "Frame":
        """The frame of the blocks that hold a box of the grid's voxels."""
        spans = zip(grid_box, self.steps, strict=True)
        return replace(self, box=tuple(slice(span.start // step, -(-span.stop // step)) for span, step in spans))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.box)

    @property
    def grid_box(self) -> Box:
        """The box in the grid's own voxels."""
        spans = zip(self.box, self.steps, self.grid.shape, strict=True)
        return tuple(slice(span.start * step, min(span.stop * step, size)) for span, step, size in spans)

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        right, anterior, superior = np.multiply(self.grid.spacing_mm, self.scales).round(5).tolist()
        return right, anterior, superior

    @property
    def scales(self) -> tuple[float, ...]:
        """The sides of the array's voxels, in the grid's voxels."""
        return self.steps

    @property
    def affine(self) -> NDArray[np.float64]:
        """The cropped array's voxel-to-world matrix, in mm."""
        to_grid = np.diag([*self.scales, 1.0])
        to_grid[:3, 3] = [span.start * side + (side - 1) / 2 for span, side in zip(self.box, self.scales, strict=True)]
        return self.grid.affine @ to_grid

    def whole_mask(self, labels: Labels) -> Labels:
        """The mask that `encode` writes, on the whole grid in RAS order."""
        box, values = self._on_grid(labels)
        whole = np.zeros(self.grid.shape, labels.dtype)
        whole[box] = values
        return whole

    def carried(self, volumes: NDArray[np.float32], grid_box: Box) -> NDArray[np.float32]:
        """(C, I, J, K) interpolated linearly at a box of the grid's voxels. It is zero outside the frame."""
        for axis, (span, own, side) in enumerate(zip(grid_box, self.box, self.scales, strict=True)):
            positions = (np.arange(self.grid.shape[axis])[span] + 0.5) / side - 0.5 - own.start
            inside = (positions > -0.5) & (positions < own.stop - own.start - 0.5)
            volumes = interpolated(volumes, positions, axis + 1) * inside.reshape(-1, *[1] * (2 - axis))
        return volumes

    def class_ml(self, labels: Labels, task: Task) -> list[float]:
        """The volume of each class in the mask that `encode` writes."""
        return [voxels * voxel_ml(self.grid.affine) for voxels in count_classes(self._on_grid(labels)[1], task)]

    def encode(self, cropped: NDArray[Any], note: dict[str, Any] | None = None) -> bytes:
        """A .nii.gz on the input's own grid, with its geometry, and zero outside the box.

        `cropped` is a mask (I, J, K), written as uint8 unless it is uint16, or floats (I, J, K) or (C, I, J, K),
        written as float32 with the channels last. A mask's `note` is stored as JSON in a comment extension, beside a
        digest of the voxels.
        """
        if cropped.shape[-3:] != self.shape:
            raise ValueError(f"An array of {cropped.shape} does not fill a frame of {self.shape}.")
        shape = self.grid.stored_shape + cropped.shape[:-3]
        is_mask = cropped.dtype.kind != "f"
        if is_mask and cropped.dtype != np.uint16:
            cropped = cropped.astype(np.uint8, copy=False)
        if not is_mask and self._is_interpolated:
            planes = (plane for volume in cropped.reshape(-1, *self.shape) for plane in self._planes(volume))
            return nifti.encode_planes(planes, shape, self.grid.header)
        box, values = self._on_grid(cropped) if is_mask else (self.box, cropped)
        stored = np.zeros(shape, cropped.dtype if is_mask else np.float32, order="F")
        window = self.grid.to_ras(stored)[box]
        if values.ndim == 3:
            copy_volume(values, window)
        else:
            for channel, volume in enumerate(values):
                copy_volume(volume, window[..., channel])
        return nifti.encode(stored, self.grid.header, note)

    @property
    def _is_interpolated(self) -> bool:
        return max(self.steps) > 1

    def _on_grid(self, mask: NDArray[Any]) -> tuple[Box, NDArray[Any]]:
        """A box of the grid that holds all that is labelled, and the mask in it."""
        if not self._is_interpolated:
            return self.box, mask
        occupied = bounding_box(mask, 0) or (slice(0, 1),) * 3
        near = tuple(
            slice(max(span.start - 1, 0), min(span.stop + 1, size))
            for span, size in zip(occupied, self.shape, strict=True)
        )
        blocks = (slice(at.start + span.start, at.start + span.stop) for at, span in zip(self.box, near, strict=True))
        box = replace(self, box=tuple(blocks)).grid_box
        voxels = refined_labels(mask[near], self.steps)
        return box, voxels[*(slice(span.stop - span.start) for span in box)]

    def _planes(self, volume: NDArray[Any]) -> Iterator[NDArray[np.float32]]:
        """The file's planes in turn, interpolated from the blocks. Whole, they could take gigabytes."""
        blocks, starts = self._amid_zeros(volume)
        axes, directions = self.grid.orientation.astype(int).T
        blocks = np.asfortranarray(blocks.transpose(axes)).T
        rows, columns, slices = (
            ((np.arange(self.grid.shape[axis]) + 0.5) / self.scales[axis] - 0.5 - starts[axis])[::direction]
            for axis, direction in zip(axes, directions, strict=True)
        )
        for position in slices:
            plane = interpolated(blocks, position[None], axis=0)[0]
            yield interpolated(interpolated(plane, rows, axis=1), columns, axis=0).T

    def _amid_zeros(self, volume: NDArray[Any]) -> tuple[NDArray[np.float32], list[int]]:
        """The array with a layer of zeros on each side where the grid goes on, and the index of its first voxel."""
        layers = [
            (int(span.start > 0), int(span.stop * side < size))
            for span, side, size in zip(self.box, self.scales, self.grid.shape, strict=True)
        ]
        starts = [span.start - before for span, (before, _) in zip(self.box, layers, strict=True)]
        return np.pad(volume.astype(np.float32, copy=False), layers), starts


@dataclass(frozen=True, eq=False)
class ResampledFrame(Frame):
    """The place of scans that were resampled: along the axes of `grid`, in voxels of any size.

    `box` is counted in those voxels from the grid's corner. It reaches beyond the grid where another scan does.
    """

    sides_mm: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @property
    def scales(self) -> tuple[float, ...]:
        return tuple(np.divide(self.sides_mm, self.grid.spacing_mm).tolist())

    @property
    def grid_box(self) -> Box:
        return self.grid_box_around(tuple(slice(0, size) for size in self.shape))

    def grid_box_around(self, box: Box) -> Box:
        """The grid's voxels on which a box of the array has any influence, or else the nearest one."""
        spans = []
        for span, own, side, size in zip(box, self.box, self.scales, self.grid.shape, strict=True):
            start = min(max(math.floor((own.start + span.start - 1) * side), 0), size - 1)
            spans.append(slice(start, min(max(math.ceil((own.start + span.stop + 1) * side), start + 1), size)))
        return tuple(spans)

    @property
    def _is_interpolated(self) -> bool:
        return True

    def _on_grid(self, mask: NDArray[Any]) -> tuple[Box, NDArray[Any]]:
        box = self.grid_box_around(bounding_box(mask, 0) or (slice(0, 1),) * 3)
        present = np.unique(mask[mask != 0])
        shares = self.carried(np.equal.outer(present, mask).astype(np.float32), box)
        return box, labels_from_shares(shares, present)


def copy_volume(source: NDArray[Any], target: NDArray[Any]) -> None:
    """`target[...] = source` for 3D arrays, in strips so that a change of memory order stays in the cache."""
    read, written = (int(np.argmin(np.abs(array.strides))) for array in (source, target))
    if read == written:
        target[...] = source
        return
    source, target = (array.transpose(3 - read - written, read, written) for array in (source, target))
    for start in range(0, source.shape[2], _STRIP_VOXELS):
        strip = np.s_[..., start : start + _STRIP_VOXELS]
        for source_plane, target_plane in zip(source[strip], target[strip], strict=True):
            target_plane[...] = source_plane


def voxel_ml(affine: NDArray[Any]) -> float:
    """A voxel's volume, which is less than the product of its sides if it is sheared. Float32's noise is rounded."""
    sides_mm = np.linalg.norm(affine[:3, :3], axis=0)
    upright = round(abs(float(np.linalg.det(affine[:3, :3] / sides_mm))), 5)
    return upright * math.prod(sides_mm.round(5).tolist()) / 1000


def _times(values: Any) -> str:
    return "×".join(f"{value:.4g}" for value in values)


def farthest_apart_mm(shape: tuple[int, ...], affine: NDArray[Any], other: NDArray[Any]) -> float:
    """The largest distance between one voxel's places under two affines, which is at a corner."""
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))])
    return float(np.linalg.norm(corners @ (affine - other).T, axis=1).max())
