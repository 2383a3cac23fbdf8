"""Training one network of a run: what its workers read, and what they write."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omtseg import storage
from omtseg.cluster import launching
from omtseg.cluster.loading import loaders_for, streamed
from omtseg.errors import OmtsegError
from omtseg.models import weights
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

        def batches_from(step: int) -> Iterator[Batch]:
            if ray_cpus is None:
                return feed.batches(range(step, 1 << 62))
            return streamed(feed, loaders_for(feed, device, ray_cpus), step)

        try:
            with temporary_cache(feed.cache) if storage.is_remote(self.run.folder) else nullcontext():
                self._train_and_save(device, batches_from)
        except torch.OutOfMemoryError:
            raise OmtsegError(
                f"A GPU ran out of memory with {phase.section}.batch={phase.schedule.batch}. Run the command again "
                "with a lower one, or share it among more train.workers. The shards are kept."
            ) from None
        except FileNotFoundError as error:
            raise OmtsegError(f"A file was removed during training ({error}). Run the command again.") from None

    def _train_and_save(self, device: torch.device, batches_from: Callable[[int], Iterator[Batch]]) -> None:
        """Train in this process, alone or as one of a group. The last file written is the stage's manifest."""
        feed, run = self.feed, self.run
        require_shared(run.folder)
        trainer = Trainer(feed.phase, device)
        if start := self.start:
            new_layers = transfer(weights.read(start.path)[start.group], start.phase, trainer.network, feed.phase)
            if new_layers and start.is_fine_tuning:
                trainer.progress.notes.append(
                    f"{feed.phase.title} keeps the starting model's weights. New are: {', '.join(new_layers)}."
                )
        reported = 0.0

        def report(progress: Progress, name: str = "progress.json", **more: Any) -> None:
            nonlocal reported
            if more or time.monotonic() - reported > REPORT_SECONDS:
                steps = {"step": progress.step, "steps": progress.epochs * feed.steps_per_epoch}
                record = {"history": progress.history, "notes": trainer.notes()}
                storage.write_json(run.network(self.key, name), {**more, **steps, **record})
                reported = time.monotonic()

        finished = train_network(
            trainer,
            batches_from,
            feed.steps_per_epoch,
            [partial(feed.read, shard) for shard in self.validation],
            run.checkpoint(self.key),
            until=self.until,
            on_progress=report,
        )
        if rank_and_world()[0] == 0:
            report(trainer.progress, finished=finished)
            if finished and run.read("networks", self.key, "stage.json") is None:
                data = weights.encode(trainer.best_weights())
                storage.write_bytes(run.network(self.key, weights.file_name(data)), data)
                report(trainer.progress, "stage.json", format=STAGE_FORMAT, weights=weights.file_name(data))
        gathered(None)
