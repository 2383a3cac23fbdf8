"""A case as the networks see it: scaled intensities on a device, and no label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from omtseg.data.case import Case
from omtseg.data.intensities import scaled, uncovered
from omtseg.data.midline import with_mirror
from omtseg.omt.density import equalise, grow
from omtseg.omt.grids import Spacing

COARSE_MM = 3.0
TUMOUR_RANK = 0.8  # Ī of a typical tumour on FLAIR, which stands for it where no sequence may shape a density


@dataclass(eq=False)
class Scan:
    image: Tensor  # (C, I, J, K), zero outside the brain and where a sequence is missing
    brain: Tensor  # (I, J, K)
    guide: Tensor | None  # (I, J, K) the raw sequence that shapes densities, if any does: FLAIR where there is one
    spacing_mm: Spacing
    present: tuple[bool, ...] | None = None  # for each sequence, where any of them may be missing
    reflection: Tensor | None = None  # (4, 4) across the midline, for a network that sees both sides

    @classmethod
    def of(cls, case: Case, scaling: str, device: torch.device | str = "cpu") -> "Scan":
        raw, brain = torch.from_numpy(case.image).to(device), torch.from_numpy(case.brain).to(device)
        return cls.of_tensors(raw, brain, case.modalities, case.spacing_mm, scaling)

    @classmethod
    def of_tensors(
        cls,
        raw: Tensor,
        brain: Tensor,
        modalities: Sequence[str],
        spacing_mm: Spacing,
        scaling: str,
        subset_of: Sequence[str] | None = None,
    ) -> "Scan":
        """From a case's image and brain. With `subset_of` it has those sequences, of which the case may lack some."""
        sequences = modalities if subset_of is None else subset_of
        image = raw.new_zeros((len(sequences), *brain.shape))
        for name, channel in zip(modalities, raw, strict=True):
            gap = None if subset_of is None else uncovered(channel, brain)
            covered = brain if gap is None else brain & ~gap
            torch.mul(scaled(channel, covered, scaling, spacing_mm), covered, out=image[sequences.index(name)])
        if subset_of is not None:
            return cls(image, brain, None, spacing_mm, tuple(name in modalities for name in subset_of))
        guide = next((modalities.index(name) for name in ("flair", "t2") if name in modalities), 0)
        return cls(image, brain, raw[guide].clone(), spacing_mm)

    @cached_property
    def shown(self) -> Tensor:
        """The channels that a view samples."""
        return with_mirror(self.image, self.reflection)

    @cached_property
    def equalised(self) -> Tensor:
        """Ī of paper 1."""
        return self.brain * TUMOUR_RANK if self.guide is None else equalise(self.guide, self.brain)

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


def finer_weights(length: int, step: int, device: torch.device) -> Tensor:
    """(length, blocks): linear interpolation from the centres of blocks of `step` voxels to the voxels."""
    blocks = -(-length // step)
    places = ((torch.arange(length, device=device) + 0.5) / step - 0.5).clamp_(0, blocks - 1)
    return (1 - (places[:, None] - torch.arange(blocks, device=device)).abs()).clamp_(min=0)


def packed(image: Tensor) -> Tensor:
    """(C, ...) as float16 with channels last in memory, so that stored and fresh inputs are the same numbers."""
    return (
        torch.empty((*image.shape[1:], len(image)), dtype=torch.float16, device=image.device)
        .movedim(-1, 0)
        .copy_(image)
    )
