"""The cluster that a command starts for itself."""

import os
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from omtseg import storage
from tests.cluster.comparing import upload
from tests.cluster.nodes import OMTSEG, Machine
from tests.cluster.traps import wait_for
from tests.s3 import s3_bucket, s3_server  # noqa: F401
from tests.tiny import tiny_arguments

# A container's default. The mount is the command's own, and goes with it.
SMALL_SHM = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
    "sh",
]


@pytest.fixture
def machine():
    machine = Machine({})
    yield machine
    machine.close()


def small_shm():
    with suppress(FileNotFoundError):
        if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode == 0:
            return SMALL_SHM
    warnings.warn("this system allows no private mount, so /dev/shm keeps its size", stacklevel=1)
    return []


def addresses(processes):
    """Where these processes listen, and whom they talk to."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end}
    return {getattr(address, "ipv4_mapped", None) or address for address in map(ip_address, found)}


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_it_stays_on_loopback_and_leaves_nothing_behind(machine, phantoms, s3_server, s3_bucket):  # noqa: F811
    aws = s3_server.environment
    (machine.home / ".aws").mkdir()
    (machine.home / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id={aws['AWS_ACCESS_KEY_ID']}\naws_secret_access_key={aws['AWS_SECRET_ACCESS_KEY']}"
    )
    machine.environment |= {name: value for name, value in aws.items() if "KEY" not in name}
    settings = tiny_arguments({"view.phases": 1, "train.samples_per_case": 4})
    command = [*small_shm(), *OMTSEG, "train", upload(phantoms, f"{s3_bucket}/data"), f"{s3_bucket}/run", *settings]

    (temporary := machine.folder / ("a-long-temporary-folder-" * 3)).mkdir()
    machine.environment["TMPDIR"] = str(temporary)
    del machine.environment["RAY_TMPDIR"]

    machine.traps.set("checkpoints", passing=1)
    job = machine.start(*command)
    assert machine.traps.caught(job.alive) != job.process.pid
    driver = psutil.Process(job.process.pid)
    family = [driver, *driver.children(recursive=True)]
    try:
        assert (seen := addresses(family)) and all(address.is_loopback for address in seen), seen
        assert list(temporary.glob("omtseg-*/session_latest/sockets/raylet"))
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert "Traceback" not in job.output(130)
        wait_for(lambda: not any(map(running, family)), "every process had ended")
    finally:
        for process in filter(running, family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert storage.read_json(f"{s3_bucket}/run/status.json")["outcome"] == "interrupted"
    assert storage.list_files(f"{s3_bucket}/run/cache/checkpoints")
    assert not [path for path in temporary.rglob("*") if path.is_file()]


TERMINATED = """
import os, signal, sys, time, psutil
from omtseg.cluster import connection

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
connection.connect()
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_sigterm_reaches_the_programs_own_handler_and_the_cluster_goes(machine):
    output = machine.start(sys.executable, "-c", TERMINATED).output(7)
    assert "SIGTERM" not in output
    children = output.splitlines()[-1].split()
    assert children and not any(psutil.pid_exists(int(child)) for child in children)
    assert not list(machine.folder.glob("omtseg-*")) and not (machine.folder / "ray").exists()


DEFAULTS = """
import os, pathlib, ray
from ray._private import ray_constants
from omtseg.cluster import connection

users_cache = pathlib.Path.home() / ".cache"

def init(**options):
    assert options["address"] == "local" and not options["include_dashboard"]
    assert not ray_constants.ENABLE_RAY_CLUSTER and os.environ["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert (os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled:")
    assert (pathlib.Path.home() / "ray_bootstrap_config.yaml").exists()
    assert (pathlib.Path.home() / "notes").read_text() == "mine"
    assert os.environ["XDG_CACHE_HOME"] == str(users_cache)
    assert len(options["_temp_dir"]) <= 32 and len(os.environ["TMPDIR"]) <= 32  # both hold sockets
    raise SystemExit(7)

ray.init = init
connection.connect()
"""


def test_it_is_private_by_default_even_if_ray_was_imported_first(machine):
    """Nothing starts here, since without these settings Ray would reach outside the machine."""
    (machine.home / "ray_bootstrap_config.yaml").unlink()
    (machine.home / "notes").write_text("mine")
    machine.environment = {k: v for k, v in machine.environment.items() if not k.startswith(("RAY_", "GLOO_", "XDG_"))}
    machine.start(sys.executable, "-c", DEFAULTS).output(7)
    assert not (machine.home / "ray_bootstrap_config.yaml").exists()
