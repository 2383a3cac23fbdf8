"""Axial slices for 2D networks, restacked to a volume."""

import torch
from torch import Tensor

from omtseg.data.views.base import Predictor
from omtseg.data.views.patches import PatchesView

SLICES_AT_ONCE = 16


class SlicesView(PatchesView):
    """Training sees windows one slice thick. Prediction sees whole slices, so no crop can cut off brain."""

    spatial_dims = 2

    @property
    def window(self) -> tuple[int, int, int]:
        return self.side, self.side, 1

    def infer(self, predict: Predictor, image: Tensor, stride: int) -> Tensor:
        _, rows, columns, _ = image.shape
        slices = torch.nn.functional.pad(image.movedim(-1, 0), (0, -columns % stride, 0, -rows % stride))
        stack = torch.cat([predict(chunk) for chunk in slices.split(SLICES_AT_ONCE)])
        return stack[..., :rows, :columns].movedim(0, -1)
