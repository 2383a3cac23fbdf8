"""One picture a case: planes through every piece of its mask, and slices to scroll through."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from omtseg.config.sequences import sequence_order
from omtseg.config.task import Task
from omtseg.data.case import Case
from omtseg.metrics.boxes import Box, bounding_box
from omtseg.report.canvas import PLANE_NAMES, Canvas, Drawn, sheet_of
from omtseg.report.colours import Legend, class_colours, error_colours
from omtseg.report.drawing import grey_window, tint, to_grey
from omtseg.report.picture_file import Picture, encode
from omtseg.report.planes import AXIAL, MAX_NUMBERED, Pieces, Plane, Tour
from omtseg.report.registration import Registration

CUBE_LEGEND = "In the cube"
# The field of view of a picture with no scan behind it is at least this wide.
MIN_FIELD_MM = 96.0

_CLASS_OPACITY, _ERROR_OPACITY = 0.3, 0.6
_PLANE_QUALITY, _SLICE_QUALITY = 85, 75
_MOST_CLASS_PLANES = 3
_MOST_NAMED = 6  # lesions in a caption


def figure_name(case: str) -> str:
    """The name of a case's picture in an `OutputFolder`, where the report looks for it."""
    return f"figures/{case}.jpg"


def pictured_sequences(sequences: Iterable[str]) -> list[str]:
    """The two that a picture shows: FLAIR and T1CE, or else T2 and T1 in their places, or else any others.

    Example:
        >>> pictured_sequences(["t1", "t1ce", "t2"]), pictured_sequences(["dwi", "adc", "t1"])
        (['t2', 't1ce'], ['t1', 'adc'])
    """
    names = sorted(sequences, key=sequence_order)
    best = [name for pair in (("flair", "t2"), ("t1ce", "t1")) for name in [n for n in pair if n in names][:1]]
    return list(dict.fromkeys(best + names))[:2]


def lesion_centres(rows: Sequence[Mapping[str, Any]], affine: NDArray[np.float64]) -> NDArray[np.float64]:
    """The centroids (L, 3) in a case's rows of lesions.csv, as voxel coordinates on the grid of `affine`."""
    centres_mm = np.array([[row["x_mm"], row["y_mm"], row["z_mm"]] for row in rows], float).reshape(-1, 3)
    return np.asarray(apply_affine(np.linalg.inv(affine), centres_mm), np.float64)


def on_grid_of(case: Case, labels: NDArray[np.uint8], affine: NDArray[np.float64]) -> NDArray[np.uint8]:
    """A mask that lies on the grid of `affine`, at the case's own voxels, so that it can be drawn on the scans."""
    to_mask = np.linalg.solve(affine, case.frame.affine)
    return np.asarray(
        ndimage.affine_transform(labels, to_mask, output_shape=case.brain.shape, order=0, mode="grid-constant")
    )


def case_figure(
    scans: Mapping[str, NDArray[Any]],
    spacing_mm: Sequence[float],
    task: Task,
    predicted: NDArray[np.uint8],
    *,
    truth: NDArray[np.uint8] | None = None,
    cube: NDArray[Any] | None = None,
    cube_labels: NDArray[np.uint8] | None = None,
    registration: Registration | None = None,
    centres: NDArray[np.float64] | None = None,
) -> bytes:
    """The file of `picture_file.py`, which shows every piece of the mask on the `pictured_sequences` of `scans`.

    Each scan, `predicted` and `truth` are (I, J, K) in RAS order, and the last two hold class indices of `task`. With
    `truth` the colours are `error_colours`, and without it the classes' own. With no scan, the mask is drawn on black.
    `cube` (n, n, n) adds its axial plane with the most tumour. Pieces are numbered by falling size, as lesions.csv
    does. Where that was measured on another grid, they take their numbers from its `lesion_centres`.
    """
    if not scans and (box := bounding_box(predicted if truth is None else predicted | truth, margin=4)):
        predicted, truth = predicted[box], None if truth is None else truth[box]
    canvas = Canvas.of(predicted.shape, spacing_mm, min_field_mm=0.0 if scans else MIN_FIELD_MM)
    pieces = Pieces.of(predicted, truth)
    lesions = {piece: piece for piece in range(1, MAX_NUMBERED + 1)} if truth is None else {}
    if centres is not None and scans and truth is None:
        lesions = pieces.matched(centres, spacing_mm)
    shown = {name: scans[name] for name in pictured_sequences(scans)}
    painter = _Painter(shown, canvas, task, predicted=predicted, truth=truth, pieces=pieces, lesions=lesions)
    tour = Tour.of(pieces)

    views = [painter.plane(plane, PLANE_NAMES[plane.axis]) for plane in tour.planes]
    if truth is None:
        views += painter.planes_of_unseen_classes(tour.planes)
    if tour.unseen.any():
        views.append(painter.projection(tour.unseen))
    legends = {"": _used(painter.colours, painter.codes(tuple(pieces.voxels)))}
    if cube is not None:
        labels = np.zeros(cube.shape, np.uint8) if cube_labels is None else cube_labels
        views.append(_cube_view(cube, labels, class_colours(task)))
        if truth is not None and labels.any():
            legends[CUBE_LEGEND] = _used(class_colours(task), labels[labels > 0])
    if registration:
        views += registration.views(scans, canvas)
        legends["Preparation"] = registration.legend

    slices = (
        painter.plane(Plane(AXIAL, level), f"axial, slice {index} of {len(tour.slices)}")
        for index, level in enumerate(tour.slices, 1)
    )
    picture = Picture(
        views=[view.encoded(_PLANE_QUALITY) for view in views],
        legends=legends,
        slices=[view.encoded(_SLICE_QUALITY) for view in slices],
        start=tour.slices.index(tour.planes[0].level),
    )
    return encode(sheet_of(views), picture)


@dataclass(frozen=True, eq=False)
class _Painter:
    scans: dict[str, NDArray[Any]]
    canvas: Canvas
    task: Task
    predicted: NDArray[np.uint8]
    truth: NDArray[np.uint8] | None
    pieces: Pieces
    lesions: dict[int, int]  # the number that is written beside each piece, if any

    @cached_property
    def colours(self) -> Legend:
        return class_colours(self.task) if self.truth is None else error_colours(self.task).legend

    @cached_property
    def _error_codes(self) -> NDArray[np.uint8]:
        return error_colours(self.task).codes

    @cached_property
    def _windows(self) -> dict[str, tuple[float, float]]:
        return {name: grey_window(scan) for name, scan in self.scans.items()}

    def codes(self, where: tuple[Any, ...]) -> NDArray[np.uint8]:
        """The entry of `colours`, counted from 1, of the voxels at an index."""
        predicted: NDArray[np.uint8] = self.predicted[where]
        return predicted if self.truth is None else self._error_codes[predicted, self.truth[where]]

    def plane(self, plane: Plane, caption: str) -> Drawn:
        codes = self.codes(plane.index)
        greys = {name.upper(): to_grey(scan[plane.index], self._windows[name]) for name, scan in self.scans.items()}
        marked = {}
        if self.pieces.count > 1 and codes.any():
            marked = self.pieces.boxes(self.pieces.voxels[plane.axis] == plane.level, plane.axis)
        if numbers := sorted(self.lesions[piece] for piece in marked if piece in self.lesions):
            named = ", ".join(map(str, numbers[:_MOST_NAMED])) + " and more" * (len(numbers) > _MOST_NAMED)
            caption += f": lesion{'s' * (len(numbers) > 1)} {named}"
        marked.pop(1, None)  # the largest piece needs no pointing out
        return self._drawn(caption, plane.axis, greys, codes, marked)

    def planes_of_unseen_classes(self, planes: list[Plane]) -> list[Drawn]:
        """A small enhancing focus in a large tumour may lie in none of the `planes`, and yet matter most."""
        voxels = self.pieces.voxels
        classes = self.predicted[*voxels]
        in_planes = np.any([voxels[plane.axis] == plane.level for plane in planes], axis=0)
        drawn: list[Drawn] = []
        while len(drawn) < _MOST_CLASS_PLANES and (unseen := np.setdiff1d(classes, classes[in_planes])).size:
            index = unseen[-1]  # the last classes are the innermost, and their planes often show the others too
            plane = Plane(AXIAL, int(np.bincount(voxels[AXIAL][classes == index]).argmax()))
            in_planes |= voxels[AXIAL] == plane.level
            drawn.append(self.plane(plane, f"axial, with the most {self.task.class_names[index - 1]}"))
        return drawn

    def projection(self, chosen: NDArray[np.bool_]) -> Drawn:
        """The `chosen` voxels of `pieces`, seen from below in the brain's silhouette."""
        voxels, codes = self.pieces.voxels[:, chosen], np.zeros(self.predicted.shape[:2], np.uint8)
        codes[*voxels[:2]] = self.codes(tuple(voxels))
        scan = next(iter(self.scans.values()), None)
        greys = {} if scan is None else {"": (scan[:, :, ::4] != 0).any(axis=2) * np.uint8(60)}
        count = np.unique(self.pieces.numbers[chosen]).size
        caption = f"{count:,} smaller piece{'s' * (count > 1)}, at any height"
        return self._drawn(caption, AXIAL, greys, codes, self.pieces.boxes(chosen, AXIAL))

    def _drawn(
        self,
        caption: str,
        axis: int,
        greys: dict[str, NDArray[np.uint8]],
        codes: NDArray[np.uint8],
        marked: Mapping[int, Box],
    ) -> Drawn:
        panels = {name: self.canvas.grey(grey, axis) for name, grey in (greys or {"": np.zeros_like(codes)}).items()}
        layer: Image.Image | None = None
        if codes.any():
            opacity = _CLASS_OPACITY if self.truth is None else _ERROR_OPACITY
            layer = tint(self.canvas.codes(codes, axis), self.colours, opacity if self.scans else 1.0)
            if marked:
                self.canvas.mark(layer, marked, axis, self.lesions)
        return Drawn(caption, axis, panels, layer)


def _used(colours: Legend, codes: NDArray[np.uint8]) -> Legend:
    voxels = np.bincount(codes.ravel(), minlength=len(colours) + 1)[1:]
    return {name: colour for (name, colour), count in zip(colours.items(), voxels, strict=True) if count}


def _cube_view(cube: NDArray[Any], labels: NDArray[np.uint8], colours: Legend) -> Drawn:
    level = (
        int(np.bincount(np.flatnonzero(labels > 0) % labels.shape[AXIAL]).argmax())
        if labels.any()
        else cube.shape[AXIAL] // 2
    )
    # A border leaves room for the lettering.
    canvas = Canvas.of(cube.shape, (1, 1, 1), min_field_mm=1.2 * max(cube.shape))
    panel = canvas.grey(to_grey(cube[:, :, level], grey_window(cube)), AXIAL)
    layer = tint(canvas.codes(labels[:, :, level], AXIAL), colours, _CLASS_OPACITY)
    return Drawn("the cube, as the network saw it", AXIAL, {"": panel}, layer, kind="cube")
