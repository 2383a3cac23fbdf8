"""A training worker's batches, decoded ahead of time by Ray Data on its own node, where the cache is."""

import math
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from omtseg.cluster import connection
from omtseg.errors import OmtsegError
from omtseg.models.distributed import rank_and_world
from omtseg.storage import OutageError
from omtseg.training.feed import Batch, Feed

BLOCK_BYTES = 48 << 20  # of batches that one loading task returns
BLOCKS_AT_ONCE = 2000  # in one Ray Dataset, whose planning time grows with their number
OWN_BLOCKS = 4  # that a worker loads itself, during the seconds that Ray Data takes to start
LOADERS_PER_GPU = 4
CLOSING_SECONDS = 8.0
SCHEDULING_SECONDS = 0.1  # as long as Ray Data itself waits while a task is running

_COLUMNS = {"images": np.float16, "labels": np.uint8}


def loaders_for(feed: Feed, device: torch.device, cpus: int) -> int:
    if device.type == "cuda":
        return LOADERS_PER_GPU
    # Fresh maps cost more than a training step, so they get a loader for each core.
    return cpus if feed.phase.sampling.fresh_views else 1


def streamed(feed: Feed, loaders: int, first_step: int) -> Iterator[Batch]:
    """This worker's share of each batch, from `first_step` to the end of the schedule."""
    rank, world = rank_and_world()
    view = feed.phase.view
    shape = (feed.phase.schedule.batch // world, *[view.side] * view.spatial_dims)
    block_steps = max(1, BLOCK_BYTES // (math.prod(shape) * (2 * len(feed.phase.task.sequences) + 1)))
    steps = range(first_step, feed.phase.schedule.epochs * feed.steps_per_epoch)
    own, later = steps[: OWN_BLOCKS * block_steps], steps[OWN_BLOCKS * block_steps :]
    ready: queue.Queue[Any] = queue.Queue(maxsize=1)
    done = threading.Event()
    pump = threading.Thread(target=_pump, args=(_blocks(feed, later, block_steps, loaders), ready, done), daemon=True)
    if later:
        pump.start()
    try:
        yield from feed.batches(own, rank, world)
        while later and (block := ready.get()) is not None:
            if isinstance(block, Exception):
                raise block
            if "error" in block.column_names:
                kind = OutageError if block["outage"][0].as_py() else OmtsegError
                raise kind(block["error"][0].as_py())
            for row in range(len(block)):
                images, labels = (np.frombuffer(block[name][row].as_buffer(), kind) for name, kind in _COLUMNS.items())
                seeds = block["seeds"][row].as_py()
                yield Batch(torch.tensor(images).view(*shape, -1), torch.tensor(labels).view(shape), seeds)
    finally:
        # A stream that is abandoned keeps its share of the cluster from the next stages for three minutes.
        done.set()
        deadline = time.monotonic() + CLOSING_SECONDS
        while pump.is_alive() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                ready.get(timeout=0.05)


def _pump(blocks: Generator[Any, None, None], ready: "queue.Queue[Any]", done: threading.Event) -> None:
    try:
        with closing(blocks):
            for block in blocks:
                if done.is_set():
                    return
                ready.put(block)
        ready.put(None)
    except Exception as error:
        ready.put(error)


def _blocks(feed: Feed, steps: range, block_steps: int, loaders: int) -> Generator[Any, None, None]:
    import ray.data
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Paced(ExecutionCallback):
        """Ray Data's scheduler spins whenever its output is full, which is nearly always, and would take a core."""

        last = 0.0

        def on_execution_step(self, executor: Any) -> None:
            time.sleep(max(0.0, self.last + SCHEDULING_SECONDS - time.monotonic()))
            self.last = time.monotonic()

    connection.configure_data()
    for start in range(0, len(steps), block_steps * BLOCKS_AT_ONCE):
        part = steps[start : start + block_steps * BLOCKS_AT_ONCE]
        rows = [{"first": first} for first in part[::block_steps]]
        dataset: Any = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.custom_execution_callback_classes = [Paced]
        options = dataset.context.execution_options
        options.preserve_order = True
        # Every worker has a stream of its own, and each would otherwise fill its share of the whole cluster's store.
        options.resource_limits = options.resource_limits.copy(object_store_memory=(2 * loaders + 2) * BLOCK_BYTES)
        dataset = dataset.map_batches(
            _Loader,
            fn_constructor_args=(feed, block_steps, part.stop, *rank_and_world()),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=loaders),
            num_cpus=0,  # the workers may hold every CPU, and a loader that asked for one would wait for ever
            label_selector=connection.on_this_node(),
        )
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


class _Loader:
    """An actor, because Ray ends a task's process after an idle second, and the next would import PyTorch again."""

    def __init__(self, feed: Feed, block_steps: int, last: int, rank: int, world: int) -> None:
        torch.set_num_threads(1)
        self.batches = partial(feed.batches, rank=rank, world=world)
        self.block_steps = block_steps
        self.last = last

    def __call__(self, rows: Any) -> Any:
        import pyarrow as pa

        blocks = [range(first, min(first + self.block_steps, self.last)) for first in rows["first"].tolist()]
        try:
            batches = list(self.batches(step for block in blocks for step in block))
        except OmtsegError as error:
            return pa.table({"error": [str(error)], "outage": [isinstance(error, OutageError)]})
        # Bytes, because pyarrow never releases a memoryview that it is given.
        columns = {
            name: pa.array([getattr(b, name).numpy().tobytes() for b in batches], pa.large_binary())
            for name in _COLUMNS
        }
        return pa.table({**columns, "seeds": [batch.seeds for batch in batches]})
