"""One small picture a case: three planes through the tumour, and the cube beside them.

Volumes are in RAS order. Planes are shown as radiologists read them, with the patient's right on the left.
"""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from omtseg.config.task import Task
from omtseg.report.colours import Legend, class_colours, error_colours

CUBE_LEGEND = "In the cube"
PANEL_PX = 224
# The field of view of a picture with no scan behind it is at least this wide.
MIN_FIELD_MM = 96.0

_CLASS_OPACITY, _ERROR_OPACITY = 0.35, 0.7
# The axis that each plane cuts, its name, and the directions at its left and right edges.
_PLANES = ((0, "sagittal", "A", "P"), (1, "coronal", "R", "L"), (2, "axial", "R", "L"))


def figure_name(case: str) -> str:
    """The name of a case's picture in an `OutputFolder`, where the report looks for it."""
    return f"figures/{case}.jpg"


def case_figure(
    background: NDArray[Any] | None,
    spacing_mm: Sequence[float],
    task: Task,
    predicted: NDArray[np.uint8],
    *,
    truth: NDArray[np.uint8] | None = None,
    cube: NDArray[Any] | None = None,
    cube_labels: NDArray[np.uint8] | None = None,
) -> bytes:
    """A JPEG of the sagittal, coronal and axial planes that hold the most tumour.

    `background`, `predicted` and `truth` are (I, J, K), and the last two hold class indices of `task`. With `truth`
    the colours are `error_colours` and a wrong voxel counts twice in the choice of planes; without it they are the
    classes' own. `cube` (n, n, n) adds a fourth panel, its own axial plane with the most tumour.
    """
    shape = predicted.shape
    voxels = _shown_voxels(predicted, truth)
    through = _fullest_planes(voxels, shape)
    spacing = np.asarray(spacing_mm, float)
    low: NDArray[Any] = np.zeros(3)
    high: NDArray[Any] = np.array(shape, float)
    if background is None and voxels[0].size:
        low, high = np.min(voxels, axis=1) - 4.0, np.max(voxels, axis=1) + 5.0
    field_mm = max(float(((high - low) * spacing).max()), MIN_FIELD_MM if background is None else 0.0)
    window = grey_window(background) if background is not None else (0.0, 1.0)
    pixels_mm = ((np.arange(PANEL_PX) + 0.5) / PANEL_PX - 0.5) * field_mm
    # Descending, so that the right, the front and the top of the head come first.
    samples = [(low[axis] + high[axis] - 1) / 2 - pixels_mm / spacing[axis] for axis in range(3)]

    errors = error_colours(task)
    colours, opacity = (class_colours(task), _CLASS_OPACITY) if truth is None else (errors.legend, _ERROR_OPACITY)
    if background is None:
        opacity = 1.0

    panels = []
    for axis, name, left, right in _PLANES:
        plane = (slice(None),) * axis + (through[axis],)
        across, down = (samples[other] for other in range(3) if other != axis)
        codes = predicted[plane] if truth is None else errors.codes[predicted[plane], truth[plane]]
        grey = np.zeros(codes.shape, np.uint8) if background is None else to_grey(background[plane], window)
        panel = _panel(grey, codes, across=across, down=down, colours=colours, opacity=opacity)
        panels.append(_captioned(panel, name, left, right))
    if cube is not None:
        panels.append(_cube_panel(cube, cube_labels, class_colours(task)))

    sheet = Image.new("RGB", (PANEL_PX * len(panels), PANEL_PX))
    for index, panel in enumerate(panels):
        sheet.paste(panel, (index * PANEL_PX, 0))
    encoded = io.BytesIO()
    sheet.save(encoded, "JPEG", quality=80, subsampling=0, optimize=True)
    return encoded.getvalue()


def grey_window(volume: NDArray[Any]) -> tuple[float, float]:
    """The intensities shown as black and as white, from a sparse sample of the non-zero voxels."""
    step = max(min(volume.shape) // 24, 1)
    sample = volume[::step, ::step, ::step]
    sample = sample[(sample != 0) & np.isfinite(sample)]
    if not sample.size:
        return 0.0, 1.0
    low, high = (float(value) for value in np.percentile(sample, (0.5, 99.7)))
    return (low, high) if high > low else (low - 1.0, low + 1.0)


def to_grey(plane: NDArray[Any], window: tuple[float, float]) -> NDArray[np.uint8]:
    """Grey levels. Exact zeros lie outside the brain and stay black, in z-scored scans too."""
    scaled = np.nan_to_num((plane.astype(np.float32) - window[0]) * (255 / (window[1] - window[0])))
    return np.where(plane == 0, 0, scaled.clip(0, 255)).astype(np.uint8)


def overlay(grey: NDArray[np.uint8], codes: NDArray[np.uint8], colours: Legend, opacity: float) -> Image.Image:
    """Tint the pixels of code c with the c-th colour, and outline each patch. Both arrays are (rows, columns)."""
    palette = Image.fromarray(codes)
    palette.putpalette([0, 0, 0, *(channel for colour in colours.values() for channel in colour)])
    edge = np.zeros(codes.shape, bool)
    edge[1:] |= codes[1:] > codes[:-1]
    edge[:-1] |= codes[:-1] > codes[1:]
    edge[:, 1:] |= codes[:, 1:] > codes[:, :-1]
    edge[:, :-1] |= codes[:, :-1] > codes[:, 1:]
    alpha = np.where(edge, np.uint8(255), (codes > 0) * np.uint8(255 * opacity))
    return Image.composite(palette.convert("RGB"), Image.fromarray(grey).convert("RGB"), Image.fromarray(alpha))


@functools.cache
def font(size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font, so that pictures are the same on every machine."""
    return ImageFont.load_default(size_px)


def _shown_voxels(predicted: NDArray[np.uint8], truth: NDArray[np.uint8] | None) -> tuple[NDArray[np.intp], ...]:
    """The indices of the tumour in either mask, with those where the masks differ listed twice."""
    if truth is None:
        flat = np.flatnonzero(predicted > 0)
    else:
        flat = np.concatenate([np.flatnonzero((predicted | truth) > 0), np.flatnonzero(predicted != truth)])
    return np.unravel_index(flat, predicted.shape)


def _fullest_planes(voxels: tuple[NDArray[np.intp], ...], shape: tuple[int, ...]) -> list[int]:
    return [
        int(np.bincount(indices).argmax()) if indices.size else length // 2
        for indices, length in zip(voxels, shape, strict=True)
    ]


def _panel(
    grey: NDArray[np.uint8],
    codes: NDArray[np.uint8],
    *,
    across: NDArray[Any],
    down: NDArray[Any],
    colours: Legend,
    opacity: float,
) -> Image.Image:
    """Resample a plane (columns, rows) at evenly spaced voxel coordinates, and colour it."""
    step_across, step_down = float(across[1] - across[0]), float(down[1] - down[0])
    # Pillow measures from pixel corners, and voxel coordinates from centres.
    matrix = (step_across, 0, across[0] + 0.5 - step_across / 2, 0, step_down, down[0] + 0.5 - step_down / 2)

    def resampled(plane: NDArray[np.uint8], method: Image.Resampling) -> NDArray[np.uint8]:
        return np.asarray(Image.fromarray(plane.T).transform((PANEL_PX,) * 2, Image.Transform.AFFINE, matrix, method))

    return overlay(
        resampled(grey, Image.Resampling.BILINEAR), resampled(codes, Image.Resampling.NEAREST), colours, opacity
    )


def _cube_panel(cube: NDArray[Any], labels: NDArray[np.uint8] | None, colours: Legend) -> Image.Image:
    if labels is None:
        labels = np.zeros(cube.shape, np.uint8)
    level = _fullest_planes(_shown_voxels(labels, None), labels.shape)[2]
    # A border leaves room for the captions.
    across, down = ((length - 1) / 2 - np.linspace(-0.6, 0.6, PANEL_PX) * length for length in cube.shape[:2])
    grey = to_grey(cube[:, :, level], grey_window(cube))
    panel = _panel(grey, labels[:, :, level], across=across, down=down, colours=colours, opacity=_CLASS_OPACITY)
    return _captioned(panel, "cube, axial", "R", "L")


def _captioned(panel: Image.Image, name: str, left: str, right: str) -> Image.Image:
    panel.paste((190, 190, 190), mask=_lettering(name, left, right))
    return panel


@functools.cache
def _lettering(name: str, left: str, right: str) -> Image.Image:
    stencil = Image.new("L", (PANEL_PX, PANEL_PX))
    draw = ImageDraw.Draw(stencil)
    draw.text((6, 3), name, 255, font(11))
    draw.text((6, PANEL_PX - 4), left, 255, font(11), anchor="ls")
    draw.text((PANEL_PX - 6, PANEL_PX - 4), right, 255, font(11), anchor="rs")
    return stencil
