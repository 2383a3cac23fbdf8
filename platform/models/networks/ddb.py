"""DDB-UNet, from "Research and Analysis of Brain Glioma Imaging Based on Deep Learning"."""

from collections.abc import Sequence

from torch import nn

from omtseg.models.networks.dense import DenseUNet


class DDBUNet(DenseUNet):
    """A 3D U-Net of dilated dense blocks (BN, ReLU, 3³), with three max poolings and 2³ transposed convolutions.

    Choices that the paper leaves open:

    - Widths: 32 to 256. The growth rate is half of the level's width.
    - Three layers a block, with dilation rates 1, 2 and 4, so that a block sees every voxel of a 15³ box.
    - In the decoder, a 1³ convolution narrows the upsampled features and the skip to the level's width before its
      dense block.
    """

    spatial_dims = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 64, 128, 256),
        dilations: Sequence[int] = (1, 2, 4),
    ) -> None:
        if not dilations or not all(isinstance(rate, int) and rate >= 1 for rate in dilations):
            raise ValueError("dilations must list one whole number, 1 or more, for each layer of a block")
        super().__init__(in_channels, out_channels, widths, dilations, lambda channels: (nn.MaxPool3d(2), channels))
