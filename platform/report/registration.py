"""Views that show whether a raw case's sequences were aligned, and its brain found, as they should be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from omtseg.report.canvas import FINER, PLANE_NAMES, Canvas, Drawn
from omtseg.report.colours import Legend
from omtseg.report.drawing import grey_window, outline, tint, to_grey
from omtseg.report.planes import AXIAL, SAGITTAL, Plane

_MAX_SEQUENCES = 8
# The shares of the brain's height and width at which planes cross the lateral ventricles.
_THROUGH_VENTRICLES = {AXIAL: 0.58, SAGITTAL: 0.43}
_EDGE_BLUR, _EDGE_PERCENTILE = 0.011, 80  # the blur is a share of the panel's side


@dataclass(frozen=True, eq=False)
class Registration:
    """The brain (I, J, K) that was found, and the sequence to which the others were registered."""

    brain: NDArray[np.bool_]
    reference: str

    @property
    def legend(self) -> Legend:
        return {"the brain's outline": (70, 170, 255), f"edges of {self.reference.upper()}": (255, 110, 60)}

    def views(self, scans: Mapping[str, NDArray[Any]], canvas: Canvas) -> list[Drawn]:
        """Every sequence under the same lines, which fit all of them only if they are aligned."""
        names = sorted(scans, key=lambda name: name != self.reference)[:_MAX_SEQUENCES]
        windows = {name: grey_window(scans[name]) for name in names}
        views = []
        for axis, share in _THROUGH_VENTRICLES.items():
            plane = Plane(axis, int(share * self.brain.shape[axis]))
            brain = self.brain[plane.index]
            panels = {
                name.upper(): canvas.grey(to_grey(scans[name][plane.index], windows[name]) * brain, axis)
                for name in names
            }
            inside = canvas.codes(brain.astype(np.uint8), axis)
            lines = outline(inside).astype(np.uint8)
            caption = f"Brain outline, {PLANE_NAMES[axis]}"
            if self.reference in scans and len(names) > 1:
                lines[_edges(panels[self.reference.upper()], inside > 0)] = 2
                caption = f"Registration, {PLANE_NAMES[axis]}"
            views.append(Drawn(caption, axis, panels, tint(lines, self.legend, 1.0), kind="registration"))
        return views


def _edges(panel: Image.Image, inside: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marr and Hildreth's edges on a layer: where the blurred scan's Laplacian changes sign and its slope is steep."""
    blur_px = _EDGE_BLUR * FINER * panel.width
    fine = np.asarray(panel.resize(inside.shape, Image.Resampling.BICUBIC), np.float32)
    smooth = ndimage.gaussian_filter(fine, blur_px)
    slope = np.hypot(*np.gradient(smooth))
    deep = ndimage.minimum_filter(inside, int(6 * blur_px) | 1)  # the brain's own edge would outdo all others
    if not deep.any():
        return np.zeros_like(inside)
    steep = slope > np.percentile(slope[deep], _EDGE_PERCENTILE)
    edges: NDArray[np.bool_] = outline(ndimage.laplace(smooth) > 0) & steep & deep
    return edges
