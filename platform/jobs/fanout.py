"""Run a function on many items: through Ray Data, or in this process when starting Ray would cost more."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from omtseg.errors import OmtsegError
from omtseg.jobs import cluster
from omtseg.jobs.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

RAY_PAYS_FROM_SECONDS = 25.0  # of work; starting Ray and its workers costs about ten
TASK_SECONDS = 4.0
WORKER_DEATHS = 3  # before an item is given up
LOST = "the worker died each time that it took this case, most likely for lack of memory. Give the workers more."


@dataclass(frozen=True)
class Step:
    """One stage of a stream. With `gpus`, it runs in actors that each hold that share of a GPU."""

    function: Callable[[Any], Any]
    gpus: float | None = None


def uses_ray(items: int, seconds_each: float) -> bool:
    if not cluster.ray_allowed() or items < 2:
        return False
    worth_it = items * seconds_each >= (TASK_SECONDS if cluster.connected() else RAY_PAYS_FROM_SECONDS)
    return cluster.on_cluster() or worth_it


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
    cluster.connect()
    cluster.require(1, 1, 0, "Add a node with CPUs.")
    waiting = dict(enumerate(items))
    # Tasks are short enough that the last ones end together.
    per_task = max(1, min(int(TASK_SECONDS / seconds_each), len(items) // (8 * cluster.slots(1))))
    with progress(description, len(items)) as update:
        # A dying worker takes a whole task with it, so a second pass gives each leftover a task of its own.
        for size in (per_task if len(steps) == 1 else 1, 1):
            for index, result in _run(steps, dict(waiting), size) if waiting else ():
                if isinstance(result, _Raised):
                    raise result.error
                if index in waiting:
                    del waiting[index]
                    yield result
                    update(len(items) - len(waiting))
    if waiting and lost is None:
        raise OmtsegError(f"{description} failed for {len(waiting)} case(s): {LOST}")
    if lost is not None:
        yield from map(lost, waiting.values())


@dataclass(frozen=True)
class _Raised:
    error: Exception


class _Apply:
    """Rows carry any Python value as bytes. These pickles pass only between this job's own processes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        results = [pickle.dumps(self._result(pickle.loads(cell.as_buffer()))) for cell in batch["value"]]
        return pa.table({"index": batch["index"], "value": pa.array(results, pa.large_binary())})

    def _result(self, value: Any) -> Any:
        try:
            return value if isinstance(value, _Raised) else self.function(value)
        except Exception as error:
            return _Raised(error)


def _run(steps: Sequence[Step], items: Mapping[int, Any], per_task: int) -> Iterator[tuple[int, Any]]:
    import ray.data

    rows = [{"index": index, "value": pickle.dumps(item)} for index, item in items.items()]
    dataset = ray.data.from_items(rows, override_num_blocks=math.ceil(len(rows) / per_task))
    dataset.context.max_errored_blocks = -1
    options: dict[str, Any] = {"batch_format": "pyarrow", "batch_size": None}
    for step in steps:
        if step.gpus is None:
            apply = _Apply(step.function).__call__
            dataset = dataset.map_batches(apply, num_cpus=1, max_retries=WORKER_DEATHS, **options)
        else:
            # The actors reserve no CPU, so they can never starve the steps that feed them.
            pool = ray.data.ActorPoolStrategy(min_size=1, max_size=max(1, min(cluster.slots(1, 1), len(rows))))
            actors = {"compute": pool, "num_gpus": step.gpus, "num_cpus": 0, "max_task_retries": WORKER_DEATHS}
            dataset = dataset.map_batches(_Apply, fn_constructor_args=[step.function], **actors, **options)
    for batch in dataset.iter_batches(**options):
        for index, value in zip(batch["index"].to_pylist(), batch["value"].to_pylist(), strict=True):
            yield index, pickle.loads(value)


def explain(error: Exception) -> str:
    """What to tell the user about an error that ended one case."""
    return str(error) if isinstance(error, OmtsegError) else f"{type(error).__name__}: {error}"
