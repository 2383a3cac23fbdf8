"""Joining or starting a Ray cluster, and what that cluster can offer. Ray is imported only once it is needed."""

import atexit
import logging
import os
import re
import secrets
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from omtseg.config.process import INHERITED, PROCESS_SETTINGS
from omtseg.errors import InputError

NO_RAY = "OMTSEG_NO_RAY"
NODE_GROUPS = "OMTSEG_NODE_GROUPS"
OBJECT_STORE_BYTES = 1 << 30  # for each two cores of a private cluster

_DRIVER = {
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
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


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def want_dashboard() -> None:
    """If a private cluster is started later, give it a dashboard."""
    global _dashboard_wanted
    _dashboard_wanted = True


def connect() -> str | None:
    """Join the cluster that this process belongs to, or start a private one. Returns its dashboard's address."""
    private = not (connected() or on_cluster())
    for name, value in (_DRIVER | _PRIVATE | PROCESS_SETTINGS if private else _DRIVER).items():
        os.environ.setdefault(name, value)
    if not connected():
        _start(_dashboard_wanted)
    configure_data()
    from ray._private.worker import get_dashboard_url

    return get_dashboard_url() or None


def _start(dashboard: bool) -> None:
    import ray
    from ray._private import ray_constants, utils, worker

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if on_cluster():
        try:
            ray.init(runtime_env=_worker_environment(), **quiet)
        except ConnectionError as error:
            raise InputError(f"Cannot join the Ray cluster: {error} Correct RAY_ADDRESS, or unset it.") from None
        return
    # Ray reads this variable when it is imported, which a program that calls us may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] != "0"
    worker._worker_logs_enabled = False  # the scheduler's advice is for those who run a cluster
    store_bytes = OBJECT_STORE_BYTES * min(max(local_cpus() // 2, 1), 8)
    cpus = min(local_cpus(), int(utils.get_num_cpus()) or 1)  # Ray knows a container's limit, but not Slurm's affinity
    with _private_home():
        ray.init(address="local", num_cpus=cpus, include_dashboard=dashboard, object_store_memory=store_bytes, **quiet)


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


@contextmanager
def _private_home() -> Iterator[None]:
    """Ray's head asks three clouds' metadata services where it runs, unless its home holds a cluster's config.

    That file has a meaning to Ray's autoscaler, so it goes in a stand-in home that links to all of the real one.
    """
    real = Path.home()
    folder = tempfile.TemporaryDirectory(prefix="omtseg-home-")
    atexit.register(folder.cleanup)
    home, marker = Path(folder.name), "ray_bootstrap_config.yaml"
    token = real / ".ray" / "auth_token"  # where `ray get-auth-token` looks; Ray refuses to reach it through a link
    if not token.exists() and os.access(real, os.W_OK):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
    if token.exists():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    for entry in real.glob("*"):
        if entry.name not in (marker, ".ray"):
            (home / entry.name).symlink_to(entry)
    (home / marker).write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = str(real)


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
    return device == "cuda" or (device == "auto" and slots(1, 1) > 0)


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


def side_by_side(jobs: Sequence[Callable[[], object]], at_once: int) -> None:
    """Run jobs in threads that Ctrl-C does not wait for. If one fails, the others finish before its error is raised."""
    with ThreadPool(at_once) as threads:
        threads.map(lambda job: job(), jobs, chunksize=1)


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
