"""The last layer of a network."""

import torch
from torch import nn

TUMOUR_LOGIT = -4.0  # a probability of 2%, about a glioma's share of a scan


class _Head2d(nn.Conv2d):
    pass


class _Head3d(nn.Conv3d):
    pass


def logit_head(in_channels: int, out_channels: int, spatial_dims: int) -> nn.Conv2d | nn.Conv3d:
    """A pointwise convolution that starts by calling tumour rare.

    Adam moves a bias by about one learning rate a step, so learning this would take thousands of steps.
    """
    head = (_Head2d if spatial_dims == 2 else _Head3d)(in_channels, out_channels, 1)
    head.bias = nn.Parameter(torch.full((out_channels,), TUMOUR_LOGIT))
    return head


def favour_background(network: nn.Module) -> None:
    """For exclusive classes, of which the first is background: start by calling that one common."""
    for module in network.modules():
        if isinstance(module, _Head2d | _Head3d) and module.bias is not None:
            module.bias.data[0] = 0
