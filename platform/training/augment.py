"""Intensity augmentation on the training device. A sample's changes depend on its seed alone, not on who holds it."""

import numpy as np
import torch
from torch import Tensor

from omtseg.config.settings import AugmentSettings
from omtseg.data.views.lattice import hat_weights

FIELD_KNOTS = 3
BRIGHT = 0.5  # the scaled intensity above which `contrast` acts


def augment(image: Tensor, seed: int, settings: AugmentSettings, *, mirrored: bool = False) -> Tensor:
    """Vary the intensities of one float32 sample (*spatial, C), whose sides are equal.

    If it is `mirrored`, its second half of channels changes as the first does, but for what varies from place to place.
    """
    rng = np.random.default_rng(seed)
    axes, channels = image.ndim - 1, image.shape[-1]
    present = image != 0 if settings.missing else None

    def by_sequence(spread: float) -> np.ndarray:
        return np.tile(rng.normal(0, spread, channels // (1 + mirrored)), 1 + mirrored)

    def field(spread: float, local_spread: float) -> Tensor:
        """A smooth random value for each cell and channel."""
        knots = rng.normal(0, local_spread, (FIELD_KNOTS,) * axes + (channels,)) + by_sequence(spread)
        values = torch.from_numpy(knots).float().to(image.device, non_blocking=True)
        hats = hat_weights(len(image), FIELD_KNOTS, image.device)
        for axis in reversed(range(axes)):
            values = hats @ values.reshape(FIELD_KNOTS**axis, FIELD_KNOTS, -1)
        return values.view(image.shape)

    if settings.contrast:
        # Whole rows, because a CPU is slow to broadcast over a few channels.
        slopes = torch.from_numpy(np.tile(np.expm1(by_sequence(settings.contrast)), len(image))).float()
        bright = (image - BRIGHT).clamp_(min=0).flatten(-2)
        image = image.flatten(-2).addcmul(bright, slopes.to(image.device, non_blocking=True)).view(image.shape)
    if settings.intensity or settings.bias_field:
        gain = field(settings.intensity, settings.bias_field).exp_()
        image = field(settings.intensity, settings.bias_field).addcmul_(image, gain)
    if settings.noise and rng.random() < 0.25:
        generator = torch.Generator(image.device).manual_seed(seed)
        noise = torch.rand(image.shape, generator=generator, device=image.device).sub_(0.5)
        image = image.add(noise, alpha=rng.uniform(0, settings.noise) * 12**0.5)
    return image if present is None else image * present
