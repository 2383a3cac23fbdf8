"""The Ray cluster that a command starts for itself. Its processes and its files end with the command."""

import atexit
import os
import secrets
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from omtseg.cluster import machine
from omtseg.errors import OmtsegError


def start(*, dashboard: bool, card: int | None, **options: Any) -> None:
    """`card` is the only GPU to use, or None for all. `options` are those of `ray.init`."""
    import ray
    from ray._private import ray_constants, worker

    # Ray reads this variable when it is imported, which a program that calls us may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] != "0"
    worker._worker_logs_enabled = False  # the scheduler's advice is for those who run a cluster
    cpus = machine.cpus()
    gpus, visible_gpus = machine.gpus(card)
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    folder = machine.temporary_folder(cleanup, os.environ.get("RAY_TMPDIR"))
    store_bytes = machine.object_store_bytes(cpus, folder)
    ray_folder = machine.short_path(folder, cleanup)
    # The dashboard puts a socket in TMPDIR too, and workers that are killed leave files there.
    scratch = machine.short_path(machine.temporary_folder(cleanup), cleanup)
    cleanup.callback(ray.shutdown, wait_for_processes=True)  # first, or they would write their files again
    # What workers cache must outlive the stand-in home.
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    try:
        home = _stand_in_home(Path(folder, "home"))
        with _environment({"HOME": home, "XDG_CACHE_HOME": cache, "TMPDIR": scratch, **visible_gpus}):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=dashboard,
                object_store_memory=store_bytes,
                _temp_dir=ray_folder,
                **options,
            )
    except Exception as error:  # Ray raises plain ones
        raise OmtsegError(
            f"Ray could not start on this machine ({textwrap.shorten(str(error), 400)}). Check that there is free "
            f"memory, and room in {Path(folder).parent}, or set OMTSEG_NO_RAY=1 to work in one process."
        ) from error


def _stand_in_home(home: Path) -> str:
    """Ray's head asks three clouds' metadata services where it runs, unless its home holds a cluster's config.

    That file has a meaning to Ray's autoscaler, so it goes in a stand-in home that links to all of the real one.
    """
    real, marker = Path.home(), "ray_bootstrap_config.yaml"
    token = real / ".ray" / "auth_token"  # where `ray get-auth-token` looks; Ray refuses to reach it through a link
    if not token.exists() and os.access(real, os.W_OK):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
    if token.exists():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    home.mkdir()
    for entry in real.glob("*"):
        if entry.name not in (marker, ".ray"):
            (home / entry.name).symlink_to(entry)
    (home / marker).write_text("{}")
    return str(home)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Variables for the processes that are started in this block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
