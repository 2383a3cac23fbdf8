"""Res-Gated-3DUNet (Gammoudi, Ghozi and Mahjoub 2024)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from monai.networks.nets.attentionunet import AttentionBlock
from torch import Tensor, nn

from omtseg.models.networks.head import logit_head


class ResNetMBlock(nn.Module):
    """ReLU(shortcut(x) + body(x)), where the body is convolution, ReLU, dropout, BN, convolution, ReLU, BN."""

    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(in_channels, out_channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.BatchNorm3d(out_channels),
            nn.Conv3d(out_channels, out_channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.BatchNorm3d(out_channels),
        )
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu_(self.body(features) + self.shortcut(features))


class GatedDecoderLevel(nn.Module):
    """Upsample the deeper features G, let them gate the skip X, and pass both through a ResNet'M block."""

    def __init__(self, deep_channels: int, channels: int, dropout: float) -> None:
        super().__init__()
        self.up = nn.Sequential(nn.Conv3d(deep_channels, channels, 1), nn.Upsample(scale_factor=2, mode="trilinear"))
        self.gate = AttentionBlock(spatial_dims=3, f_int=max(1, channels // 2), f_g=channels, f_l=channels)
        self.block = ResNetMBlock(2 * channels, channels, dropout)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        signal = self.up(deep)
        features: Tensor = self.block(torch.cat([signal, self.gate(signal, skip)], 1))
        return features


class ResGatedUNet(nn.Module):
    """A 3D U-Net of ResNet'M blocks, with max pooling, trilinear upsampling and gated skips.

    Choices that the paper leaves open:

    - Widths: 16, doubling to 256, which gives the four decoder levels that it describes.
    - Its "Shortcut → BN → Shortcut+BN" is read as the shortcut added to the normalised main path. Kernels are 3³,
      and the shortcut is a 1³ convolution where the width changes.
    - Dropout: 0.1, of single activations.
    - The gate has named inputs but no formula. It is the additive attention gate, X · σ(ψ(ReLU(W_g G + W_x X))).
    - G is narrowed to the skip's width by a 1³ convolution before it is upsampled.
    """

    spatial_dims = 3

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int] = (16, 32, 64, 128, 256), dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.stride = 2 ** (len(widths) - 1)
        self.encoder = nn.ModuleList(ResNetMBlock(a, b, dropout) for a, b in pairwise((in_channels, *widths)))
        self.pool = nn.MaxPool3d(2)
        self.decoder = nn.ModuleList(GatedDecoderLevel(a, b, dropout) for a, b in pairwise(reversed(widths)))
        self.head = logit_head(widths[0], out_channels, self.spatial_dims)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.encoder[0](images)]
        for block in self.encoder[1:]:
            skips.append(block(self.pool(skips[-1])))
        features = skips.pop()
        for level in self.decoder:
            features = level(features, skips.pop())
        logits: Tensor = self.head(features)
        return logits
