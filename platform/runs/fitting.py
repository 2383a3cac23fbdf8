"""Fit one network on Ray Train, fed by Ray Data."""

import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omtseg import storage
from omtseg.cluster import connection
from omtseg.cluster.fanout import SAME_SOFTWARE
from omtseg.cluster.loading import LOADERS_PER_GPU, streamed
from omtseg.config.settings import Schedule, Settings
from omtseg.errors import InputError, OmtsegError
from omtseg.models import weights
from omtseg.models.devices import pick_device
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.report.progress import say
from omtseg.runs.folder import Run
from omtseg.storage.outputs import require_shared
from omtseg.training.feed import Batch, Feed
from omtseg.training.loop import fit
from omtseg.training.shard_cache import remove_cache, temporary_cache
from omtseg.training.trainer import Progress, Trainer

STAGE_FORMAT = 1
RESTARTS = 5
REPORT_SECONDS = 3.0


@dataclass(frozen=True)
class FitJob:
    """All that a worker needs. It reads and writes only through `run`, so workers share no disk."""

    run: Run
    key: str
    feed: Feed
    validation: tuple[str, ...]
    net0: bool
    start: tuple[str, str] | None  # a weights file and its group
    trust_code: bool
    until: float = 1.0


def fit_here(job: FitJob, device: torch.device, batches_from: Callable[[int], Iterator[Batch]] | None = None) -> None:
    """Train in this process, alone or as one of a group. The last file written is the stage's manifest."""
    feed, run = job.feed, job.run
    require_shared(run.folder)
    start = weights.read(job.start[0])[job.start[1]] if job.start else None
    trainer = Trainer(feed.settings, device, net0=job.net0, trust_code=job.trust_code, start=start)
    reported = 0.0

    def report(progress: Progress, name: str = "progress.json", **more: Any) -> None:
        nonlocal reported
        if more or time.monotonic() - reported > REPORT_SECONDS:
            steps = {"step": progress.step, "steps": progress.epochs * feed.steps_per_epoch}
            record = {"history": progress.history, "notes": trainer.notes()}
            storage.write_json(run.network(job.key, name), {**more, **steps, **record})
            reported = time.monotonic()

    finished = fit(
        trainer,
        batches_from or (lambda step: feed.batches(range(step, 1 << 62))),
        feed.steps_per_epoch,
        [partial(feed.read, shard) for shard in job.validation],
        run.checkpoint(job.key),
        # Net0 shapes the phase II samples, so no validation label may choose its weights.
        select=not job.net0,
        until=job.until,
        on_progress=report,
    )
    if rank_and_world()[0] == 0:
        report(trainer.progress, finished=finished)
        if finished and run.read("networks", job.key, "stage.json") is None:
            data = weights.encode(trainer.best_weights())
            storage.write_bytes(run.network(job.key, weights.file_name(data)), data)
            report(trainer.progress, "stage.json", format=STAGE_FORMAT, weights=weights.file_name(data))
    gathered(None)


def check_workers(settings: Settings) -> None:
    if settings.train.workers > 1 and not connection.ray_allowed():
        raise InputError(f"train.workers is {settings.train.workers}, which needs Ray. Unset {connection.NO_RAY}.")


def worker_size(settings: Settings, schedule: Schedule, at_once: int) -> tuple[int, int]:
    """The CPUs and GPUs of each worker, when `at_once` networks train side by side. Refuses what cannot be met."""
    train = settings.train
    if schedule.max_minutes:
        at_once = 1  # fewer CPUs would mean fewer epochs
    gpus = int(connection.wants_gpu(train.device))
    cpus = train.cpus or 1
    if not (gpus or train.cpus):
        largest = max(group.cpus for group in connection.node_groups())
        cpus = next((n for n in range(largest, 0, -1) if connection.slots(n) >= train.workers * at_once), 1)
    # The result does not depend on the number of workers, so those that survive a lost node can do it all.
    fewest = max(1, train.workers - connection.lost_slots(cpus, gpus))
    connection.require(fewest, cpus, gpus, "Lower train.workers or train.cpus, set train.device, or add nodes.")
    return cpus, gpus


def capacity(settings: Settings) -> int:
    """How many networks the cluster can train at once."""
    if not connection.ray_allowed():
        return 1
    connection.connect()
    cpus, gpus = worker_size(settings, settings.train, at_once=1 << 30)
    return max(1, connection.slots(cpus, gpus) // settings.train.workers)


def fit_network(job: FitJob, at_once: int = 1) -> None:
    """Train on the cluster. After a lost worker or node, start again from the last checkpoint."""
    if not connection.ray_allowed():
        _fit_and_tidy(job, pick_device(job.feed.settings.train.device))
        return
    connection.connect()
    from ray.exceptions import RayActorError
    from ray.train import TrainingFailedError
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    failures, furthest = 0, 0
    while job.run.read("networks", job.key, "stage.json") is None:
        try:
            # In the main thread, Ray Train would turn Ctrl-C into a successful exit.
            connection.side_by_side([partial(_fit_on_ray, job, at_once)], 1)
            return
        except (TrainingFailedError, RayActorError) as error:
            causes = _causes(error)
        except KeyboardInterrupt:
            remove_cache(job.feed.cache)  # at once on this machine. Each worker's goes when Ray ends that worker
            raise
        if isinstance(causes[0], WorkerGroupStartupTimeoutError):
            say("Waiting for the cluster to free or add the training workers' CPUs and GPUs.")
            continue
        _raise_if_lasting(causes)
        step = (job.run.read_rebuildable("networks", job.key, "progress.json") or {}).get("step", 0)
        failures, furthest = 1 if step > furthest else failures + 1, max(step, furthest)
        reason = f"{type(causes[0]).__name__}: {causes[0]}"
        if failures >= RESTARTS:
            raise OmtsegError(f"Training failed {failures} times at the same place. {reason}")
        say(f"A training worker was lost ({textwrap.shorten(reason, 160)}). Starting again from the last checkpoint.")


def _causes(error: Exception) -> list[BaseException]:
    """The errors that Ray Train has wrapped: the workers' own, or else its controller's."""
    failures = getattr(error, "worker_failures", {}).values() or [getattr(error, "controller_failure", error)]
    return [
        getattr(failure, "_base_exc", None) or getattr(failure, "health_check_failure", failure) for failure in failures
    ]


def _raise_if_lasting(causes: list[BaseException]) -> None:
    """Raise any failure that a restart would only repeat."""
    for cause in causes:
        if isinstance(cause, OmtsegError):
            raise cause from None
        if isinstance(cause, ImportError):
            raise OmtsegError(f"A training worker could not start: {cause}. {SAME_SOFTWARE}")


def _out_of_memory(job: FitJob) -> OmtsegError:
    key = "net0.batch" if job.net0 else "train.batch"
    return OmtsegError(
        f"A GPU ran out of memory with {key}={job.feed.schedule.batch}. Run the command again with a lower one, or "
        "share it among more train.workers. The shards are kept."
    )


def _fit_on_ray(job: FitJob, at_once: int) -> None:
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    wanted = job.feed.settings.train.workers
    cpus, gpus = worker_size(job.feed.settings, job.feed.schedule, at_once)
    room = min(wanted, connection.slots(cpus, gpus))
    workers = max((count for count in range(1, room + 1) if job.feed.schedule.batch % count == 0), default=1)
    if workers < wanted:
        say(f"The cluster has lost a node, so {workers} worker(s) will share the batch in place of {wanted}.")
    # One worker needs no process group, whose rendezvous port listens on every interface and has no token.
    kind: Any = DataParallelTrainer
    if workers > 1:
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        kind = TorchTrainer
    scaling = ScalingConfig(num_workers=workers, use_gpu=bool(gpus), resources_per_worker={"CPU": cpus})
    # Checkpoints go through our own storage, so Ray Train's folder holds nothing to keep.
    with tempfile.TemporaryDirectory(prefix="omtseg-train-", ignore_cleanup_errors=True) as scratch:
        config = RunConfig(
            name=f"omtseg-{job.key}-{uuid.uuid4().hex[:6]}",
            storage_path=scratch,
            # Every retry is ours, so that each one looks again at what the cluster can hold.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        )
        # A closure reaches only the workers. A config would make the controller import PyTorch too.
        kind(lambda: _work(job, cpus, gpus), scaling_config=scaling, run_config=config).fit()


def _work(job: FitJob, cpus: int, gpus: int) -> None:
    torch.set_num_threads(cpus)
    torch.backends.cudnn.benchmark = True
    device = pick_device("cuda" if gpus else "cpu")  # a worker that holds a GPU must never settle for one CPU thread
    if device.type == "cuda":
        import ray.train.torch

        device = ray.train.torch.get_devices()[0]
        torch.cuda.set_device(device)
    # Fresh maps cost more than a training step, so they get a loader for each core.
    loaders = LOADERS_PER_GPU if gpus else cpus if job.feed.settings.train.fresh_views else 1
    _fit_and_tidy(job, device, partial(streamed, job.feed, loaders))


def _fit_and_tidy(
    job: FitJob, device: torch.device, batches_from: Callable[[int], Iterator[Batch]] | None = None
) -> None:
    remote = storage.is_remote(job.run.folder)
    try:
        with temporary_cache(job.feed.cache) if remote else nullcontext():
            fit_here(job, device, batches_from)
    except torch.OutOfMemoryError:
        raise _out_of_memory(job) from None
    except FileNotFoundError as error:
        raise OmtsegError(f"A file was removed during training ({error}). Run the command again.") from None
