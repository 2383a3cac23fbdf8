"""MONAI's DynUNet in the shape of nnU-Net, as a baseline."""

from collections.abc import Sequence

from monai.networks.nets import dynunet

from omtseg.models.networks.head import logit_head


class DynUNet(dynunet.DynUNet):
    """Two 3³ convolutions a level with instance normalisation and leaky ReLU, strided down and transposed up.

    The default widths are nnU-Net's for 128³ patches. There is no deep supervision.
    """

    spatial_dims = 3

    def __init__(
        self, in_channels: int, out_channels: int, widths: Sequence[int] = (32, 64, 128, 256, 320, 320)
    ) -> None:
        if len(widths) < 3:
            raise ValueError("it needs at least three widths")
        halvings = len(widths) - 1
        super().__init__(
            spatial_dims=3,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=[3] * len(widths),
            strides=[1] + [2] * halvings,
            upsample_kernel_size=[2] * halvings,
            filters=list(widths),
        )
        self.output_block = logit_head(widths[0], out_channels, 3)
        # MONAI registers these again inside `skip_layers`, and safetensors refuses weights that have two names.
        del self.input_block, self.downsamples, self.bottleneck, self.upsamples
        self.stride = 2**halvings
        self.min_side = 2 * self.stride  # instance normalisation needs more than one voxel at the coarsest level
