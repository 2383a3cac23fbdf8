"""Crops at a fixed spacing for training, and a sliding window for prediction."""

from typing import Any

import numpy as np
from torch import Tensor

from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.base import Predictor, View


class PatchesView(View):
    @property
    def side(self) -> int:
        return self.settings.view.window

    @property
    def window(self) -> tuple[int, int, int]:
        return self.side, self.side, self.side

    def identity(self, focused: bool) -> Any:
        return (self.side, self.settings.view.spacing_mm)

    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> AffineMap:
        step_mm = self.settings.view.spacing_mm or min(scan.spacing_mm)
        return AffineMap.around(scan.support, scan.spacing_mm, rotation, step_mm=step_mm, least=self.window)

    def draw(self, image: Tensor, depth: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A window anywhere, or, for a share `view.foreground` of draws, one that holds a tumour voxel."""
        window = np.array(self.window)
        last = np.array(depth.shape) - window
        start = rng.integers(0, last + 1)
        if rng.random() < self.settings.view.foreground and len(tumour := np.flatnonzero(depth.cpu().numpy() > 0)):
            voxel = np.array(np.unravel_index(rng.choice(tumour), depth.shape))
            start = np.clip(voxel - rng.integers(window // 4, window - window // 4), 0, last)
        box = tuple(slice(int(first), int(first + side)) for first, side in zip(start, window, strict=True))
        return image[:, *box], depth[box]

    def infer(self, predict: Predictor, image: Tensor, stride: int) -> Tensor:
        from monai.inferers.utils import sliding_window_inference  # MONAI takes seconds to import

        overlap = self.settings.view.overlap
        probabilities = sliding_window_inference(image[None].float(), self.window, 1, predict, overlap, mode="gaussian")
        assert isinstance(probabilities, Tensor)
        return probabilities[0]
