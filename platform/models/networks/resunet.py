"""The residual U-Net of paper 1."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from omtseg.models.networks.head import logit_head


def _unit(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    padding = (kernel - stride + 1) // 2
    convolution = nn.Conv3d(in_channels, out_channels, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


class Residual(nn.Module):
    """x + f(x), where f is `units` rounds of 3³ convolution, batch norm and ReLU."""

    def __init__(self, channels: int, units: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(_unit(channels, channels) for _ in range(units)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return x + y


class ResUNet(nn.Module):
    """A U-Net of residual blocks, with one level for each of `widths`, each at half the resolution of the last.

    The paper gives only the depth (3, so four widths) and that MONAI built it. Like MONAI's `UNet`, ours does
    its spatial work from half resolution down, which is where nearly all of its speed comes from. Our choices:
    batch norm, skips that add, and a pointwise path at full resolution, so that each voxel's own intensities
    decide where a boundary runs.

    Args:
        widths: channels at full resolution, then at each halving.
        blocks: residual blocks at each level of the encoder.
    """

    spatial_dims = 3

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int] = (16, 32, 64, 128, 256), blocks: int = 1
    ) -> None:
        super().__init__()
        self.stride = 2 ** (len(widths) - 1)
        self.stem = nn.Conv3d(in_channels, widths[0], 1)
        self.down = nn.ModuleList(
            nn.Sequential(
                _unit(fine, coarse, kernel=2, stride=2),
                *(Residual(coarse, units=2 if level else 1) for _ in range(blocks)),
            )
            for level, (fine, coarse) in enumerate(pairwise([in_channels, *widths[1:]]))
        )
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2, bias=False) for fine, coarse in pairwise(widths))
        self.merge = nn.ModuleList([nn.ReLU(inplace=True), *(Residual(width, units=1) for width in widths[1:-1])])
        self.head = logit_head(widths[0], out_channels, self.spatial_dims)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for down in self.down:
            x = down(x)
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.merge[level](self.up[level](x).add_(skips[level]))
        logits: Tensor = self.head(x)
        return logits
