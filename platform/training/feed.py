"""The samples of each training step, drawn on the training device from the cases that it holds.

The cases are dealt into lanes, one for each place in the batch, and a worker holds only its own places' lanes. What a
step draws therefore depends on the seed and the step, and not on the number of workers. A worker whose cases fit on its
device keeps them all. Otherwise each lane has a window of a few cases, each of which gives several samples before the
next takes its place. The two ways draw different samples.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg import storage
from omtseg.models.phase import Phase
from omtseg.training.samples import draw_sample, training_case
from omtseg.training.shard_cache import read_cached
from omtseg.training.shards import DamagedShardError, Row, read_shard
from omtseg.training.stored_case import StoredCase, rows_from_format_1

LEAST_CASES_PER_LANE = 4  # with fewer, there is one lane, which every worker holds
WINDOW_CASES = 32  # in all lanes together
DRAWS_PER_LOAD = 8
READERS = 4  # threads. Reading and unpacking release the GIL, and need no shared memory as processes would


class Batch(NamedTuple):
    images: Tensor  # (B, *spatial, C) float32, on the training device
    labels: Tensor  # (B, *spatial) uint8 class indices
    seeds: list[int]  # one for each sample's augmentation
    waited_seconds: float = 0.0  # for cases to be read


class _Draw(NamedTuple):
    position: int  # among all the samples of the training
    place: tuple[int, int]  # where its case is held: its lane, and its place there
    case: int
    load: int  # tells the times apart that a case is brought to that place
    variant: int


@dataclass(frozen=True)
class Feed:
    phase: Phase
    shards: tuple[str, ...]
    cache: str  # a local folder for copies of remote shards that are read more than once
    case_bytes: float = 0.0  # about how much of the device's memory one case takes

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.shards) * self.phase.schedule.samples_per_case / self.phase.schedule.batch)

    @property
    def lanes(self) -> int:
        batch = self.phase.schedule.batch
        return batch if len(self.shards) >= LEAST_CASES_PER_LANE * batch else 1

    def fits(self, room_bytes: float, world: int) -> bool:
        """Whether a worker's cases take no more than `room_bytes`, or than the window that they would stream by."""
        cases = len(self.shards) / (world if self.lanes > 1 else 1)
        return cases * self.case_bytes <= room_bytes or len(self.shards) <= self.lanes * self._window

    def batches(
        self, steps: range, device: torch.device, *, resident: bool = True, rank: int = 0, world: int = 1
    ) -> Generator[Batch, None, None]:
        """One worker's share of each step's batch."""
        share = self.phase.schedule.batch // world
        places = range(rank * share, (rank + 1) * share)

        def draws() -> Iterator[_Draw]:
            return (self._draw(step, place, resident) for step in steps for place in places)

        def load(case: int) -> StoredCase:
            stored = training_case(self.phase, self._training_rows(self.shards[case], cached=not resident))
            return stored.pinned() if device.type == "cuda" else stored

        held: dict[tuple[int, int], tuple[int, StoredCase]] = {}
        own_cases = sum(len(self._lane(lane)) for lane in {place % self.lanes for place in places})
        loads = itertools.islice(_loads(draws()), own_cases if resident else None)
        readers = ThreadPoolExecutor(READERS, "omtseg-reader")
        try:
            ahead: deque[Future[StoredCase]] = deque(
                readers.submit(load, c) for c in itertools.islice(loads, 2 * READERS)
            )
            upcoming = draws()
            for _ in steps:
                samples, seeds, waited = [], [], 0.0
                for draw in itertools.islice(upcoming, share):
                    if draw.place not in held or held[draw.place][0] != draw.load:
                        since = time.monotonic()
                        case = ahead.popleft().result()
                        waited += time.monotonic() - since
                        ahead.extend(readers.submit(load, c) for c in itertools.islice(loads, 1))
                        held[draw.place] = (draw.load, case.to(device))
                    rng = np.random.default_rng([self.phase.seed, 2, draw.position])
                    samples.append(draw_sample(self.phase, held[draw.place][1], draw.variant, rng))
                    seeds.append(int(rng.integers(2**31)))
                images, labels = zip(*samples, strict=True)
                yield Batch(torch.stack(images), torch.stack(labels), seeds, waited)
        finally:
            readers.shutdown(cancel_futures=True)

    def read(self, shard: str, *, cached: bool = True) -> list[Row]:
        """A shard's rows. A damaged one is removed, which tells the run to write it again."""
        try:
            return read_cached(self.cache, shard) if cached else read_shard(shard)
        except DamagedShardError:
            storage.remove(shard)
            raise

    def _training_rows(self, shard: str, *, cached: bool) -> list[Row]:
        rows = self.read(shard, cached=cached)
        return rows if "steps" in rows[0] else rows_from_format_1(rows)

    @property
    def _window(self) -> int:
        return max(2, WINDOW_CASES // self.lanes)

    def _lane(self, lane: int) -> range:
        return range(lane, len(self.shards), self.lanes)

    def _draw(self, step: int, place_in_batch: int, resident: bool) -> _Draw:
        position = step * self.phase.schedule.batch + place_in_batch
        count, lane = divmod(position, self.lanes)  # how many samples this lane has given before
        cases = self._lane(lane)

        def visited(number: int) -> tuple[int, int]:
            """The lane's cases come in a new order on each lap."""
            lap, within = divmod(number, len(cases))
            return lap, cases[int(_order(self.phase.seed, lane, lap, len(cases))[within])]

        if resident:
            lap, case = visited(count)
            return _Draw(position, place=(lane, case), case=case, load=0, variant=lap + case)
        visit, place = divmod(count, self._window)
        schedule = self.phase.schedule
        draws = min(DRAWS_PER_LOAD, schedule.epochs * schedule.samples_per_case)  # more would leave cases unseen
        # The places are out of step with each other, so that cases are loaded at an even pace.
        turn, drawn = divmod(visit + place * draws // self._window, draws)
        lap, case = visited(turn * self._window + place)
        return _Draw(position, place=(lane, place), case=case, load=turn, variant=lap * draws + drawn + case)


def _loads(draws: Iterable[_Draw]) -> Iterator[int]:
    """The cases that must be read, in the order in which they are needed."""
    loaded: dict[tuple[int, int], int] = {}
    for draw in draws:
        if loaded.get(draw.place) != draw.load:
            loaded[draw.place] = draw.load
            yield draw.case


@lru_cache(maxsize=256)
def _order(seed: int, lane: int, lap: int, cases: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, lane, lap]).permutation(cases)
