"""What a network's output channels mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omtseg.data.labels import in_region

ClassIndices = tuple[int, ...]


@dataclass(frozen=True)
class Channels:
    """Each channel stands for a set of classes, and has a name by which another task's weights are matched to it.

    Channels are independent sigmoids, one for each region, unless they are `exclusive`. Those share a softmax, and
    have one more in front, for all that is in none of them.
    """

    names: tuple[str, ...]
    classes: tuple[ClassIndices, ...]
    exclusive: bool = False

    def __len__(self) -> int:
        return len(self.classes) + self.exclusive

    def targets(self, labels_BV: Tensor) -> Tensor:
        """Float32 (B, K, V): 1 where a voxel's class belongs to the channel, else 0."""
        targets_BKV = torch.empty((len(labels_BV), len(self), labels_BV.shape[1]), device=labels_BV.device)
        for channel, indices in enumerate(self.classes, int(self.exclusive)):
            targets_BKV[:, channel] = in_region(labels_BV, indices).view(torch.uint8)
        if self.exclusive:
            targets_BKV[:, 0] = 1 - targets_BKV[:, 1:].sum(1)
        return targets_BKV

    def region_probabilities(self, logits: Tensor, regions: tuple[ClassIndices, ...]) -> Tensor:
        """Float32 (B, R, *spatial) from logits (B, K, *spatial). A region's is the sum over the classes in it."""
        if not self.exclusive:
            return logits.float().sigmoid()
        probabilities = logits.float().softmax(1)[:, 1:]
        within = ([at for at, held in enumerate(self.classes) if set(held) <= set(region)] for region in regions)
        return torch.stack([probabilities[:, channels].sum(1) for channels in within], 1).clamp_(max=1)

    def separately(self) -> list["Channels"]:
        return [Channels((name,), (indices,)) for name, indices in zip(self.names, self.classes, strict=True)]
