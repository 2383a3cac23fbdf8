"""A captioned picture of one brain beside its cube."""

import io
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import interpolate, ndimage

from omtseg.config.task import LabelClass, Task
from omtseg.report.colours import Legend, class_colours
from omtseg.report.drawing import font, grey_window, tint, tinted, to_grey

_PANEL_PX = 560
_MARGIN_PX = 44
_GAP_PX = 120
_TOP_PX = 92
_SIZE_PX = (2 * _PANEL_PX + 2 * _MARGIN_PX + _GAP_PX, _TOP_PX + _PANEL_PX + 104)
_CELLS = 16
# Pillow draws jagged lines, so they are drawn this many times larger and then reduced.
_OVERSAMPLING = 3
_INK, _FAINT_INK = (238, 240, 244), (156, 163, 175)
_GRID_ON_SCAN, _GRID_ON_TUMOUR = (140, 205, 255), (16, 70, 160)


def cube_picture(
    background: NDArray[Any],
    spacing_mm: Sequence[float],
    cube: NDArray[Any],
    cube_to_voxel: NDArray[Any],
    *,
    task: Task | None = None,
    labels: NDArray[np.uint8] | None = None,
    cube_labels: NDArray[np.uint8] | None = None,
) -> bytes:
    """A PNG of one axial plane of the cube, and of the same tissue where it lies in the brain, under one grid.

    `background` and `labels` are (I, J, K) in RAS order, zero outside the brain; `cube` and `cube_labels` are
    (n, n, n); `cube_to_voxel` is (3, n, n, n). The plane is the one with the most tumour. In the brain it is a curved
    sheet, and the left panel is that sheet seen from below, so that both panels show the same tissue. The labels are
    class indices of `task`.
    """
    colours = class_colours(task) if task else {}
    size = cube.shape[2]
    level = size // 2
    if cube_labels is not None and cube_labels.any():
        level = int(np.count_nonzero(cube_labels, axis=(0, 1)).argmax())
    sheet = np.asarray(cube_to_voxel[:, :, :, level], float)
    flat = np.indices(sheet.shape[1:], float)

    brain_panel, brain_px = _brain_panel(background, labels, np.asarray(spacing_mm, float), sheet, colours=colours)
    cube_px = (1 - flat / (size - 1)) * (_PANEL_PX - 1)
    rows, columns = (1 - np.indices((_PANEL_PX, _PANEL_PX)) / (_PANEL_PX - 1)) * (size - 1)
    cube_panel = _sampled(cube, cube_labels, np.stack([columns, rows, np.full_like(rows, level)]), colours)

    picture = Image.new("RGB", _SIZE_PX)
    right_px = _MARGIN_PX + _PANEL_PX + _GAP_PX
    picture.paste(_with_grid(brain_panel, brain_px), (_MARGIN_PX, _TOP_PX))
    picture.paste(_with_grid(cube_panel, cube_px), (right_px, _TOP_PX))

    draw = ImageDraw.Draw(picture)
    brain_voxels = int(np.count_nonzero(background))
    brain_line = f"{brain_voxels * np.prod(spacing_mm) / 1000:,.0f} mL in {brain_voxels:,} voxels"
    cube_line = f"{size} x {size} x {size} points"
    has_tumour = labels is not None and cube_labels is not None and bool(labels.any())
    if labels is not None and cube_labels is not None and has_tumour:
        before, after = (
            np.count_nonzero(labels) / max(brain_voxels, 1),
            np.count_nonzero(cube_labels) / cube_labels.size,
        )
        brain_line += f"; the tumour is {before:.1%} of it"
        cube_line = (
            f"{size} x {size} x {size} points; the tumour is {after:.1%} of them, {after / before:.1f} times its share"
        )
    for left_px, title, line in ((_MARGIN_PX, "The brain", brain_line), (right_px, "Its cube", cube_line)):
        draw.text((left_px, 22), title, _INK, font(27))
        draw.text((left_px, 58), line, _FAINT_INK, font(17))
    _draw_arrow(draw, right_px - _GAP_PX // 2, _TOP_PX + _PANEL_PX // 2)
    _draw_caption(draw, task.classes if task and has_tumour else ())

    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return encoded.getvalue()


def _brain_panel(
    background: NDArray[Any],
    labels: NDArray[np.uint8] | None,
    spacing_mm: NDArray[Any],
    sheet: NDArray[Any],
    *,
    colours: Legend,
) -> tuple[Image.Image, NDArray[Any]]:
    """The brain on `sheet` (3, n, n), and the (column, row) pixel of each of the sheet's points."""
    low, high = sheet[:2].min(axis=(1, 2)), sheet[:2].max(axis=(1, 2))
    centre = ((low + high) / 2)[:, None, None]
    voxels_per_px = (1.02 * ((high - low) * spacing_mm[:2]).max() / _PANEL_PX / spacing_mm[:2])[:, None, None]
    middle_px = (_PANEL_PX - 1) / 2
    i, j = centre - (np.indices((_PANEL_PX, _PANEL_PX))[::-1] - middle_px) * voxels_per_px
    # Beyond the sheet the height is far below the volume, where samples are black.
    k = interpolate.griddata(sheet[:2].reshape(2, -1).T, sheet[2].ravel(), (i, j), fill_value=-10.0)
    return _sampled(background, labels, np.stack([i, j, k]), colours), middle_px - (sheet[:2] - centre) / voxels_per_px


def _sampled(
    volume: NDArray[Any], labels: NDArray[np.uint8] | None, points: NDArray[Any], colours: Legend
) -> Image.Image:
    """The volume at `points` (3, rows, columns), with smooth outlines of the classes."""

    def sample(values: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(ndimage.map_coordinates(values, points, np.float32, order=1, mode="grid-constant"))

    codes = np.zeros(points.shape[1:], np.uint8)
    if labels is not None and colours:
        shares = np.stack([sample((labels == index).view(np.uint8)) for index in range(1, len(colours) + 1)])
        codes[...] = np.where(shares.sum(axis=0) > 0.5, shares.argmax(axis=0) + 1, 0)
    grey = to_grey(sample(np.asarray(volume, np.float32)), grey_window(volume))
    return tinted(Image.fromarray(grey), tint(codes, colours, 0.42))


def _with_grid(panel: Image.Image, points_px: NDArray[Any]) -> Image.Image:
    """Draw evenly spaced rows and columns of the lattice `points_px` (2, n, n)."""
    stencil = Image.new("L", (_PANEL_PX * _OVERSAMPLING,) * 2)
    draw = ImageDraw.Draw(stencil)
    size = points_px.shape[1]
    along = np.arange(size, dtype=float)
    for position in np.linspace(0, size - 1, _CELLS + 1):
        fixed = np.full(size, position)
        for line in ((fixed, along), (along, fixed)):
            path = np.stack([ndimage.map_coordinates(axis, line, order=1, mode="nearest") for axis in points_px], 1)
            draw.line(((path + 0.5) * _OVERSAMPLING).ravel().tolist(), 170, _OVERSAMPLING + 1, "curve")
    coloured = panel.convert("HSV").getchannel("S").point(lambda saturation: 255 * (saturation > 0))
    ink = Image.new("RGB", panel.size, _GRID_ON_SCAN)
    ink.paste(_GRID_ON_TUMOUR, mask=coloured)
    panel.paste(ink, mask=stencil.reduce(_OVERSAMPLING))
    return panel


def _draw_arrow(draw: ImageDraw.ImageDraw, x: int, y: int) -> None:
    draw.line((x - 38, y, x + 26, y), _INK, 3)
    draw.polygon((x + 40, y, x + 22, y - 9, x + 22, y + 9), _INK)
    draw.text((x, y - 18), "optimal", _FAINT_INK, font(16), anchor="ms")
    draw.text((x, y + 30), "transport", _FAINT_INK, font(16), anchor="ms")


def _draw_caption(draw: ImageDraw.ImageDraw, classes: Sequence[LabelClass]) -> None:
    top = _TOP_PX + _PANEL_PX + 22
    caption = (
        "One plane of the cube, and the curved sheet of brain that it holds. Small cells in the brain are magnified."
    )
    draw.text((_MARGIN_PX, top), caption, _INK, font(18))
    left = float(_MARGIN_PX)
    for kind in classes:
        name = _drawable_name(kind)
        draw.rounded_rectangle((left, top + 38, left + 16, top + 54), 3, kind.colour)
        draw.text((left + 24, top + 36), name, _FAINT_INK, font(17))
        left += draw.textlength(name, font(17)) + 52


def _drawable_name(kind: LabelClass) -> str:
    """Pillow's own font has only ASCII, so accents are dropped, and a name in another script becomes its value."""
    plain = "".join(char for char in unicodedata.normalize("NFKD", kind.name) if not unicodedata.combining(char))
    return plain if plain.isascii() else f"label {kind.values[0]}"
