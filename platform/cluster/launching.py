"""Launch a training function on Ray Train's workers, and again after one is lost."""

import math
import tempfile
import textwrap
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omtseg.cluster import connection, threads
from omtseg.config.settings import Schedule, TrainSettings
from omtseg.errors import InputError, OmtsegError
from omtseg.models.devices import pick_device
from omtseg.report.progress import say

RESTARTS = 5
REPORT_SECONDS = 1.0  # Ray Train takes a report only when it polls, and holds up a worker whose reports come faster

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

    def sharing_the_batch(self, cpus: int, gpus: int) -> int:
        """How many of this size to start: `count`, or else the most that fit and divide the batch."""
        room = min(self.count, connection.slots(cpus, gpus))
        return max((count for count in range(1, room + 1) if self.batch % count == 0), default=1)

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
    from ray.train import ControllerError, TrainingFailedError

    failures_here, furthest, interruptions = 0, 0, threads.interruptions
    while saved_step() is not None:
        try:
            # In the main thread, Ray Train would turn Ctrl-C into a successful exit.
            threads.side_by_side([partial(_launch_once, work, workers, name, at_once)], 1)
            return
        except (TrainingFailedError, RayActorError) as error:
            if threads.interruptions != interruptions:
                raise OmtsegError("Training was interrupted.") from None
            if isinstance(error, ControllerError) and not _has_room(workers, at_once):
                say("Waiting for the cluster to free or add the training workers' CPUs and GPUs.")
                continue
            causes = _causes(error)
        _raise_if_lasting(causes)
        if (step := saved_step() or 0) > furthest:
            failures_here, furthest = 0, step
        failures_here += 1
        reason = f"{type(causes[0]).__name__}: {causes[0]}"
        if failures_here >= RESTARTS:
            raise OmtsegError(f"Training failed {failures_here} times at the same place. {reason}")
        say(f"A training worker was lost ({textwrap.shorten(reason, 160)}). Starting again from the last checkpoint.")


class _Reports:
    """One worker's reports to Ray Train. Of rows that come too fast, the latest is kept."""

    def __init__(self) -> None:
        self.waiting: dict[str, Any] | None = None
        self.sent_at = -math.inf  # in seconds of training, which are the same on every worker

    def send(self) -> None:
        import ray.train

        if self.waiting is not None:
            ray.train.report(self.waiting)
            self.sent_at = self.waiting["seconds"]
            self.waiting = None


_reports = _Reports()  # a worker's process trains one network


def report_metrics(row: Mapping[str, Any]) -> None:
    """Give Ray Train a row of history. Every worker must call it, equally often."""
    _reports.waiting = dict(row)
    if row["seconds"] - _reports.sent_at >= REPORT_SECONDS:
        _reports.send()


def _has_room(workers: Workers, at_once: int) -> bool:
    """Whether the workers could be placed now. If not, Ray Train's controller only tired of waiting for them."""
    from ray.util import placement_group, remove_placement_group

    cpus, gpus = workers.size(at_once)
    group = placement_group([{"CPU": cpus, "GPU": gpus}] * workers.sharing_the_batch(cpus, gpus))
    try:
        return bool(group.wait(timeout_seconds=2))
    finally:
        remove_placement_group(group)


def _causes(error: Exception) -> list[BaseException]:
    """The errors that Ray Train has wrapped: the workers' own, or else its controller's."""
    failures = getattr(error, "worker_failures", {}).values() or [getattr(error, "controller_failure", error)]
    causes = []
    for failure in failures:
        wrapped = [argument for argument in failure.args if isinstance(argument, BaseException)]
        causes.append(wrapped[0] if wrapped else getattr(failure, "health_check_failure", failure))
    return causes


def _raise_if_lasting(causes: list[BaseException]) -> None:
    """Raise any failure that a restart would only repeat."""
    for cause in causes:
        if isinstance(cause, OmtsegError):
            raise cause from None
        if isinstance(cause, ImportError):
            raise OmtsegError(f"A training worker could not start: {cause}. {connection.SAME_SOFTWARE}")


def _launch_once(work: WorkerFunction, workers: Workers, name: str, at_once: int) -> None:
    from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    class NoProcessGroup(BackendConfig):
        """One worker needs none, and a group's rendezvous port listens on every interface and has no token."""

        backend = "none"

    cpus, gpus = workers.size(at_once)
    count = workers.sharing_the_batch(cpus, gpus)
    if count < workers.count:
        is_short = connection.slots(cpus, gpus) < workers.count
        reason = "The cluster has lost a node" if is_short else f"The run began with a batch of {workers.batch}"
        say(f"{reason}, so {count} worker(s) will share the batch in place of {workers.count}.")
    backend: Any = NoProcessGroup() if count == 1 else None
    scaling = ScalingConfig(num_workers=count, use_gpu=bool(gpus), resources_per_worker={"CPU": cpus})
    # Checkpoints go through our own storage, so Ray Train's folder holds nothing to keep.
    with tempfile.TemporaryDirectory(prefix="omtseg-train-", ignore_cleanup_errors=True) as scratch:
        config = RunConfig(
            name=f"omtseg-{name}-{uuid.uuid4().hex[:6]}",
            storage_path=scratch,
            # Every retry is ours, so that each one looks again at what the cluster can hold.
            # mypy takes the name for that of Ray Train's first version.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),  # type: ignore[call-arg]
        )
        # A closure reaches only the workers. A config would make the controller import PyTorch too.
        TorchTrainer(
            lambda: _on_worker(work, cpus, gpus), torch_config=backend, scaling_config=scaling, run_config=config
        ).fit()


def _on_worker(work: WorkerFunction, cpus: int, gpus: int) -> None:
    torch.set_num_threads(cpus)
    torch.backends.cudnn.benchmark = True
    device = pick_device("cuda" if gpus else "cpu")  # a worker that holds a GPU must never settle for one CPU thread
    if device.type == "cuda":
        import ray.train.torch

        device = ray.train.torch.get_devices()[0]
        torch.cuda.set_device(device)
    work(device, cpus)
    _reports.send()
