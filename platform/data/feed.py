"""Which samples make up each training step. That depends on the seed and the step, never on the workers."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg.config.layers import key_of
from omtseg.config.settings import Schedule, Settings
from omtseg.data import storage
from omtseg.data.samples import fresh_sample
from omtseg.data.shards import DamagedShardError, Sample, read_sample
from omtseg.data.views import build_view
from omtseg.errors import InputError

CACHE_GB = "OMTSEG_CACHE_GB"  # a pod's limit, which its disk does not show
KEEP_FREE = 0.15  # of a node's disk. Kubernetes evicts pods below 0.10


class Batch(NamedTuple):
    images: Tensor  # (B, *spatial, C) float16
    depths: Tensor  # (B, *spatial) uint8
    seeds: list[int]  # one for each sample's augmentation


@dataclass(frozen=True)
class Feed:
    settings: Settings
    schedule: Schedule
    gammas: tuple[float, ...]
    shards: tuple[str, ...]
    cache: str  # a local folder for copies of remote shards

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.shards) * self.schedule.samples_per_case / self.schedule.batch)

    def batches(self, steps: Iterable[int], rank: int = 0, world: int = 1) -> Iterator[Batch]:
        """One worker's share of each step's batch."""
        view, seed = build_view(self.settings), self.settings.train.seed
        share = self.schedule.batch // world
        held: tuple[int, Sample] = (-1, {})
        for step in steps:
            images, depths, seeds = [], [], []
            first = step * self.schedule.batch + rank * share
            for position in range(first, first + share):
                if held[0] != (read := position // view.draws_per_read):
                    lap, place = divmod(read, len(self.shards))
                    case = int(_order(seed, lap, len(self.shards))[place])
                    # Each lap shows a case's next variant.
                    sample = self.read(self.shards[case], lap + case)
                    if self.settings.train.fresh_views:
                        sample = fresh_sample(view, sample, self.gammas, np.random.default_rng([seed, 1, read]))
                    held = (read, sample)
                rng = np.random.default_rng([seed, 2, position])
                image, depth = view.draw(held[1]["image"].movedim(-1, 0), held[1]["depth"], rng)
                images.append(image.movedim(0, -1))
                depths.append(depth)
                seeds.append(int(rng.integers(2**31)))
            yield Batch(torch.stack(images), torch.stack(depths), seeds)

    def read(self, shard: str, index: int = 0) -> Sample:
        """One sample, through this node's cache. A damaged shard is removed, so that the next run rebuilds it."""
        local = shard
        if storage.is_remote(shard):
            copy = storage.join(self.cache, key_of(shard))
            if not storage.exists(copy) and _has_room(storage.parent(self.cache)):
                storage.write_bytes(copy, storage.read_bytes(shard))
            local = copy if storage.exists(copy) else shard
        try:
            return read_sample(local, index)
        except DamagedShardError:
            for path in {local, shard}:
                storage.remove(path)
            raise


def cache_folder(key: str) -> str:
    """Where each node keeps copies of one network's remote shards while it trains."""
    return os.path.join(tempfile.gettempdir(), f"omtseg-shards-{os.getuid()}", key)


def _has_room(caches: str) -> bool:
    os.makedirs(caches, mode=0o700, exist_ok=True)
    try:
        limit_gb = float(os.environ.get(CACHE_GB, "inf"))
    except ValueError:
        raise InputError(f"{CACHE_GB} must be a plain number of gigabytes, such as 100.") from None
    disk = shutil.disk_usage(caches)
    if disk.free <= KEEP_FREE * (disk.used + disk.free):
        return False
    return limit_gb == math.inf or sum(storage.list_files(caches).values()) / 1e9 < limit_gb


@lru_cache(maxsize=2)
def _order(seed: int, lap: int, cases: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, lap]).permutation(cases)
