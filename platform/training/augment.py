"""Augmentation on the training device. A sample's changes depend on its seed alone, not on who holds it."""

import numpy as np
import torch
from torch import Tensor

from omtseg.config.settings import AugmentSettings

MAX_SHIFT = 2  # cells; moves the sample against the network's strides
FIELD_KNOTS = 3


def augment(image: Tensor, labels: Tensor, seed: int, settings: AugmentSettings) -> tuple[Tensor, Tensor]:
    """Vary one sample: `image` (*spatial, C) and `labels` (*spatial), with equal sides. The image becomes float32."""
    rng = np.random.default_rng(seed)
    if settings.orientations != "none":
        source = _source_index(labels, rng, swaps=settings.orientations == "all")
        image = image.reshape(-1, image.shape[-1]).index_select(0, source).view_as(image)
        labels = labels.flatten().index_select(0, source).view_as(labels)
    channels = image.shape[-1]

    def field(spread: float, local_spread: float) -> Tensor:
        """A smooth random value for each cell and channel, as rows that broadcast over the image."""
        knots = rng.normal(0, local_spread, (FIELD_KNOTS,) * labels.ndim + (channels,)) + rng.normal(
            0, spread, channels
        )
        values = torch.from_numpy(knots).to(image.device, torch.float32)
        hats = 1 - (torch.linspace(0, FIELD_KNOTS - 1, len(labels))[:, None] - torch.arange(FIELD_KNOTS)).abs()
        hats = hats.clamp_(min=0).to(image.device)
        for axis in reversed(range(labels.ndim)):
            values = hats @ values.reshape(FIELD_KNOTS**axis, FIELD_KNOTS, -1)
        return values.view_as(image)

    image = image.float()
    if settings.intensity or settings.bias_field:
        gain = field(settings.intensity, settings.bias_field).exp_()
        image = field(settings.intensity, settings.bias_field).addcmul_(image, gain)
    if settings.noise and rng.random() < 0.25:
        generator = torch.Generator(image.device).manual_seed(seed)
        noise = torch.rand(image.shape, generator=generator, device=image.device).sub_(0.5)
        image.add_(noise, alpha=rng.uniform(0, settings.noise) * 12**0.5)
    return image, labels


def _source_index(labels: Tensor, rng: np.random.Generator, swaps: bool) -> Tensor:
    """Mirrors, axis swaps and a small shift as one flat gather."""
    side = len(labels)
    source = torch.zeros((), dtype=torch.int32, device=labels.device)
    for axis in rng.permutation(labels.ndim) if swaps else range(labels.ndim):
        index = np.clip(np.arange(side) + rng.integers(-MAX_SHIFT, MAX_SHIFT + 1), 0, side - 1)
        index = index[:: rng.choice([-1, 1])] * side ** (labels.ndim - 1 - axis)
        source = source[..., None] + torch.from_numpy(index).to(labels.device, torch.int32)
    return source.flatten()
