"""A case as the networks see it: scaled intensities on a device, and no label."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from omtseg.data.case import Case
from omtseg.omt.density import equalise, grow
from omtseg.omt.grids import Spacing

SAMPLE = 200_000  # voxels of the box that estimate a sequence's centre and spread
COARSE_MM = 3.0
LIMIT = 30.0  # of a scaled intensity, so that half precision never overflows


@dataclass(eq=False)
class Scan:
    image: Tensor  # (C, I, J, K), zero outside the brain
    brain: Tensor  # (I, J, K)
    guide: Tensor  # (I, J, K) the raw sequence that shapes densities: FLAIR where there is one
    spacing_mm: Spacing

    @classmethod
    def of(cls, case: Case, scaling: str, device: torch.device | str = "cpu") -> "Scan":
        return cls.of_tensors(
            torch.from_numpy(case.image).to(device), torch.from_numpy(case.brain).to(device), case, scaling
        )

    @classmethod
    def of_tensors(cls, raw: Tensor, brain: Tensor, case: Case, scaling: str) -> "Scan":
        """From the case's image and brain, which are already on a device."""
        image = torch.empty_like(raw)
        for channel, out in zip(raw, image, strict=True):
            torch.mul(_scaled(channel, brain, scaling), brain, out=out)
        guide = next((case.modalities.index(name) for name in ("flair", "t2") if name in case.modalities), 0)
        return cls(image, brain, raw[guide].clone(), case.spacing_mm)

    @cached_property
    def equalised(self) -> Tensor:
        """Ī of paper 1."""
        return equalise(self.guide, self.brain)

    @cached_property
    def support(self) -> Tensor:
        """Where densities are positive."""
        return grow(self.brain)

    @cached_property
    def coarse(self) -> "CoarseScan":
        """What a density needs, over blocks that are about as large as the solver's cells."""
        steps = tuple(max(1, int(COARSE_MM / side + 1e-3)) for side in self.spacing_mm)
        i, j, k = (side * step for side, step in zip(self.spacing_mm, steps, strict=True))
        brain, support = (block_shares(mask, steps) for mask in (self.brain, self.support))
        equalised = block_shares(self.equalised, steps) / brain.clamp(min=1e-6)
        return CoarseScan(equalised, support >= 0.5, (i, j, k), steps)


@dataclass(frozen=True, eq=False)
class CoarseScan:
    equalised: Tensor
    support: Tensor
    spacing_mm: Spacing
    steps: tuple[int, ...]  # voxels along each side of a block


def block_shares(volume: Tensor, steps: tuple[int, ...]) -> Tensor:
    """The mean of each block of (I, J, K), counting what lies beyond its end as zero."""
    for axis, step in enumerate(steps):
        total = volume[(slice(None),) * axis + (slice(None, None, step),)].float().clone()
        for offset in range(1, step):
            part = volume[(slice(None),) * axis + (slice(offset, None, step),)]
            total.narrow(axis, 0, part.shape[axis]).add_(part)
        volume = total.div_(step)
    return volume


def _scaled(channel: Tensor, brain: Tensor, scaling: str) -> Tensor:
    if scaling == "equalise":
        return equalise(channel, brain)
    if scaling == "minmax":
        centre, high = torch.aminmax(channel[brain])
        spread = high - centre
    else:
        step = max(1, channel.numel() // SAMPLE) | 1
        values = channel.flatten()[::step]
        # Zeros are parts of the brain that this sequence does not cover.
        values = values[values != 0].double()
        if len(values) < 2:
            return torch.zeros_like(channel)
        spread, centre = torch.std_mean(values)
        if scaling == "robust":
            # The middle 80% ignores most tumours, whose size would otherwise shift healthy tissue's values.
            low, centre, high = (values.kthvalue(1 + int(q * (len(values) - 1))).values for q in (0.1, 0.5, 0.9))
            spread = (high - low) / 2.563 if high > low else spread
    return (channel - float(centre)).div_(float(spread) or 1.0).clamp_(-LIMIT, LIMIT)


def packed(image: Tensor) -> Tensor:
    """(C, ...) as float16 with channels last in memory, so that stored and fresh inputs are the same numbers."""
    return (
        torch.empty((*image.shape[1:], len(image)), dtype=torch.float16, device=image.device)
        .movedim(-1, 0)
        .copy_(image)
    )
