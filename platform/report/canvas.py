"""Square panels of a volume's planes, all to one scale, and the views that they make.

Volumes are in RAS order. Planes are shown as radiologists read them, with the patient's right on the left.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from omtseg.metrics.boxes import Box
from omtseg.report.drawing import BLACK, WHITE, font, tinted
from omtseg.report.picture_file import View, as_text

# Scans keep their own resolution within these bounds, and the browser enlarges them.
MIN_PANEL_PX, MAX_PANEL_PX = 128, 208
# A layer over the scans is this many times finer, so that its lines hide little.
FINER = 2
_RINGED_RADIUS_PX = 14  # a piece that is smaller than this on the layer is easy to overlook
_NUMBER_PX, _CORNERS = 16, np.array([(1, -1), (-1, -1), (1, 1), (-1, 1)])
_CAPTION_PX, _SHEET_PANELS = 22, 4
PLANE_NAMES, _SIDES = ("sagittal", "coronal", "axial"), ("AP", "RL", "RL")


@dataclass(frozen=True, eq=False)
class Drawn:
    """A `View` before it is compressed."""

    caption: str
    axis: int
    panels: dict[str, Image.Image]  # grey, by name
    layer: Image.Image | None  # a `tint` that lies over each of them
    kind: Literal["plane", "cube", "registration"] = "plane"

    @property
    def side_px(self) -> int:
        return next(iter(self.panels.values())).width

    def encoded(self, quality: int) -> View:
        side_px = self.side_px
        scans = Image.new("L", (len(self.panels) * side_px, side_px))
        for index, panel in enumerate(self.panels.values()):
            scans.paste(panel, (index * side_px, 0))
        return View(
            kind=self.kind,
            caption=self.caption,
            names=list(self.panels),
            sides=_SIDES[self.axis],
            size_px=scans.size,
            scans=as_text(_saved(scans, "JPEG", quality=quality, optimize=True)),
            overlay=as_text(_saved(self.layer, "PNG", compress_level=4)) if self.layer else "",
        )


@dataclass(frozen=True, eq=False)
class Canvas:
    """A volume of `shape` lies in the middle of a panel, and takes `extent_px` along its three axes."""

    shape: tuple[int, ...]
    extent_px: tuple[int, ...]
    side_px: int

    @classmethod
    def of(cls, shape: tuple[int, ...], spacing_mm: Sequence[float], *, min_field_mm: float = 0.0) -> Self:
        extent_mm = np.multiply(shape, spacing_mm)
        field_mm = max(float(extent_mm.max()), min_field_mm)
        side_px = int(np.clip(round(field_mm / min(spacing_mm)), MIN_PANEL_PX, MAX_PANEL_PX))
        extent_px = tuple(max(round(length_mm * side_px / field_mm), 1) for length_mm in extent_mm.tolist())
        return cls(shape, extent_px, side_px)

    def grey(self, values: NDArray[np.uint8], axis: int) -> Image.Image:
        """The panel of a plane that cuts `axis`, given with its other two axes in their order."""
        return self._placed(values, axis, 1, Image.Resampling.BICUBIC)

    def codes(self, values: NDArray[np.uint8], axis: int) -> NDArray[np.uint8]:
        """Like `grey` for labels, as (rows, columns) of a layer."""
        return np.asarray(self._placed(values, axis, FINER, Image.Resampling.NEAREST))

    def mark(self, layer: Image.Image, pieces: Mapping[int, Box], axis: int, numbers: Mapping[int, int]) -> None:
        """Ring the small ones of `pieces`, each given by its box in the plane, and write their `numbers`."""
        draw, others = ImageDraw.Draw(layer), [other for other in range(3) if other != axis]
        extent_px, shape = np.take(self.extent_px, others), np.take(self.shape, others)
        taken: list[NDArray[np.float64]] = []
        for piece, box in pieces.items():
            shares = 1 - np.array([[span.stop for span in box], [span.start for span in box]]) / shape
            low, high = FINER * ((self.side_px - extent_px) // 2 + shares * extent_px)
            centre, reach = (low + high) / 2, (high - low) / 2
            if (radius_px := float(np.linalg.norm(reach))) < _RINGED_RADIUS_PX:
                draw.circle(centre.tolist(), radius_px + 6, outline=WHITE)
                reach = np.full(2, radius_px + 6)
            if number := numbers.get(piece):
                # Beside the first corner of the piece at which it covers no other number.
                places = (centre + (0.9 * reach + _NUMBER_PX / 2) * signs for signs in _CORNERS)
                places_px = [np.clip(place, _NUMBER_PX / 2, layer.width - _NUMBER_PX / 2).round() for place in places]
                free = (place for place in places_px if all(abs(place - other).max() > _NUMBER_PX for other in taken))
                taken.append(next(free, places_px[0]))
                draw.rectangle(draw.textbbox(taken[-1].tolist(), str(number), font(14), "mm", stroke_width=1), BLACK)
                draw.text(taken[-1].tolist(), str(number), WHITE, font(14), "mm")

    def _placed(self, values: NDArray[np.uint8], axis: int, scale: int, method: Image.Resampling) -> Image.Image:
        width_px, height_px = (length for other, length in enumerate(self.extent_px) if other != axis)
        # Descending, so that the right, the front and the top of the head come first.
        image = Image.fromarray(values[::-1, ::-1].T).resize((scale * width_px, scale * height_px), method)
        panel = Image.new("L", (scale * self.side_px,) * 2)
        panel.paste(image, (scale * ((self.side_px - width_px) // 2), scale * ((self.side_px - height_px) // 2)))
        return panel


def sheet_of(views: Sequence[Drawn]) -> bytes:
    """One JPEG of the views with their layers on, in rows of four panels."""
    side_px = FINER * views[0].side_px
    cells: list[tuple[int, str, Drawn]] = []
    for view in views:
        place = cells[-1][0] + 1 if cells else 0
        if place % _SHEET_PANELS + len(view.panels) > _SHEET_PANELS:
            place += -place % _SHEET_PANELS
        cells += [(place + index, name, view) for index, name in enumerate(view.panels)]
    rows, row_px = cells[-1][0] // _SHEET_PANELS + 1, side_px + _CAPTION_PX
    sheet = Image.new("RGB", (min(len(cells), _SHEET_PANELS) * side_px, rows * row_px))
    draw, ink = ImageDraw.Draw(sheet), (200, 200, 200)
    for place, name, view in cells:
        left, top = place % _SHEET_PANELS * side_px, place // _SHEET_PANELS * row_px
        grey = view.panels[name].resize((side_px, side_px), Image.Resampling.BILINEAR)
        panel = tinted(grey, view.layer.resize(grey.size)) if view.layer else grey
        sheet.paste(panel, (left, top + _CAPTION_PX))
        caption = [view.caption] * (name == next(iter(view.panels)))
        draw.text((left + 6, top + 4), ", ".join(filter(None, [name, *caption])), ink, font(13))
        draw.text((left + 6, top + row_px - 4), _SIDES[view.axis][0], ink, font(13), "ls")
    return _saved(sheet, "JPEG", quality=80)


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    return encoded.getvalue()
