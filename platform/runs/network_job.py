"""Training one network of a run: what its workers read, and what they write."""

import math
import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omtseg import storage
from omtseg.cluster import launching
from omtseg.errors import OmtsegError
from omtseg.models import weights
from omtseg.models.devices import RESIDENT_GB, room_for_cases
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.models.phase import Phase
from omtseg.models.transfer import transfer
from omtseg.runs.folder import Run
from omtseg.storage.outputs import require_shared
from omtseg.training.feed import Batch, Feed
from omtseg.training.loop import train_network
from omtseg.training.shard_cache import remove_cache, temporary_cache
from omtseg.training.trainer import Progress, Trainer

STAGE_FORMAT = 1
REPORT_SECONDS = 3.0


@dataclass(frozen=True)
class Start:
    """The weights that a network starts from: a group in a file, and the phase that they were trained as."""

    path: str
    group: str
    phase: Phase
    is_fine_tuning: bool


@dataclass(frozen=True)
class NetworkJob:
    """All that a worker needs. It reads and writes only through `run`, so workers share no disk."""

    run: Run
    key: str
    feed: Feed
    validation: tuple[str, ...]
    start: Start | None
    until: float = 1.0
    compiled: bool = True  # on CUDA

    def launch(self, workers: launching.Workers, at_once: int) -> None:
        try:
            launching.launch(self._work, workers, name=self.key, at_once=at_once, saved_step=self._saved_step)
        except KeyboardInterrupt:
            remove_cache(self.feed.cache)  # at once on this machine. Each worker's goes when Ray ends that worker
            raise

    def _saved_step(self) -> int | None:
        """How far training has come, or None once it is finished."""
        if self.run.read("networks", self.key, "stage.json") is not None:
            return None
        return int((self.run.read_rebuildable("networks", self.key, "progress.json") or {}).get("step", 0))

    def _work(self, device: torch.device, ray_cpus: int | None) -> None:
        feed, phase = self.feed, self.feed.phase

        rank, world = rank_and_world()
        # Other networks may train beside this one, each on its own share of the machine's CPUs.
        neighbours = max(1, (os.cpu_count() or 1) // ray_cpus) if ray_cpus else 1
        resident = feed.fits(room_for_cases(device, neighbours), world)

        def batches_from(step: int) -> Generator[Batch, None, None]:
            steps = range(step, phase.schedule.epochs * feed.steps_per_epoch)
            return feed.batches(steps, device, resident=resident, rank=rank, world=world)

        try:
            with temporary_cache(feed.cache) if storage.is_remote(self.run.folder) else nullcontext():
                self._train_and_save(device, batches_from, on_ray=ray_cpus is not None)
        except torch.OutOfMemoryError:
            if phase.schedule.batch == world:
                raise OmtsegError(
                    f"A GPU ran out of memory with a single sample. Lower {phase.view.side_key} or network.widths, "
                    f"or set {RESIDENT_GB}=0 so that no cases are kept there."
                ) from None
            raise OmtsegError(
                f"A GPU ran out of memory with {phase.section}.batch={phase.schedule.batch}. Run the command again "
                "with a lower one, or share it among more train.workers. The shards are kept."
            ) from None
        except FileNotFoundError as error:
            raise OmtsegError(f"A file was removed during training ({error}). Run the command again.") from None

    def _train_and_save(
        self, device: torch.device, batches_from: Callable[[int], Generator[Batch, None, None]], *, on_ray: bool
    ) -> None:
        """Train in this process, alone or as one of a group. The last file written is the stage's manifest."""
        feed, run = self.feed, self.run
        require_shared(run.folder)
        trainer = Trainer(feed.phase, device, compiled=self.compiled and device.type == "cuda")
        if start := self.start:
            new_layers = transfer(weights.read(start.path)[start.group], start.phase, trainer.network, feed.phase)
            if new_layers and start.is_fine_tuning:
                trainer.progress.notes.append(
                    f"{feed.phase.title} keeps the starting model's weights. New are: {', '.join(new_layers)}."
                )
        records = _Records(self, trainer, on_ray=on_ray)
        with records.writer:
            finished = train_network(
                trainer,
                batches_from,
                feed.steps_per_epoch,
                [partial(feed.read, shard) for shard in self.validation],
                run.checkpoint(self.key),
                until=self.until,
                on_pause=records.at_pause,
            )
        if rank_and_world()[0] == 0:
            storage.write_json(run.network(self.key, "progress.json"), {"finished": finished, **records.content()})
            if finished and run.read("networks", self.key, "stage.json") is None:
                data = weights.encode(trainer.best_weights())
                storage.write_bytes(run.network(self.key, weights.file_name(data)), data)
                manifest = {"format": STAGE_FORMAT, "weights": weights.file_name(data), **records.content()}
                storage.write_json(run.network(self.key, "stage.json"), manifest)
        gathered(None)


class _Records:
    """Tells Ray Train of each new row of history, and writes progress.json without holding up the training."""

    def __init__(self, job: NetworkJob, trainer: Trainer, *, on_ray: bool) -> None:
        self.job, self.trainer, self.on_ray = job, trainer, on_ray
        self.writer = ThreadPoolExecutor(1, "omtseg-progress")
        self._writing: Future[None] | None = None
        self._written_at = -math.inf

    def content(self) -> dict[str, Any]:
        progress = self.trainer.progress
        steps = round(progress.epochs * self.job.feed.steps_per_epoch)
        return {"step": progress.step, "steps": steps, "history": [*progress.history], "notes": self.trainer.notes()}

    def at_pause(self, progress: Progress) -> None:
        if self.on_ray and progress.history and progress.history[-1]["step"] == progress.step:
            launching.report_metrics(progress.history[-1])
        is_due = time.monotonic() - self._written_at > REPORT_SECONDS
        if rank_and_world()[0] == 0 and is_due and (self._writing is None or self._writing.done()):
            if self._writing:
                self._writing.result()  # raises what went wrong
            path = self.job.run.network(self.job.key, "progress.json")
            self._writing = self.writer.submit(storage.write_json, path, self.content())
            self._written_at = time.monotonic()
