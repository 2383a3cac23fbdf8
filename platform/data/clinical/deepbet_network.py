"""deepbet's LinkNet, run from its weights on a cube of half the side that it was trained for.

The first layer halves the side, and the last doubles it. Doubling the input by linear interpolation is therefore folded
into the first kernel, and halving the output into the last. No layer between them changes.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

_LAYOUT = torch.channels_last_3d
# The weight of each of 5 voxels in each of the 7 interpolated ones, half as large, that the first kernel covers.
_DOUBLING = (1 - (torch.arange(-3, 4)[:, None] / 2 - 0.25 - torch.arange(-2, 3)).abs()).clamp(min=0)


def brain_logits(name: str, cube: Tensor) -> Tensor:
    """The log-odds of brain (I, J, K) in a normalised cube whose sides are multiples of 16."""
    weights = _weights(name)

    def layer(x: Tensor, key: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{key}.weight"]
        return _normalised(_convolved(x, kernel, stride))

    def doubled(x: Tensor, key: str) -> Tensor:
        x = functional.conv_transpose3d(x, weights[f"{key}.weight"], stride=2, padding=1, output_padding=1)
        return _normalised(x).relu_()

    def block(x: Tensor, key: str) -> Tensor:
        halves = f"{key}.downsample.0.weight" in weights
        change = layer(layer(x, f"{key}.double_conv.0", 2 if halves else 1).relu_(), f"{key}.double_conv.3")
        return change.add_(layer(x, f"{key}.downsample.0", 2) if halves else x).relu_()

    # One axis of the first kernel becomes channels, since convolutions of a single channel are slow.
    x = functional.pad(cube, (2, 2)).unfold(2, 5, 1)[None].contiguous().movedim(4, 1)
    x = _normalised(_convolved(x, weights["first"]), pooled=True).relu_()
    skipped = []
    for level in range(4):
        skipped.append(x)
        x = block(block(x, f"down{level}.block1"), f"down{level}.block2")
    for level in range(4):
        x = layer(x, f"up{level}.conv1.0").relu_()
        x = doubled(x, f"up{level}.tp_conv.0") if level < 3 else layer(x, "undoubled").relu_()
        x = layer(x, f"up{level}.conv2.0").relu_().add_(skipped.pop())
    x = layer(doubled(x, "tp_conv1.0"), "conv.0").relu_()
    last, bias = weights["tp_conv2.weight"].mean(dim=(2, 3, 4)), weights["tp_conv2.bias"]
    return x[0].movedim(0, 3) @ (last[:, 1] - last[:, 0]) + (bias[1] - bias[0])


def _convolved(x: Tensor, kernel: Tensor, stride: int = 1) -> Tensor:
    padding = [side // 2 for side in kernel.shape[2:]]
    if torch.backends.mkldnn.is_available():  # conv3d would judge the inner layers too small for it
        return torch.mkldnn_convolution(x, kernel, None, padding, [stride] * 3, [1] * 3, 1)
    return functional.conv3d(x, kernel, stride=stride, padding=padding)


def _normalised(x: Tensor, *, pooled: bool = False) -> Tensor:
    """Instance normalisation, which cancels any bias. Pooling maxima commutes with it, and leaves less to do."""
    channels = x.shape[1]
    rows = x.movedim(1, 4).reshape(-1, x.shape[4] * channels)  # long rows, for vector instructions

    def means(values: Tensor) -> Tensor:
        return values.view(-1, channels).mean(0) / len(rows)

    mean = means(rows.sum(0))
    variance = means(torch.stack([part.square().sum(0) for part in rows.split(256)]).sum(0)) - mean**2
    scale = (variance.clamp(min=0) + 1e-5).rsqrt()
    if pooled:
        for axis in (2, 3, 4):
            x = _pooled_along(x, axis)
    rows = x.movedim(1, 4).reshape(-1, x.shape[4] * channels)
    torch.addcmul((-mean * scale).repeat(x.shape[4]), rows, scale.repeat(x.shape[4]), out=rows)
    return rows.view(1, *x.shape[2:], channels).movedim(4, 1)


def _pooled_along(x: Tensor, axis: int) -> Tensor:
    """The maxima of three voxels around every other one. PyTorch's own pooling is slowed by noting where they were."""
    along = x.movedim(axis, 0)
    highest = torch.maximum(along[::2], along[1::2])
    torch.maximum(highest[1:], along[1:-1:2], out=highest[1:])
    return highest.movedim(0, axis)


@cache
def _weights(name: str) -> dict[str, Tensor]:
    """Importing deepbet itself would import pandas, and start CUDA."""
    package = find_spec("deepbet")
    assert package is not None and package.origin is not None
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        saved = torch.jit.load(Path(package.origin).parents[1] / "data" / "models" / f"{name}.pt", map_location="cpu")
    weights = {key: value.detach() for key, value in saved.state_dict().items()}
    first = torch.einsum("oabc,ai,bj,ck->okij", weights["init.0.weight"][:, 0], *[_DOUBLING] * 3)
    weights["first"] = first[..., None]
    weights["undoubled.weight"] = weights["up3.tp_conv.0.weight"].transpose(0, 1).flip(2, 3, 4)  # its stride is 1
    return {
        key: value.contiguous(memory_format=_LAYOUT) if value.ndim == 5 else value for key, value in weights.items()
    }
