"""The last layer of a network."""

import torch
from torch import nn

TUMOUR_LOGIT = -4.0  # a probability of 2%, about a glioma's share of a scan


def logit_head(in_channels: int, out_channels: int, spatial_dims: int) -> nn.Conv2d | nn.Conv3d:
    """A pointwise convolution that starts by calling tumour rare.

    Adam moves a bias by about one learning rate a step, so learning this would take thousands of steps.
    Two or four outputs are exclusive classes, of which the first is background.
    """
    head = (nn.Conv2d if spatial_dims == 2 else nn.Conv3d)(in_channels, out_channels, 1)
    bias = torch.full((out_channels,), TUMOUR_LOGIT)
    if out_channels in (2, 4):
        bias[0] = 0
    head.bias = nn.Parameter(bias)
    return head
