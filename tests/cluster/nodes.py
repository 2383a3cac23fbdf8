"""Two Ray nodes of one CPU each on loopback, with token authentication, and the commands that tests run on them.

Ray runs only in child processes, so the test process keeps its own environment.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster import traps

ROOT = Path(__file__).parents[2]
OMTSEG = [sys.executable, "-m", "omtseg"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def end(process):
    """Kill a process that a test started, and its descendants."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Command:
    def __init__(self, arguments, environment, log):
        self.log = log
        with log.open("w") as file:
            streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen(arguments, env=environment, cwd=ROOT, start_new_session=True, **streams)

    def alive(self):
        if self.process.poll() is not None:
            print(self.log.read_text())  # pytest shows it if the test fails
        return self.process.returncode is None

    def output(self, status=0):
        """Wait for the end, and check the exit status."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(traps.PATIENCE_S)
        text = self.log.read_text()
        assert self.process.returncode == status, text
        return text


class Machine:
    """A private home and temporary folder, in which commands use real Ray and stay on loopback."""

    def __init__(self, aws):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, as it holds Unix sockets
        self.traps = traps.Traps(self.folder / "traps")
        self.commands = []
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray's head asks the clouds where it is
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RAY_", "OMTSEG_", "COVERAGE"))}
        self.environment = {
            **inherited,
            **aws,
            "HOME": str(self.home),
            "TMPDIR": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/cluster/site"), str(ROOT)]),
            traps.FOLDER: str(self.traps.folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            # A busy machine must not look like a lost node, or one that is short of memory.
            "RAY_health_check_timeout_ms": "60000",
            "RAY_health_check_period_ms": "500",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_worker_register_timeout_seconds": "300",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",  # or the workers get almost no CPU beside any other busy process
            "RAY_idle_worker_killing_time_threshold_ms": "600000",  # or they import PyTorch again after each training
        }

    def start(self, *arguments, **variables):
        log = self.folder / f"command-{len(self.commands)}.log"
        self.commands.append(Command([*map(str, arguments)], self.environment | variables, log))
        return self.commands[-1]

    def end_commands(self, sparing=0):
        self.traps.clear()
        for command in self.commands[sparing:]:
            end(command.process)
            command.process.stdin.close()

    def close(self):
        self.end_commands()
        shutil.rmtree(self.folder, ignore_errors=True)


class TwoNodes(Machine):
    def boot(self, dashboard):
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.dashboard = f"http://127.0.0.1:{(port := free_port())}"
        addresses = self.folder / "address"
        self.nodes = self.start(sys.executable, "-m", "tests.cluster.nodes", addresses, port if dashboard else 0)
        traps.wait_for(addresses.exists, "the cluster was up", self.nodes.alive)
        self.environment["RAY_ADDRESS"] = addresses.read_text()

    def submit(self, *arguments, **variables):
        """`ray job submit`, with `variables` as the job's environment."""
        runtime = json.dumps({"env_vars": variables})
        job = ["ray", "job", "submit", "--address", self.dashboard, "--runtime-env-json", runtime]
        return self.start(*job, "--", *OMTSEG, *arguments, RAY_ADDRESS=self.dashboard)

    def change_second_node(self, how):
        """`how` is "removed" or "replaced"."""
        self.nodes.process.stdin.write(f"{how}\n".encode())
        self.nodes.process.stdin.flush()
        traps.wait_for(lambda: how in self.nodes.log.read_text(), f"the node was {how}", self.nodes.alive)

    def training_workers(self):
        """The node of every training worker so far, by the worker's id."""
        query = "limit=1000&filter_keys=class_name&filter_predicates==&filter_values=RayTrainWorker"
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"{self.dashboard}/api/v0/actors?{query}", headers=token)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
            return {actor["actor_id"]: actor["node_id"] for actor in json.load(answer)["data"]["result"]["result"]}


@contextmanager
def two_nodes(aws, *, dashboard):
    cluster = TwoNodes(aws)
    try:
        cluster.boot(dashboard)
        yield cluster
    finally:
        cluster.close()


def _serve(address_file, dashboard_port):
    """Hold the cluster up until standard input closes. A line on it kills or replaces the second node."""
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
    head = {"include_dashboard": bool(dashboard_port), "dashboard_host": "127.0.0.1", "dashboard_port": dashboard_port}
    cluster = Cluster(initialize_head=True, head_node_args=node | head | {"dashboard_agent_listen_port": free_port()})
    second = cluster.add_node(**node, dashboard_agent_listen_port=free_port())
    Path(f"{address_file}.new").write_text(cluster.address)
    os.rename(f"{address_file}.new", address_file)
    for how in sys.stdin:
        if how == "removed\n":
            cluster.remove_node(second, allow_graceful=False)
        else:
            second = cluster.add_node(**node, dashboard_agent_listen_port=free_port())
        print(how, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
