"""Run a function on many items: through Ray Data, or in this process when starting Ray would cost more."""

import pickle
import random
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from omtseg.cluster import connection, failed_tasks
from omtseg.cluster.machine import FULL_FOLDER_REMEDY
from omtseg.errors import OmtsegError
from omtseg.report.progress import progress
from omtseg.storage import OutageError

RAY_PAYS_FROM_SECONDS = 25.0  # of work; starting Ray and its workers costs about ten
RUNNING_RAY_PAYS_FROM_SECONDS = 4.0
TASK_SECONDS = 10.0  # a CPU idles for about 0.15 s between two tasks
SHORTEST_TASK_SECONDS = 0.3
GPU_TASK_ITEMS = 32  # they share what a task costs the driver
BLOCK_BYTES = 96 << 20  # a task passes its results on as soon as they are this large: about six 1 mm cases
READERS_PER_GPU = 4  # as many CPUs as this should have a task from the start
TIMED_ITEMS = 3  # on each CPU, before the tasks of a long job are sized. The first only warms the worker
LONG_JOB_ITEMS = 40  # for each CPU
MOST_OVERESTIMATE = 30  # of an item's seconds. The few that were timed may have had nothing to do
WORKER_DEATHS = 3  # with an item alone in its task, before it is given up
LOST = "the worker died each time that it took this case, most likely for lack of memory. Give the workers more."


@dataclass(frozen=True)
class Step:
    """One stage of a stream. It runs in CPU tasks, or `on_gpu` in an actor for each GPU."""

    function: Callable[[Any], Any]
    on_gpu: bool = False


def uses_ray(items: int, seconds_each: float) -> bool:
    if not connection.ray_allowed() or items < 2:
        return False
    worth_it = items * seconds_each >= (
        RUNNING_RAY_PAYS_FROM_SECONDS if connection.connected() else RAY_PAYS_FROM_SECONDS
    )
    return connection.on_cluster() or worth_it


def fan_out[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    *,
    seconds_each: float = 1.0,
    lost: Callable[[Item], Result] | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in any order. The function must catch what it can survive."""
    if uses_ray(len(items), seconds_each):
        yield from stream([Step(function)], items, description, seconds_each=seconds_each, lost=lost)
    elif items:
        with progress(description, len(items)) as update:
            for done, item in enumerate(items, 1):
                yield function(item)
                update(done)


def stream(
    steps: Sequence[Step],
    items: Sequence[Any],
    description: str,
    *,
    seconds_each: float = 1.0,
    lost: Callable[[Any], Any] | None = None,
) -> Iterator[Any]:
    """Pass each item through `steps` on Ray Data. `lost` gives the result of an item that keeps killing its worker."""
    connection.connect()
    connection.require(1, 1, 0, "Add a node with CPUs.")
    from ray.exceptions import OutOfDiskError, RayError

    job = _Job(steps, dict(enumerate(items)), description)
    with progress(description, len(items)) as update:
        try:
            with closing(job.results(seconds_each)) as results:
                for done, result in enumerate(results, 1):
                    yield result
                    update(done)
        except OutOfDiskError:
            raise OmtsegError(
                f"{description} failed: a node's temporary folder is full. {FULL_FOLDER_REMEDY}"
            ) from None
        except RayError as error:
            raise OmtsegError(
                f"{description} failed in Ray, through no fault of a case. {connection.SAME_SOFTWARE}\n{error}"
            ) from None
    if job.waiting and lost is None:
        raise OmtsegError(f"{description} failed for {len(job.waiting)} case(s): {LOST}")
    if lost is not None:
        yield from map(lost, job.waiting.values())


@dataclass
class _Job:
    """Items go through Ray Data in rounds, and each round takes up what those before it left `waiting`."""

    steps: Sequence[Step]
    waiting: dict[int, Any]
    description: str
    interrupted: bool = False  # whether the last round ended before every task had been tried
    warm_seconds: list[float] = field(default_factory=list)  # of the last round's first items, but none that led a task

    def results(self, seconds_each: float) -> Generator[Any, None, None]:
        on_gpu = any(step.on_gpu for step in self.steps)
        workers = max(1, READERS_PER_GPU * connection.slots(1, 1) if on_gpu else connection.slots(1))
        if not on_gpu and len(self.waiting) >= LONG_JOB_ITEMS * workers:
            timed = self._shuffled()[: TIMED_ITEMS * workers]
            yield from self._round([timed[worker::workers] for worker in range(workers)])
            seconds_each = max(fmean(self.warm_seconds or [seconds_each]), seconds_each / MOST_OVERESTIMATE)
        least, most = int(SHORTEST_TASK_SECONDS / seconds_each), int(TASK_SECONDS / seconds_each)
        if on_gpu:
            least, most = 1, GPU_TASK_ITEMS
        for _ in range(WORKER_DEATHS):
            yield from self._round(_tapering(self._shuffled(), workers, least=least, most=most))
            if not self.interrupted:
                break
        # A dying worker takes a whole task with it. Alone in theirs, only the items that kill workers fail again.
        for _ in range(WORKER_DEATHS):
            yield from self._round([[index] for index in self.waiting], alone=True)

    def _shuffled(self) -> list[int]:
        """Slow items, such as a rerun's new cases, often stand together, and must not share a task."""
        return random.Random(0).sample(list(self.waiting), len(self.waiting))

    def _round(self, tasks: Sequence[Sequence[int]], *, alone: bool = False) -> Generator[Any, None, None]:
        """Yield the results of the tasks that succeed. Failures that no loss explains are raised if they persist."""
        from ray.exceptions import ObjectLostError

        self.interrupted, self.warm_seconds = False, []
        errors: list[BaseException] = []
        if not tasks:
            return
        before, dataset = len(self.waiting), self._dataset(tasks, alone=alone)
        try:
            with failed_tasks.reporting(dataset, self.description, errors):
                for block in dataset.iter_batches(batch_format="pyarrow", batch_size=None):
                    yield from self._taken(_parcels(block))
        except ObjectLostError:  # a node was lost with results on it
            self.interrupted = True
        if alone or len(self.waiting) == before:
            for error in errors:
                if not failed_tasks.is_loss(error):
                    raise error

    def _taken(self, parcels: Sequence["_Parcel"]) -> Iterator[Any]:
        if len(self.warm_seconds) < 1000:
            self.warm_seconds += [parcel.seconds for parcel in parcels[1:]]
        for parcel in parcels:
            if parcel.error:
                raise parcel.error
            if parcel.index in self.waiting:
                del self.waiting[parcel.index]
                yield parcel.value

    def _dataset(self, tasks: Sequence[Sequence[int]], *, alone: bool) -> Any:
        import ray.data

        # Every task's input is stored from the start. It is mostly paths, which compress twentyfold.
        blocks = [_block([_Parcel(index, self.waiting[index]) for index in task], compressed=True) for task in tasks]
        dataset: Any = ray.data.from_blocks(blocks)
        dataset.context.target_max_block_size = BLOCK_BYTES
        dataset.context.execution_no_progress_timeout_s = -1  # a node may take longer than Ray's half hour to come
        for step in self.steps:
            if not step.on_gpu:
                apply = _Apply(step.function).__call__
                dataset = dataset.map_batches(apply, batch_format="pyarrow", batch_size=None, num_cpus=1, max_retries=0)
                continue
            pool = ray.data.ActorPoolStrategy(
                min_size=1,
                max_size=max(1, min(connection.slots(1, 1), len(tasks))),
                max_tasks_in_flight_per_actor=1 if alone else None,  # an actor's death also fails its queue
            )
            dataset = dataset.map_batches(
                _Apply,
                fn_constructor_args=[step.function],
                batch_format="pyarrow",
                batch_size=1,
                compute=pool,
                num_gpus=1,
                num_cpus=0,  # so that the actors can never starve the steps that feed them
                # Ray Data replaces a dead actor. If Ray restarted it, tasks in its queue could wait for ever.
                max_restarts=0,
                max_task_retries=-1,  # so a task fails only once the actor is known to be dead, and no other is sent
            )
        return dataset


def _tapering(indices: Sequence[int], workers: int, *, least: int, most: int) -> list[Sequence[int]]:
    """Long tasks save scheduling. They shorten towards the end, so that the workers finish together."""
    tasks, start, least = [], 0, max(1, min(least, len(indices) // (2 * workers)))
    while start < len(indices):
        size = max(least, min(most, (len(indices) - start) // (2 * workers)))
        tasks.append(indices[start : start + size])
        start += size
    return tasks


@dataclass
class _Parcel:
    """One item on its way through the steps."""

    index: int
    value: Any
    seconds: float = 0.0
    error: Exception | None = None


def _block(parcels: Sequence[_Parcel], *, compressed: bool = False) -> Any:
    """The items as one row, so that they stay together. These pickles pass only between this job's processes."""
    import pyarrow as pa

    content = pickle.dumps(parcels, pickle.HIGHEST_PROTOCOL)
    column, cell = ("compressed", zlib.compress(content, 1)) if compressed else ("plain", content)
    return pa.table({column: pa.array([cell], pa.large_binary())})


def _parcels(block: Any) -> list[_Parcel]:
    cells = (cell.as_buffer() for cell in block.column(0))
    contents = map(zlib.decompress, cells) if "compressed" in block.column_names else cells
    return [parcel for content in contents for parcel in pickle.loads(content)]


class _Apply:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, block: Any) -> Iterator[Any]:
        """A row for each item. Ray Data gathers the rows into blocks."""
        parcels = deque(_parcels(block))
        while parcels:
            parcel = parcels.popleft()  # so that no result stays in memory until the task ends
            started = time.monotonic()
            try:
                if not parcel.error:
                    parcel.value = self.function(parcel.value)
            except Exception as error:
                error.add_note(f"On a worker:\n{traceback.format_exc()}")
                parcel.value, parcel.error = None, error
            parcel.seconds += time.monotonic() - started
            yield _block([parcel])
            if parcel.error:  # the job is about to end, and in an outage each further item would wait for a minute
                return


def explain(error: Exception) -> str:
    """What to tell the user about an error that ended one case. One that would end every case is raised again."""
    if isinstance(error, OutageError | ImportError):
        raise error
    return str(error) if isinstance(error, OmtsegError) else f"{type(error).__name__}: {error}"
