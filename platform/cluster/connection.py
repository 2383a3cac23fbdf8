"""Joining or starting a Ray cluster, and what that cluster can offer. Ray is imported only once it is needed."""

import logging
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from omtseg.cluster import private_cluster
from omtseg.config.process import INHERITED, PROCESS_SETTINGS
from omtseg.errors import InputError, OmtsegError
from omtseg.report.progress import say

NO_RAY = "OMTSEG_NO_RAY"
NODE_GROUPS = "OMTSEG_NODE_GROUPS"
SAME_SOFTWARE = "Check that every node has the same omtseg and packages."

_DRIVER = {
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it answers SIGTERM with a stack trace, as if Ray had crashed
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a thread that outlives Ctrl-C could start a cluster that is not private
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each run, whose warnings nothing here reads
}
# Without these, even a private cluster reports usage and listens beyond loopback.
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

_dashboard_wanted = False
_probing = threading.Lock()  # folds ask from several threads


class NodeGroup(NamedTuple):
    nodes: int
    cpus: int
    gpus: int

    def slots(self, cpus: int, gpus: int) -> int:
        """How many workers of this size one of these nodes can hold."""
        return min(self.cpus // cpus, self.gpus // gpus if gpus else self.cpus)


def ray_allowed() -> bool:
    return os.environ.get(NO_RAY, "0") in ("", "0")


def connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def on_cluster() -> bool:
    """Whether this process was submitted to a cluster, or pointed at one."""
    return ray_allowed() and os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def want_dashboard() -> None:
    """If a private cluster is started later, give it a dashboard."""
    global _dashboard_wanted
    _dashboard_wanted = True


def connect(device: str = "auto") -> str | None:
    """Join the cluster that this process belongs to, or start a private one. Returns its dashboard's address.

    A private cluster that is started for the device `cuda:N` has that GPU alone.
    """
    private = not (connected() or on_cluster())
    card = int(match[1]) if (match := re.fullmatch(r"cuda:(\d+)", device)) else None
    if card is not None and not private:
        say(f"Ray hands out the GPUs of a running cluster, so {device} is taken as cuda.")
    for name, value in (_DRIVER | _PRIVATE | PROCESS_SETTINGS if private else _DRIVER).items():
        os.environ.setdefault(name, value)
    if not connected():
        with _keeping_sigterm_handler():
            _start(card)
    configure_data()
    from ray._private.worker import get_dashboard_url

    return get_dashboard_url() or None


def _start(card: int | None) -> None:
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if not on_cluster():
        private_cluster.start(dashboard=_dashboard_wanted, card=card, **quiet)
        return
    try:
        ray.init(runtime_env=_worker_environment(), **quiet)
    except ConnectionError as error:
        raise InputError(f"Cannot join the Ray cluster: {error} Correct RAY_ADDRESS, or unset it.") from None


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """As it starts, Ray replaces the program's handler, both from Python and from C++."""
    from ray._private import utils

    handler, setter = signal.getsignal(signal.SIGTERM), utils.set_sigterm_handler
    if callable(handler):
        utils.set_sigterm_handler = lambda sigterm_handler: None
    try:
        yield
    finally:
        utils.set_sigterm_handler = setter
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _worker_environment() -> dict[str, dict[str, str]]:
    """Our process settings, less any that the job sets itself, which Ray would call a conflict."""
    return {"env_vars": {name: value for name, value in PROCESS_SETTINGS.items() if name not in INHERITED}}


def configure_data() -> None:
    """Keep Ray Data quiet, since we show our own progress."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for name in ("ray.data", "ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Ray Data has no other way yet to limit how often it repeats a task that kills its worker.
    warnings.filterwarnings("ignore", message="`ray_remote_args` is deprecated")


def node_groups() -> list[NodeGroup]:
    """The most that the cluster has, or that its autoscaler may add."""
    import ray

    if declared := declared_groups():
        return declared
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [NodeGroup(1, int(offer.get("CPU", 0)), int(offer.get("GPU", 0))) for offer in offers]


def declared_groups() -> list[NodeGroup]:
    """An autoscaler's limits. Ray does not publish them, so the head's environment states them."""
    text = os.environ.get(NODE_GROUPS, "")
    groups = [re.fullmatch(r"(\d+)x(\d+)x(\d+)", group.strip()) for group in text.split(",")] if text else []
    if not all(groups):
        raise InputError(f"{NODE_GROUPS} is {text!r}. Write each group as NODESxCPUSxGPUS, as in 32x8x0,8x8x1.")
    return [NodeGroup(*map(int, group.groups())) for group in groups if group]


def lost_slots(cpus: int, gpus: int) -> int:
    """The most workers that dead nodes can have held, where no autoscaler replaces them. Ray forgets their size."""
    import ray

    dead = 0 if declared_groups() else sum(not node["Alive"] for node in ray.nodes())
    return dead * max(group.slots(cpus, gpus) for group in node_groups())


def slots(cpus: int, gpus: int = 0) -> int:
    """How many workers of this size the cluster can hold at once."""
    return sum(group.nodes * group.slots(cpus, gpus) for group in node_groups())


def wants_gpu(device: str) -> bool:
    """Whether work for this device should reserve GPUs. `auto` does so only if PyTorch can use them."""
    import ray

    if device != "auto":
        return device.startswith("cuda")
    if not slots(1, 1):
        return False
    nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    with _probing:
        return _gpus_work(ray.get_runtime_context().get_node_id(), tuple(sorted(nodes)))


@cache
def _gpus_work(own_node: str, gpu_nodes: tuple[str, ...]) -> bool:
    """Ray also counts Apple's GPUs, and cards for which the node has the wrong build of PyTorch or driver."""
    import ray
    from ray.exceptions import RayError, TaskUnschedulableError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if gpu_nodes == (own_node,) and _usable_gpus():
        return True
    probe: Any = ray.remote(num_cpus=0, max_calls=1)(_usable_gpus)
    if gpu_nodes:  # reserving nothing, these need not wait for a free GPU
        places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in gpu_nodes)
        asked = [probe.options(scheduling_strategy=place).remote() for place in places]
    else:
        say("Waiting for the autoscaler to add a GPU node.")
        asked = [probe.options(num_gpus=0.01, scheduling_strategy="DEFAULT").remote()]
    counts = []
    for answer in asked:
        try:
            counts.append(ray.get(answer))
        except TaskUnschedulableError:
            continue  # the node has just left
        except RayError as error:
            raise OmtsegError(f"A GPU node could not load PyTorch. {SAME_SOFTWARE}\n{error}") from None
    if all(counts):
        return True
    if any(counts):
        raise InputError(
            f"PyTorch cannot use the GPUs of {counts.count(0)} of the cluster's {len(counts)} GPU nodes. Mend their "
            "driver or PyTorch, start them with `ray start --num-gpus=0`, or choose the device cpu."
        )
    say("Ray counts GPUs that PyTorch cannot use, so the work runs on CPUs. Check the driver and PyTorch's build.")
    return False


def _usable_gpus() -> int:
    from omtseg.models.devices import usable_gpus

    return usable_gpus()


def worker_device(device: str) -> str:
    """A worker sees only the GPU that Ray gave it, so there `cuda:N` is `cuda`."""
    return device.partition(":")[0]


def require(workers: int, cpus: int, gpus: int, remedy: str) -> None:
    """Refuse a request for which Ray would wait for ever."""
    if (room := slots(cpus, gpus)) < workers:
        each = f"{cpus} CPU(s)" + (f" and {gpus} GPU" if gpus else "")
        hint = f" If it autoscales, set {NODE_GROUPS} on its head." if on_cluster() else ""
        raise InputError(
            f"This needs {workers} worker(s) of {each}, and the cluster can hold only {room}. {remedy}{hint}"
        )


def on_this_node() -> dict[str, str]:
    """A label selector for the caller's own node."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


class StageLock:
    """An actor that does nothing but hold a name."""


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Let one process of this job in at a time. The lock is a named actor, so it dies with its holder."""
    import ray

    lock: Any = ray.remote(StageLock).options(
        name=name, num_cpus=0, scheduling_strategy="DEFAULT", label_selector=on_this_node()
    )
    while True:
        try:
            token = lock.remote()
            break
        except ValueError:  # the name is taken
            time.sleep(0.5)
    try:
        yield
    finally:
        ray.kill(token)
