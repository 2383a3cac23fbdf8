"""The whole brain on a cube by optimal mass transport, with the likely tumour magnified."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omtseg.config.settings import OmtSettings, Settings
from omtseg.data.scan import CoarseScan, Scan, block_shares
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import CubeView, Placement, State
from omtseg.data.views.lattice import MAX_KNOTS, Lattice
from omtseg.omt import CubeMap, solve
from omtseg.omt.cube_map import SMOOTH_FROM_VOXELS, fewer_points
from omtseg.omt.density import dilate, grow, tumour_density, whole_brain_density

_LEVELS_PER_UNIT = 32  # of a stored knot, for each voxel of its place and each mm of its cell
_LEAST_TUMOUR_SHARE = 0.3  # of a block that counts as tumour
_WIDEST_QUANTILE = 0.75  # of the cells. The widest of all lie along the cube's edges, outside the brain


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
        return self._solve(scan, tumour, gamma, rotation, knots=None)

    def store(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> State:
        """Only the knots are solved for, and on a coarse density, which takes a fraction of a whole map's time."""
        if self.own.solver != "entropic" or type(self).place is not OmtView.place:
            return super().store(scan, tumour, gamma, rotation)
        coarse = scan.coarse
        tumour = None if tumour is None else block_shares(tumour, coarse.steps) >= _LEAST_TUMOUR_SHARE
        knots = self._solve(coarse, tumour, gamma, rotation, knots=min(self.side, MAX_KNOTS)).points
        steps = torch.tensor(coarse.steps, device=knots.device).view(3, 1, 1, 1)
        return self._stored_knots(knots * steps + (steps - 1) / 2, scan)

    def stored(self, placement: Placement, scan: Scan) -> State:
        assert isinstance(placement, CubeMap)
        return self._stored_knots(fewer_points(placement.points, min(self.side, MAX_KNOTS)), scan)

    def restore(self, state: State) -> CubeMap:
        if "points" in state:  # as format 1 stored it
            return CubeMap.from_state(state)
        points = Lattice(state["knots"][:3] / _LEVELS_PER_UNIT, (self.side,) * 3).points()
        i, j, k = state["spacing_mm"].tolist()
        return CubeMap(torch.stack(points), grow(state["brain"]).float(), (i, j, k))

    def lattice(
        self, state: State, tumour_voxels: np.ndarray, rng: np.random.Generator | None, device: torch.device
    ) -> Lattice | None:
        if "knots" not in state:
            return super().lattice(state, tumour_voxels, rng, device)
        if rng is not None and type(self).draw is not CubeView.draw:
            return None
        return Lattice(state["knots"] / _LEVELS_PER_UNIT, (self.side,) * 3)

    def _stored_knots(self, knots: Tensor, scan: Scan) -> State:
        """As whole numbers. The cells' sides are kept too where they are wide enough for the scan to need smoothing."""
        along = [torch.stack(torch.gradient(coordinate)) for coordinate in knots]
        cell_voxels = (along[0] * torch.linalg.cross(along[1], along[2], dim=0)).sum(0).abs_()
        cell_mm = (cell_voxels * math.prod(scan.spacing_mm)) ** (1 / 3) * ((knots.shape[1] - 1) / (self.side - 1))
        widest_mm = cell_mm.flatten()[::7].quantile(_WIDEST_QUANTILE).cpu()
        if widest_mm >= SMOOTH_FROM_VOXELS * min(scan.spacing_mm):
            knots = torch.cat([knots, cell_mm[None]])
        return {"knots": (knots * _LEVELS_PER_UNIT).round_().short(), "cell_mm": widest_mm}

    def _solve(
        self, scan: Scan | CoarseScan, tumour: Tensor | None, gamma: float, rotation: Tensor | None, knots: int | None
    ) -> CubeMap:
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
            return solve(density, scan.spacing_mm, omt.size, refine=refine, knots=knots, **options)

        # Only the density is resampled. The map is turned back, so the image is still interpolated once.
        step_mm = math.prod(scan.spacing_mm) ** (1 / 3)
        turned = AffineMap.around(scan.support, scan.spacing_mm, rotation, step_mm=step_mm)
        refine = None if refine is None else turned.to_cube(refine)
        inner = solve(turned.to_cube(density), (step_mm,) * 3, omt.size, refine=refine, knots=knots, **options)
        return CubeMap(turned.to_voxels(inner.points), density, scan.spacing_mm, inner.diagnostics)
