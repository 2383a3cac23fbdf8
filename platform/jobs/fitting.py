"""Fit one network on Ray Train, fed by Ray Data."""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from omtseg.config.settings import Settings
from omtseg.data import storage
from omtseg.data.feed import Batch, Feed
from omtseg.data.views import build_view
from omtseg.errors import OmtsegError
from omtseg.jobs import cluster
from omtseg.jobs.progress import say
from omtseg.jobs.run import Run
from omtseg.models import weights
from omtseg.models.assembly import pick_device
from omtseg.models.distributed import gathered, rank_and_world
from omtseg.models.fit import fit
from omtseg.models.trainer import Progress, Trainer

STAGE_FORMAT = 1
RESTARTS = 5
REPORT_SECONDS = 3.0
BLOCK_BYTES = 48 << 20  # of batches that one loading task returns
BLOCKS_AT_ONCE = 2000  # in one Ray Dataset, whose planning time grows with their number
LOADERS_PER_GPU = 4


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
    start = weights.read(job.start[0])[job.start[1]] if job.start else None
    trainer = Trainer(feed.settings, device, net0=job.net0, trust_code=job.trust_code, start=start)
    reported = 0.0

    def report(progress: Progress, name: str = "progress.json", **more: Any) -> None:
        nonlocal reported
        if more or time.monotonic() - reported > REPORT_SECONDS:
            steps = {"step": progress.step, "steps": progress.epochs * feed.steps_per_epoch}
            storage.write_json(run.network(job.key, name), {**more, **steps, "history": progress.history})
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


def worker_size(settings: Settings, at_once: int = 1) -> tuple[int, int]:
    """The CPUs and GPUs of each worker, when `at_once` networks train side by side. Refuses what cannot be met."""
    train = settings.train
    gpus = int(cluster.wants_gpu(train.device))
    cpus = train.cpus or 1
    if not (gpus or train.cpus):
        largest = max(group.cpus for group in cluster.node_groups())
        cpus = next((n for n in range(largest, 0, -1) if cluster.slots(n) >= train.workers * at_once), 1)
    cluster.require(train.workers, cpus, gpus, "Lower train.workers or train.cpus, set train.device, or add nodes.")
    return cpus, gpus


def capacity(settings: Settings) -> int:
    """How many networks the cluster can train at once."""
    if not cluster.ray_allowed():
        return 1
    cluster.connect()
    cpus, gpus = worker_size(settings, at_once=1 << 30)
    return cluster.slots(cpus, gpus) // settings.train.workers


def fit_network(job: FitJob, at_once: int = 1) -> None:
    """Train on the cluster. After a lost worker or node, start again from the last checkpoint."""
    settings = job.feed.settings
    if not cluster.ray_allowed():
        fit_here(job, pick_device(settings.train.device))
        storage.remove_tree(job.feed.cache)
        return
    cluster.connect()
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    failures, furthest = 0, 0
    while True:
        cpus, gpus = worker_size(settings, at_once)
        scaling = ScalingConfig(
            num_workers=settings.train.workers, use_gpu=bool(gpus), resources_per_worker={"CPU": cpus}
        )
        # Checkpoints go through our own storage, so Ray Train's folder holds nothing to keep.
        with tempfile.TemporaryDirectory(prefix="omtseg-train-", ignore_cleanup_errors=True) as scratch:
            config = RunConfig(name=f"omtseg-{job.key}-{uuid.uuid4().hex[:6]}", storage_path=scratch)
            try:
                loop = {"job": job, "cpus": cpus, "gpus": gpus}
                TorchTrainer(_work, train_loop_config=loop, scaling_config=scaling, run_config=config).fit()
                return
            except TrainingFailedError as error:
                for cause in getattr(error, "worker_failures", {}).values():
                    if isinstance(cause := getattr(cause, "_base_exc", cause), OmtsegError):
                        raise cause from None
                step = (job.run.read("networks", job.key, "progress.json") or {}).get("step", 0)
                failures, furthest = 1 if step > furthest else failures + 1, max(step, furthest)
                if failures >= RESTARTS:
                    raise OmtsegError(f"Training failed {failures} times at the same place. {error}") from None
                say("A training worker was lost. Starting again from the last checkpoint.")


def _work(config: dict[str, Any]) -> None:
    import ray.train.torch

    job: FitJob = config["job"]
    torch.set_num_threads(config["cpus"])
    if rank_and_world()[1] == 1:
        torch.distributed.destroy_process_group()  # its rendezvous port listens on every interface, with no token
    torch.backends.cudnn.benchmark = True
    device = ray.train.torch.get_device() if config["gpus"] else torch.device("cpu")
    assert isinstance(device, torch.device)
    # Fresh maps cost more than a training step, so they get a loader for each core.
    loaders = LOADERS_PER_GPU if config["gpus"] else config["cpus"] if job.feed.settings.train.fresh_views else 1
    fit_here(job, device, partial(_stream, job.feed, loaders))
    storage.remove_tree(job.feed.cache)


def _stream(feed: Feed, loaders: int, first_step: int) -> Iterator[Batch]:
    """This worker's batches, decoded ahead of time by Ray Data tasks on its own node, where the cache is."""
    import ray
    import ray.data

    cluster.configure_data()
    rank, world = rank_and_world()
    view = build_view(feed.settings)
    shape = (feed.schedule.batch // world, *[view.side] * view.spatial_dims)
    channels = len(feed.settings.data.modalities)
    block_steps = max(1, BLOCK_BYTES // (int(np.prod(shape)) * (2 * channels + 1)))
    last = feed.schedule.epochs * feed.steps_per_epoch
    for start in range(first_step, last, block_steps * BLOCKS_AT_ONCE):
        steps = range(start, min(start + block_steps * BLOCKS_AT_ONCE, last))
        blocks = -(-len(steps) // block_steps)
        dataset = ray.data.from_items([{"block": block} for block in range(blocks)], override_num_blocks=blocks)
        dataset.context.execution_options.preserve_order = True
        dataset = dataset.map_batches(
            partial(_load, feed, steps, block_steps, rank, world),
            batch_size=None,
            compute=ray.data.TaskPoolStrategy(size=loaders),
            num_cpus=0,  # the workers may hold every CPU, and a loader that asked for one would wait for ever
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for row in range(len(block)):
                if error := block["error"][row].as_py():
                    raise OmtsegError(error)
                images, depths = (np.frombuffer(block[name][row].as_buffer(), kind) for name, kind in _COLUMNS.items())
                yield Batch(
                    torch.tensor(images).view(*shape, -1), torch.tensor(depths).view(shape), block["seeds"][row].as_py()
                )


_COLUMNS = {"images": np.float16, "depths": np.uint8}


def _load(feed: Feed, steps: range, block_steps: int, rank: int, world: int, rows: Any) -> Any:
    import pyarrow as pa

    torch.set_num_threads(1)
    wanted = [step for block in rows["block"].tolist() for step in steps[block * block_steps :][:block_steps]]
    try:
        batches = list(feed.batches(wanted, rank, world))
    except (OmtsegError, FileNotFoundError) as error:
        return pa.table({"error": [f"A shard could not be read: {error}"]})
    columns = {
        name: pa.array([getattr(b, name).numpy().data.cast("B") for b in batches], pa.large_binary())
        for name in _COLUMNS
    }
    return pa.table({**columns, "seeds": [batch.seeds for batch in batches], "error": [""] * len(batches)})


def cache_folder(key: str) -> str:
    """Where each node keeps copies of one network's remote shards while it trains."""
    return os.path.join(tempfile.gettempdir(), f"omtseg-shards-{os.getuid()}-{key}")
