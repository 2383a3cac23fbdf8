"""A case in few bytes, for the way between processes. Nothing is lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg.data.case import Case
from omtseg.data.survey import fingerprints_of


@dataclass(frozen=True, eq=False)
class PackedCase:
    """Only the brain's N voxels are kept, since a case is zero outside it."""

    rest: Case  # with an empty image and brain
    brain_bits: NDArray[np.uint8]
    sequences: tuple[NDArray[Any], ...]  # each (N,), as int16 where that is exact, or else as float32

    @classmethod
    def of(cls, case: Case) -> "PackedCase":
        rest = replace(
            case, image=np.empty(0, np.float32), brain=np.empty(0, np.bool_), fine_fingerprints=fingerprints_of(case)
        )
        return cls(rest, np.packbits(case.brain), tuple(_narrowest(channel[case.brain]) for channel in case.image))

    def only(self, names: Sequence[str]) -> "PackedCase":
        """The case with fewer sequences. It keeps its fingerprint."""
        sequences = tuple(self.sequences[self.rest.modalities.index(name)] for name in names)
        return PackedCase(replace(self.rest, modalities=tuple(names)), self.brain_bits, sequences)

    def on(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """The image (C, I, J, K) and the brain (I, J, K). They are unpacked on `device`, so that less is sent there."""
        shape = self.rest.frame.shape
        brain = torch.from_numpy(np.unpackbits(self.brain_bits, count=math.prod(shape)).view(np.bool_))
        brain = brain.view(shape).to(device)
        return spread([torch.from_numpy(values) for values in self.sequences], brain), brain

    def unpacked(self) -> Case:
        image, brain = self.on("cpu")
        return replace(self.rest, image=image.numpy(), brain=brain.numpy())


def spread(channels: list[Tensor], brain: Tensor) -> Tensor:
    """Float32 (C, I, J, K) on the brain's device, from the values (N,) of each channel at the brain's voxels."""
    volumes = brain.new_zeros((len(channels), *brain.shape), dtype=torch.float32)
    for volume, values in zip(volumes, channels, strict=True):
        volume.masked_scatter_(brain, values.to(brain.device).float())
    return volumes


def _narrowest(values: NDArray[np.float32]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int16)
    return whole if np.array_equal(whole, values) else values
