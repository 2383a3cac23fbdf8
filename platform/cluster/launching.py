"""Launch a training function on Ray Train's workers, and again after one is lost."""

import tempfile
import textwrap
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omtseg.cluster import connection
from omtseg.config.settings import Schedule, TrainSettings
from omtseg.errors import InputError, OmtsegError
from omtseg.models.devices import pick_device
from omtseg.report.progress import say

RESTARTS = 5

# What each worker runs. It is given its device, and the CPUs that Ray has reserved for it, or None without Ray.
WorkerFunction = Callable[[torch.device, int | None], None]


@dataclass(frozen=True)
class Workers:
    """The workers that one network asks for."""

    count: int
    cpus: int | None  # of each. None shares out the cluster
    device: str
    batch: int  # of all together
    time_limited: bool

    @classmethod
    def of(cls, train: TrainSettings, schedule: Schedule) -> "Workers":
        return cls(train.workers, train.cpus, train.device, schedule.batch, time_limited=bool(schedule.max_minutes))

    def require_ray(self) -> None:
        if self.count > 1 and not connection.ray_allowed():
            raise InputError(f"train.workers is {self.count}, which needs Ray. Unset {connection.NO_RAY}.")

    def size(self, at_once: int) -> tuple[int, int]:
        """The CPUs and GPUs of each, when `at_once` networks train side by side. Refuses what cannot be met."""
        if self.time_limited:
            at_once = 1  # fewer CPUs would mean fewer epochs
        gpus = int(connection.wants_gpu(self.device))
        cpus = self.cpus or 1
        if not (gpus or self.cpus):
            largest = max(group.cpus for group in connection.node_groups())
            cpus = next((n for n in range(largest, 0, -1) if connection.slots(n) >= self.count * at_once), 1)
        # The result does not depend on the number of workers, so those that survive a lost node can do it all.
        fewest = max(1, self.count - connection.lost_slots(cpus, gpus))
        connection.require(fewest, cpus, gpus, "Lower train.workers or train.cpus, set train.device, or add nodes.")
        return cpus, gpus

    def capacity(self) -> int:
        """How many such networks the cluster can train at once."""
        if not connection.ray_allowed():
            return 1
        connection.connect()
        return max(1, connection.slots(*self.size(at_once=1 << 30)) // self.count)


def launch(
    work: WorkerFunction, workers: Workers, *, name: str, at_once: int, saved_step: Callable[[], int | None]
) -> None:
    """Run `work`, which resumes by itself, to its end. `saved_step` is how far it has come, or None at the end."""
    if not connection.ray_allowed():
        work(pick_device(workers.device), None)
        return
    connection.connect()
    from ray.exceptions import RayActorError
    from ray.train import TrainingFailedError
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    failures_here, furthest = 0, 0
    while saved_step() is not None:
        try:
            # In the main thread, Ray Train would turn Ctrl-C into a successful exit.
            connection.side_by_side([partial(_launch_once, work, workers, name, at_once)], 1)
            return
        except (TrainingFailedError, RayActorError) as error:
            causes = _causes(error)
        if isinstance(causes[0], WorkerGroupStartupTimeoutError):
            say("Waiting for the cluster to free or add the training workers' CPUs and GPUs.")
            continue
        _raise_if_lasting(causes)
        if (step := saved_step() or 0) > furthest:
            failures_here, furthest = 0, step
        failures_here += 1
        reason = f"{type(causes[0]).__name__}: {causes[0]}"
        if failures_here >= RESTARTS:
            raise OmtsegError(f"Training failed {failures_here} times at the same place. {reason}")
        say(f"A training worker was lost ({textwrap.shorten(reason, 160)}). Starting again from the last checkpoint.")


def report_metrics(row: Mapping[str, Any]) -> None:
    """Give Ray Train a row of history. Every worker must call it, equally often."""
    import ray.train

    ray.train.report(dict(row))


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
            raise OmtsegError(f"A training worker could not start: {cause}. {connection.SAME_SOFTWARE}")


def _launch_once(work: WorkerFunction, workers: Workers, name: str, at_once: int) -> None:
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    cpus, gpus = workers.size(at_once)
    room = min(workers.count, connection.slots(cpus, gpus))
    count = max((count for count in range(1, room + 1) if workers.batch % count == 0), default=1)
    if count < workers.count:
        say(f"The cluster has lost a node, so {count} worker(s) will share the batch in place of {workers.count}.")
    # One worker needs no process group, whose rendezvous port listens on every interface and has no token.
    kind: Any = DataParallelTrainer
    if count > 1:
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        kind = TorchTrainer
    scaling = ScalingConfig(num_workers=count, use_gpu=bool(gpus), resources_per_worker={"CPU": cpus})
    # Checkpoints go through our own storage, so Ray Train's folder holds nothing to keep.
    with tempfile.TemporaryDirectory(prefix="omtseg-train-", ignore_cleanup_errors=True) as scratch:
        config = RunConfig(
            name=f"omtseg-{name}-{uuid.uuid4().hex[:6]}",
            storage_path=scratch,
            # Every retry is ours, so that each one looks again at what the cluster can hold.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        )
        # A closure reaches only the workers. A config would make the controller import PyTorch too.
        kind(lambda: _on_worker(work, cpus, gpus), scaling_config=scaling, run_config=config).fit()


def _on_worker(work: WorkerFunction, cpus: int, gpus: int) -> None:
    torch.set_num_threads(cpus)
    torch.backends.cudnn.benchmark = True
    device = pick_device("cuda" if gpus else "cpu")  # a worker that holds a GPU must never settle for one CPU thread
    if device.type == "cuda":
        import ray.train.torch

        device = ray.train.torch.get_devices()[0]
        torch.cuda.set_device(device)
    work(device, cpus)
