"""A U-Net of densely connected blocks, in two or three dimensions: what the DenseUNet and DDB-UNet share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from omtseg.models.networks.head import logit_head

CONVOLUTION: dict[int, Callable[..., nn.Module]] = {2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED: dict[int, Callable[..., nn.Module]] = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def preactivated(spatial_dims: int, channels: int, *layers: nn.Module) -> nn.Sequential:
    """Batch normalisation and ReLU, then `layers`."""
    norm = nn.BatchNorm2d if spatial_dims == 2 else nn.BatchNorm3d
    return nn.Sequential(norm(channels), nn.ReLU(inplace=True), *layers)


class DenseBlock(nn.Module):
    """x_l = H_l([x_0, …, x_{l−1}]), where H is BN, ReLU and a convolution of side 3. Returns [x_0, …, x_L]."""

    def __init__(self, spatial_dims: int, in_channels: int, growth: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.out_channels = in_channels
        for rate in dilations:
            convolution = CONVOLUTION[spatial_dims](
                self.out_channels, growth, 3, padding=rate, dilation=rate, bias=False
            )
            self.layers.append(preactivated(spatial_dims, self.out_channels, convolution))
            self.out_channels += growth

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.layers:
            features = torch.cat([features, layer(features)], 1)
        return features


class DenseDecoderLevel(nn.Module):
    """Upsample by transposed convolution, join the skip, narrow both to `width`, and apply a dense block."""

    def __init__(self, spatial_dims: int, deep_channels: int, skip_channels: int, width: int, block: nn.Module) -> None:
        super().__init__()
        up = TRANSPOSED[spatial_dims](deep_channels, width, 2, stride=2, bias=False)
        self.up = preactivated(spatial_dims, deep_channels, up)
        joined = width + skip_channels
        self.narrow = preactivated(spatial_dims, joined, CONVOLUTION[spatial_dims](joined, width, 1, bias=False))
        self.block = block

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        features: Tensor = self.block(self.narrow(torch.cat([self.up(deep), skip], 1)))
        return features


class DenseUNet(nn.Module):
    """One dense block at each level of the encoder and the decoder, with one layer for each of `dilations`.

    A convolution of side 3 first makes `widths[0]` features. At level i each layer adds `widths[i]` / 2.
    `halve(channels)` returns a module that halves the resolution, and the number of channels that it leaves.
    """

    spatial_dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int],
        dilations: Sequence[int],
        halve: Callable[[int], tuple[nn.Module, int]],
    ) -> None:
        super().__init__()
        dims = self.spatial_dims
        self.stride = 2 ** (len(widths) - 1)
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()

        skip_channels: list[int] = []
        entry, channels = CONVOLUTION[dims](in_channels, widths[0], 3, padding=1, bias=False), widths[0]
        for width in widths:
            if skip_channels:
                entry, channels = halve(skip_channels[-1])
            block = DenseBlock(dims, channels, max(1, width // 2), dilations)
            self.encoder.append(nn.Sequential(entry, block))
            skip_channels.append(block.out_channels)

        channels = skip_channels.pop()
        for width in reversed(widths[:-1]):
            block = DenseBlock(dims, width, max(1, width // 2), dilations)
            self.decoder.append(DenseDecoderLevel(dims, channels, skip_channels.pop(), width, block))
            channels = block.out_channels
        self.head = preactivated(dims, channels, logit_head(channels, out_channels, dims))

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for level in self.encoder:
            features = level(features)
            skips.append(features)
        skips.pop()
        for level in self.decoder:
            features = level(features, skips.pop())
        logits: Tensor = self.head(features)
        return logits
