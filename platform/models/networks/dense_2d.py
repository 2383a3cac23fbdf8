"""The 2D DenseUNet (Wu, Yang, Li, Liu and Xia 2024)."""

from collections.abc import Sequence

from torch import nn

from omtseg.models.networks.dense import DenseUNet, preactivated


class DenseUNet2d(DenseUNet):
    """A 2D U-Net of dense blocks joined by transitions: BN, ReLU, a compressing 1² convolution, 2² average pooling.

    Choices that the paper leaves open:

    - Five levels as in the original U-Net, of widths 32 to 512. The growth rate is half of the level's width.
    - Four layers a block, and a compression factor of 0.5.
    - The decoder upsamples by transposed convolution. A 1² convolution narrows the result and the skip to the
      level's width before its dense block.
    """

    spatial_dims = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        layers: int = 4,
        compression: float = 0.5,
    ) -> None:
        if layers < 1:
            raise ValueError("layers must be 1 or more")
        if not 0 < compression <= 1:
            raise ValueError("compression must be above 0 and at most 1")

        def transition(channels: int) -> tuple[nn.Module, int]:
            kept = max(1, int(compression * channels))
            return preactivated(2, channels, nn.Conv2d(channels, kept, 1, bias=False), nn.AvgPool2d(2)), kept

        super().__init__(in_channels, out_channels, widths, (1,) * layers, transition)
