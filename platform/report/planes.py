"""Which planes to show, so that a reader sees every piece of a mask. Volumes are (I, J, K) in RAS order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.infer.lesions import numbered_pieces
from omtseg.metrics.boxes import Box, bounding_box

SAGITTAL, CORONAL, AXIAL = range(3)
MAX_NUMBERED = 40  # pieces. Smaller ones are seen together, in one projection
MAX_FURTHER_PLANES = 6
EVEN_SLICES = 32
_MATCH_MM = 4.0  # by which resampling may move a small piece


@dataclass(frozen=True)
class Plane:
    axis: int  # that it cuts
    level: int

    @property
    def index(self) -> tuple[slice | int, ...]:
        return (slice(None),) * self.axis + (self.level,)


@dataclass(frozen=True, eq=False)
class Pieces:
    """The connected pieces of a mask, as a list of their N voxels."""

    shape: tuple[int, ...]
    count: int
    voxels: NDArray[np.intp]  # (3, N)
    numbers: NDArray[np.int32]  # (N,), from 1 by falling size
    weights: NDArray[np.intp]  # (N,), how much each voxel counts in the choice of a plane

    @classmethod
    def of(cls, predicted: NDArray[np.uint8], truth: NDArray[np.uint8] | None = None) -> Self:
        """With `truth` they are those of both masks together, and a wrong voxel counts twice."""
        either = predicted if truth is None else predicted | truth
        box = bounding_box(either) or (slice(0, 1),) * 3
        numbered, count = numbered_pieces(np.ascontiguousarray(either[box]))
        within = np.unravel_index(np.flatnonzero(numbered > 0), numbered.shape)
        voxels = np.array([indices + span.start for indices, span in zip(within, box, strict=True)])
        wrong = np.zeros(len(within[0]), bool) if truth is None else predicted[*voxels] != truth[*voxels]
        return cls(predicted.shape, count, voxels, numbers=numbered[within], weights=1 + wrong)

    def areas(self, axis: int) -> NDArray[np.float64]:
        """(P, levels): the weight of each numbered piece in each plane across `axis`."""
        rows, levels = min(self.count, MAX_NUMBERED), self.shape[axis]
        cells = (np.minimum(self.numbers, rows + 1) - 1) * levels + self.voxels[axis]
        return np.bincount(cells, self.weights, (rows + 1) * levels).reshape(-1, levels)[:rows]

    def matched(self, centres: NDArray[np.float64], spacing_mm: Sequence[float]) -> dict[int, int]:
        """The lesion, counted from 1, that each numbered piece is, given the lesions' centroids (L, 3) in voxels.

        A mask that was measured on another grid may have its pieces in another order, or have more or fewer.
        """
        count = min(self.count, MAX_NUMBERED)
        sizes, *sums = (np.bincount(self.numbers, of, count + 1)[1 : count + 1] for of in (None, *self.voxels))
        lesions: dict[int, int] = {}
        for piece, (size, total) in enumerate(zip(sizes, np.transpose(sums), strict=True), 1):
            apart_mm = np.linalg.norm((centres - total / size) * spacing_mm, axis=1)
            apart_mm[[lesion - 1 for lesion in lesions.values()]] = np.inf
            if apart_mm.min(initial=np.inf) < _MATCH_MM + np.cbrt(size * math.prod(spacing_mm)) / 2:
                lesions[piece] = int(apart_mm.argmin()) + 1
        return lesions

    def boxes(self, chosen: NDArray[np.bool_], axis: int) -> dict[int, Box]:
        """The box of each numbered piece among the `chosen` voxels (N,), seen along `axis`."""
        indices, others = np.flatnonzero(chosen), [other for other in range(3) if other != axis]
        flat = np.zeros(np.take(self.shape, others), np.int32)
        flat[*(self.voxels[other][indices] for other in others)] = self.numbers[indices]
        return {number: box for number, box in enumerate(ndimage.find_objects(flat, MAX_NUMBERED), 1) if box}


@dataclass(frozen=True, eq=False)
class Tour:
    planes: list[Plane]  # axial, coronal and sagittal through the largest piece, and then axial through others
    unseen: NDArray[np.bool_]  # (N,): the voxels of the pieces that `planes` do not show
    slices: list[int]  # axial levels, rising, that span the volume and cross every numbered piece

    @classmethod
    def of(cls, pieces: Pieces) -> Self:
        """A plane shows a piece if it holds at least half of the piece's largest section in that direction."""
        areas = [pieces.areas(axis) for axis in range(3)]
        shows = [2 * area >= area.max(axis=1, keepdims=True) for area in areas]
        planes = [
            Plane(axis, int(areas[axis][0].argmax()) if pieces.count else pieces.shape[axis] // 2)
            for axis in (AXIAL, CORONAL, SAGITTAL)
        ]

        def levels_for(waiting: NDArray[np.bool_]) -> list[int]:
            """Each shows the largest piece that is still waiting, and as many of the others as it can."""
            levels = []
            while waiting.any():
                piece = int(waiting.argmax())
                merit = shows[AXIAL][waiting].sum(axis=0) + areas[AXIAL][piece] / areas[AXIAL][piece].max()
                levels.append(int((merit * shows[AXIAL][piece]).argmax()))
                waiting = waiting & ~shows[AXIAL][:, levels[-1]]
            return levels

        def seen() -> NDArray[np.bool_]:
            return np.array([shows[plane.axis][:, plane.level] for plane in planes]).any(axis=0)

        planes += [Plane(AXIAL, level) for level in levels_for(~seen())[:MAX_FURTHER_PLANES]]
        step = math.ceil(pieces.shape[AXIAL] / EVEN_SLICES)
        even = list(range(planes[0].level % step, pieces.shape[AXIAL], step))
        slices = sorted(even + levels_for(~areas[AXIAL][:, even].any(axis=1)))
        return cls(planes, unseen=~np.append(seen(), False).take(pieces.numbers - 1, mode="clip"), slices=slices)
