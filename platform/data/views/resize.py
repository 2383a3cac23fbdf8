"""A bounding box scaled to the cube: the brain's in phase I, and one around Net0's tumour in phase II."""

from typing import Any

from torch import Tensor

from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import View

CONTEXT_MM = 10.0  # beyond `omt.dilation`: whatever lies outside the box is lost, which OMT never risks


class ResizeView(View):
    magnifies = True

    @property
    def side(self) -> int:
        return self.settings.omt.size

    def identity(self, focused: bool) -> Any:
        return (self.side, self.settings.omt.dilation if focused else None)

    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> AffineMap:
        if tumour is None or not tumour.any():
            return AffineMap.around(scan.support, scan.spacing_mm, rotation, size=self.side)
        margin_mm = self.settings.omt.dilation + CONTEXT_MM
        return AffineMap.around(tumour, scan.spacing_mm, rotation, size=self.side, margin_mm=margin_mm)
