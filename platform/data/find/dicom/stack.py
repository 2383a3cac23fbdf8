"""Whether a series' slices make one evenly spaced volume. Readers that stack them regardless give a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omtseg.data.find.dicom.headers import Slice
from omtseg.data.images.nifti import MAX_VOXELS

LEAST_SLICES = 3  # with fewer, nothing shows whether some are missing
_SAME_PLACE_MM = 0.02
_SAME_DIRECTION = 0.002  # between direction cosines, which are rounded in the files
_UNEVEN = 0.1  # of the distance between slices
_DRIFT = 0.25  # of that distance, from where even spacing would put a slice
_SHEAR = 0.01  # sideways, for each mm along the stack


@dataclass(frozen=True)
class Stack:
    files: tuple[str, ...]  # in the order of the slices, if they make a volume
    shape: tuple[int, int, int]  # columns, rows and slices
    spacing_mm: tuple[float, float, float] | None = None
    plane: str = ""  # axial, coronal or sagittal, whichever is nearest
    orientations: int = 1
    volumes: int = 1
    fault: str | None = None  # what keeps it from being a volume, to follow "series 5"

    @property
    def least_extent_mm(self) -> float:
        return min(np.multiply(self.shape, self.spacing_mm or 0))  # type: ignore[no-any-return]


def stack_of(slices: Sequence[Slice]) -> Stack:
    files, first = tuple(dict.fromkeys(one.file for one in slices)), slices[0]
    shape = (first.size[1], first.size[0], len(slices))
    if any((len(one.position), len(one.orientation), len(one.pixel_mm)) != (3, 6, 2) for one in slices):
        return Stack(files, shape, fault="does not state the position, direction and pixel size of every slice")
    if (orientations := _count_different([one.orientation for one in slices], _SAME_DIRECTION)) > 1:
        return Stack(files, shape, orientations=orientations, fault=f"has slices in {orientations} mixed orientations")
    if _count_different([(*one.size, *one.pixel_mm) for one in slices], 0.001) > 1:
        return Stack(files, shape, fault="has slices of different sizes")
    normal = np.cross(first.orientation[:3], first.orientation[3:])
    if abs(np.linalg.norm(normal) - 1) > 0.01 or min(*first.pixel_mm, *first.size) <= 0:
        return Stack(files, shape, fault="states an impossible direction or pixel size")
    positions = np.array([one.position for one in slices])
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    gaps = np.diff(positions @ normal)
    places = 1 + np.count_nonzero(gaps > _SAME_PLACE_MM)
    if places < len(slices):
        volumes = -(-len(slices) // int(places))
        return Stack(files, shape, volumes=volumes, fault=f"is 4D, with up to {volumes} images at one position")
    if places < LEAST_SLICES:
        return Stack(files, shape, fault="is a single slice" if places == 1 else f"has only {places} slices")
    return Stack(
        tuple(dict.fromkeys(slices[index].file for index in order)),
        shape,
        spacing_mm=(first.pixel_mm[1], first.pixel_mm[0], float(np.median(gaps))),
        plane=("sagittal", "coronal", "axial")[np.abs(normal).argmax()],
        fault=_uneven(gaps) or _sheared(positions, normal) or _too_large(shape),
    )


def _count_different(rows: list[tuple[float, ...]], tolerance: float) -> int:
    left, count = np.array(list(dict.fromkeys(rows))), 0
    while len(left):
        left, count = left[np.abs(left - left[0]).max(axis=1) > tolerance], count + 1
    return count


def _uneven(gaps_mm: NDArray[np.float64]) -> str | None:
    steps = gaps_mm / gaps_mm.min()
    drift = np.abs(np.cumsum(gaps_mm / gaps_mm.mean() - 1)).max()
    if steps.max() < 1 + _UNEVEN and drift < _DRIFT:
        return None
    usual_mm = np.median(gaps_mm[steps < 1.5]) if steps.max() >= 1.5 else gaps_mm.min()
    steps = gaps_mm / usual_mm
    spread = f"its slices are {usual_mm:.3g} mm apart, but {gaps_mm.max():.3g} mm after slice {gaps_mm.argmax() + 1}"
    if steps.max() > 1.5 and np.abs(steps - steps.round()).max() < _UNEVEN:
        return f"has {int((steps.round() - 1).sum())} missing slice(s): {spread}"
    return f"has missing or unevenly spaced slices: {spread}"


def _sheared(positions: NDArray[np.float64], normal: NDArray[np.float64]) -> str | None:
    offsets = positions - positions[0]
    along = offsets @ normal
    sideways_mm = np.linalg.norm(offsets - np.outer(along, normal), axis=1).max()
    if sideways_mm > max(_SHEAR * along[-1], 0.1):
        return f"has slices that are shifted sideways, by up to {sideways_mm:.3g} mm"
    return None


def _too_large(shape: tuple[int, int, int]) -> str | None:
    return f"is over the limit of {MAX_VOXELS:,} voxels" if shape[0] * shape[1] * shape[2] > MAX_VOXELS else None
