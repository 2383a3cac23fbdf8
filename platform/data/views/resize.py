"""A bounding box scaled to the cube: the brain's in phase I, and one around Net0's tumour in phase II."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import CubeView

CONTEXT_MM = 10.0  # beyond `omt.dilation`: whatever lies outside the box is lost, which OMT never risks


@dataclass(frozen=True)
class ResizeSettings:
    size: int
    dilation_mm: float


class ResizeView(CubeView):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.own = ResizeSettings(size=settings.omt.size, dilation_mm=settings.omt.dilation)

    @property
    def side(self) -> int:
        return self.own.size

    def identity(self, focused: bool) -> Any:
        return (self.side, self.own.dilation_mm if focused else None)

    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> AffineMap:
        if tumour is None or not tumour.any():
            return AffineMap.around(scan.support, scan.spacing_mm, rotation, size=self.side)
        margin_mm = self.own.dilation_mm + CONTEXT_MM
        return AffineMap.around(tumour, scan.spacing_mm, rotation, size=self.side, margin_mm=margin_mm)
