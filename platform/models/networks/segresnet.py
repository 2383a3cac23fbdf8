"""MONAI's SegResNet, as a baseline."""

import math
from collections.abc import Sequence
from itertools import pairwise

from monai.networks.nets import segresnet

from omtseg.models.networks.head import logit_head


class SegResNet(segresnet.SegResNet):
    """Residual blocks with group normalisation: 1, 2, 2 and 4 to a level going down, and 1 going up.

    The variational branch is left out. The widths must double from each level to the next.
    """

    spatial_dims = 3

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int] = (16, 32, 64, 128), dropout: float = 0.0
    ) -> None:
        if any(coarse != 2 * fine for fine, coarse in pairwise(widths)):
            raise ValueError("its widths must double at each level, as in [8, 16, 32]")
        super().__init__(
            spatial_dims=3,
            init_filters=widths[0],
            in_channels=in_channels,
            out_channels=out_channels,
            dropout_prob=dropout or None,
            norm=("group", {"num_groups": math.gcd(8, widths[0])}),
            blocks_down=tuple((1, 2, 2)[level] if level < 3 else 4 for level in range(len(widths))),
            blocks_up=(1,) * (len(widths) - 1),
        )
        self.conv_final[-1] = logit_head(widths[0], out_channels, 3)
        self.stride = 2 ** (len(widths) - 1)
