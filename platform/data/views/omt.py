"""The whole brain on a cube by optimal mass transport, with the likely tumour magnified."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from omtseg.config.settings import OmtSettings, Settings
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import CubeView
from omtseg.omt import CubeMap, solve
from omtseg.omt.density import dilate, tumour_density, whole_brain_density


class OmtView(CubeView):
    uses_gamma = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.own: OmtSettings = settings.omt

    @property
    def side(self) -> int:
        return self.own.size

    @property
    def placing_seconds(self) -> float:
        return 2.0 if self.own.solver == "homotopy" else super().placing_seconds

    def identity(self, focused: bool) -> Any:
        omt = self.own
        phase_two = (omt.dilation, omt.blur, omt.refine) if focused else ()
        return (omt.size, omt.solver, omt.partitions, omt.mesh_mm, *phase_two)

    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> CubeMap:
        omt = self.own
        if tumour is None:
            region = None
            density = whole_brain_density(scan.equalised, scan.support, gamma)
        else:
            region = dilate(tumour, omt.dilation, scan.spacing_mm)
            density = tumour_density(scan.equalised, scan.support, region, gamma, omt.blur, scan.spacing_mm)
        refine = region if omt.solver == "homotopy" and omt.refine else None
        options: dict[str, Any] = {"solver": omt.solver, "partitions": omt.partitions, "mesh_mm": omt.mesh_mm}
        if rotation is None:
            return solve(density, scan.spacing_mm, omt.size, refine=refine, **options)

        # Only the density is resampled. The map is turned back, so the image is still interpolated once.
        step_mm = math.prod(scan.spacing_mm) ** (1 / 3)
        turned = AffineMap.around(scan.support, scan.spacing_mm, rotation, step_mm=step_mm)
        refine = None if refine is None else turned.to_cube(refine)
        inner = solve(turned.to_cube(density), (step_mm,) * 3, omt.size, refine=refine, **options)
        return CubeMap(turned.to_voxels(inner.points), density, scan.spacing_mm, inner.diagnostics)

    def restore(self, state: Mapping[str, Tensor]) -> CubeMap:
        return CubeMap.from_state(state)
