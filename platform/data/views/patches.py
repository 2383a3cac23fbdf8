"""Crops at a fixed spacing for training, and a sliding window for prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.images.resolution import WORKING_MM
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import Predictor, State, View


@dataclass(frozen=True)
class WindowSettings:
    side: int
    spacing_mm: float | None  # None for each scan's finest
    overlap: float
    foreground: float


class PatchesView(View):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        view = settings.view
        self.own = WindowSettings(
            side=view.window, spacing_mm=view.spacing_mm, overlap=view.overlap, foreground=view.foreground
        )

    @property
    def side(self) -> int:
        return self.own.side

    @property
    def working_mm(self) -> float:
        return min(self.own.spacing_mm or WORKING_MM, WORKING_MM)

    @property
    def window(self) -> tuple[int, int, int]:
        return self.side, self.side, self.side

    def identity(self, focused: bool) -> Any:
        return (self.side, self.own.spacing_mm)

    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> AffineMap:
        step_mm = self.own.spacing_mm or min(scan.spacing_mm)
        return AffineMap.around(scan.support, scan.spacing_mm, rotation, step_mm=step_mm, least=self.window)

    def window_in(
        self, state: State, tumour_voxels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, tuple[int, ...]]:
        """A window anywhere, or, for a share `view.foreground` of draws, one that holds a tumour voxel."""
        window = np.array(self.window)
        last = state["shape"].numpy() - window
        start = rng.integers(0, last + 1)
        if rng.random() < self.own.foreground and len(tumour_voxels):
            point = np.linalg.solve(state["matrix"].numpy(), [*rng.choice(tumour_voxels), 1])[:3].round().astype(int)
            start = np.clip(point - rng.integers(window // 4, window - window // 4), 0, last)
        return start, self.window

    def infer(self, predict: Predictor, image: Tensor, stride: int) -> Tensor:
        from monai.inferers.utils import sliding_window_inference  # MONAI takes seconds to import

        overlap = self.own.overlap
        probabilities = sliding_window_inference(image[None].float(), self.window, 1, predict, overlap, mode="gaussian")
        assert isinstance(probabilities, Tensor)
        return probabilities[0]
