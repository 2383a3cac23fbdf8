"""Which samples make up each training step. That depends on the seed and the step, never on the workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg import storage
from omtseg.models.phase import Phase
from omtseg.training.samples import fresh_sample
from omtseg.training.shard_cache import read_cached
from omtseg.training.shards import DamagedShardError, Sample


class Batch(NamedTuple):
    images: Tensor  # (B, *spatial, C) float16
    labels: Tensor  # (B, *spatial) uint8 class indices
    seeds: list[int]  # one for each sample's augmentation


@dataclass(frozen=True)
class Feed:
    phase: Phase
    shards: tuple[str, ...]
    cache: str  # a local folder for copies of remote shards

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.shards) * self.phase.schedule.samples_per_case / self.phase.schedule.batch)

    def batches(self, steps: Iterable[int], rank: int = 0, world: int = 1) -> Iterator[Batch]:
        """One worker's share of each step's batch."""
        view, seed = self.phase.view, self.phase.seed
        share = self.phase.schedule.batch // world
        held: tuple[int, Sample] = (-1, {})
        for step in steps:
            images, labels, seeds = [], [], []
            first = step * self.phase.schedule.batch + rank * share
            for position in range(first, first + share):
                if held[0] != (read := position // view.draws_per_read):
                    lap, place = divmod(read, len(self.shards))
                    case = int(_order(seed, lap, len(self.shards))[place])
                    # Each lap shows a case's next variant.
                    sample = self.read(self.shards[case], lap + case)
                    if self.phase.sampling.fresh_views:
                        sample = fresh_sample(self.phase, sample, np.random.default_rng([seed, 1, read]))
                    held = (read, sample)
                rng = np.random.default_rng([seed, 2, position])
                image, sample_labels = view.draw(held[1]["image"].movedim(-1, 0), held[1]["labels"], rng)
                images.append(image.movedim(0, -1))
                labels.append(sample_labels)
                seeds.append(int(rng.integers(2**31)))
            yield Batch(torch.stack(images), torch.stack(labels), seeds)

    def read(self, shard: str, index: int = 0) -> Sample:
        """One sample. A damaged shard is removed, which tells the run to write it again."""
        try:
            return read_cached(self.cache, shard, index)
        except DamagedShardError:
            storage.remove(shard)
            raise


@lru_cache(maxsize=2)
def _order(seed: int, lap: int, cases: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, lap]).permutation(cases)
