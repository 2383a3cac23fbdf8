"""Run a function on many items: through Ray Data, or in this process when starting Ray would cost more."""

import pickle
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from omtseg.cluster import connection
from omtseg.cluster.machine import FULL_FOLDER_REMEDY
from omtseg.errors import OmtsegError
from omtseg.report.progress import progress
from omtseg.storage import OutageError

Item = TypeVar("Item")
Result = TypeVar("Result")

RAY_PAYS_FROM_SECONDS = 25.0  # of work; starting Ray and its workers costs about ten
RUNNING_RAY_PAYS_FROM_SECONDS = 4.0
TASK_SECONDS = 10.0  # a CPU idles for about 0.15 s between two tasks
WORKER_DEATHS = 3  # before an item is given up
LOST = "the worker died each time that it took this case, most likely for lack of memory. Give the workers more."
SAME_SOFTWARE = connection.SAME_SOFTWARE


@dataclass(frozen=True)
class Step:
    """One stage of a stream. With `gpus`, it runs in actors that each hold that share of a GPU."""

    function: Callable[[Any], Any]
    gpus: float | None = None


def uses_ray(items: int, seconds_each: float) -> bool:
    if not connection.ray_allowed() or items < 2:
        return False
    worth_it = items * seconds_each >= (
        RUNNING_RAY_PAYS_FROM_SECONDS if connection.connected() else RAY_PAYS_FROM_SECONDS
    )
    return connection.on_cluster() or worth_it


def fan_out(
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

    waiting = dict(enumerate(items))
    with progress(description, len(items)) as update:
        try:
            # A dying worker takes a whole task with it, and Ray Data does not say why. So leftovers go one by one.
            for attempt in (partial(_streamed, seconds_each=seconds_each), _singly):
                with closing(attempt(steps, waiting)) as results:
                    for index, result in results:
                        if isinstance(result, _Raised):
                            raise result.error
                        if index in waiting:
                            del waiting[index]
                            yield result
                            update(len(items) - len(waiting))
        except OutOfDiskError:
            raise OmtsegError(
                f"{description} failed: a node's temporary folder is full. {FULL_FOLDER_REMEDY}"
            ) from None
        except RayError as error:
            raise OmtsegError(
                f"{description} failed in Ray, through no fault of a case. {SAME_SOFTWARE}\n{error}"
            ) from None
    if waiting and lost is None:
        raise OmtsegError(f"{description} failed for {len(waiting)} case(s): {LOST}")
    if lost is not None:
        yield from map(lost, waiting.values())


@dataclass(frozen=True)
class _Raised:
    error: Exception


def _applied(function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return value if isinstance(value, _Raised) else function(value)
    except Exception as error:
        error.add_note(f"On a worker:\n{traceback.format_exc()}")
        return _Raised(error)


class _Apply:
    """Rows carry any Python value as bytes. These pickles pass only between this job's own processes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, batch: Any) -> Any:
        results = {}
        for index, cell in zip(batch["index"].to_pylist(), batch["value"], strict=True):
            results[index] = _applied(self.function, pickle.loads(cell.as_buffer()))
            if isinstance(results[index], _Raised):
                break  # the job is about to end, and in an outage each further item would wait for a minute
        return _table(results)


def _table(values: Mapping[int, Any]) -> Any:
    import pyarrow as pa

    cells = pa.array([pickle.dumps(value) for value in values.values()], pa.large_binary())
    return pa.table({"index": list(values), "value": cells})


def _streamed(
    steps: Sequence[Step], waiting: Mapping[int, Any], seconds_each: float
) -> Generator[tuple[int, Any], None, None]:
    """Results from Ray Data. `waiting` shrinks as the caller takes them, and failed tasks' items stay in it."""
    from ray.exceptions import ObjectLostError

    per_task = max(1, int(TASK_SECONDS / seconds_each)) if len(steps) == 1 else 1
    for _ in range(WORKER_DEATHS if waiting else 0):
        with suppress(ObjectLostError):  # a node was lost with results on it
            for batch in _dataset(steps, waiting, per_task).iter_batches(batch_format="pyarrow", batch_size=None):
                for index, value in zip(batch["index"].to_pylist(), batch["value"].to_pylist(), strict=True):
                    yield index, pickle.loads(value)
            return


def _dataset(steps: Sequence[Step], items: Mapping[int, Any], per_task: int) -> Any:
    import ray.data

    # Long tasks save scheduling. They shorten towards the end, so that the workers finish together.
    blocks, queue, left, shares = [], iter(items.items()), len(items), 2 * connection.slots(1)
    while left:
        blocks.append(_table(dict(islice(queue, max(1, min(per_task, left // shares))))))
        left -= len(blocks[-1])
    dataset: Any = ray.data.from_arrow(blocks)
    dataset.context.max_errored_blocks = -1
    options: dict[str, Any] = {"batch_format": "pyarrow", "batch_size": None}
    for step in steps:
        if step.gpus is None:
            dataset = dataset.map_batches(_Apply(step.function).__call__, num_cpus=1, max_retries=1, **options)
        else:
            # The actors reserve no CPU, so they can never starve the steps that feed them.
            pool = ray.data.ActorPoolStrategy(min_size=1, max_size=max(1, min(connection.slots(1, 1), len(items))))
            actors = {"compute": pool, "num_gpus": step.gpus, "num_cpus": 0, "max_task_retries": 1}
            one_by_one = options | {"batch_size": 1}  # with GPUs, Ray Data insists on a size
            dataset = dataset.map_batches(_Apply, fn_constructor_args=[step.function], **actors, **one_by_one)
    return dataset


def _singly(steps: Sequence[Step], waiting: Mapping[int, Any]) -> Generator[tuple[int, Any], None, None]:
    """Results from one plain task an item. Those that kill their workers are left out; any other failure is raised."""
    import ray
    from ray import exceptions

    deaths = (exceptions.WorkerCrashedError, exceptions.OutOfMemoryError, exceptions.NodeDiedError)
    gpus = max(step.gpus or 0 for step in steps)
    # Without a strategy, a sweep's tasks would join their trial's placement group, which holds no CPU.
    task = ray.remote(_through).options(
        num_cpus=1, num_gpus=gpus, max_retries=WORKER_DEATHS - 1, scheduling_strategy="DEFAULT"
    )
    queue = iter(list(waiting.items()))
    running: dict[Any, int] = {}
    while True:
        room = max(0, connection.slots(1, int(gpus > 0)) - len(running)) or int(not running)
        running |= {task.remote(steps, item): index for index, item in islice(queue, room)}
        if not running:
            return
        done = ray.wait(list(running))[0][0]
        index = running.pop(done)
        with suppress(*deaths):
            yield index, ray.get(done)


def _through(steps: Sequence[Step], value: Any) -> Any:
    for step in steps:
        value = _applied(step.function, value)
    return value


def explain(error: Exception) -> str:
    """What to tell the user about an error that ended one case. One that would end every case is raised again."""
    if isinstance(error, OutageError | ImportError):
        raise error
    return str(error) if isinstance(error, OmtsegError) else f"{type(error).__name__}: {error}"
