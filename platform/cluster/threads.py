"""Threads that wait for Ray Train, and how Ctrl-C ends them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any

from omtseg.cluster import connection

_ENDING_SECONDS = 10.0

interruptions = 0  # a thread that sees this change must start nothing more


def side_by_side(jobs: Sequence[Callable[[], object]], at_once: int) -> None:
    """Run jobs in threads. If one fails, the others finish before its error is raised.

    Ctrl-C ends their trainings, and waits a little for the threads: one that is inside Ray as it shuts down crashes.
    """
    global interruptions
    running: list[Callable[[], object]] = []

    def run(job: Callable[[], object]) -> None:
        running.append(job)
        try:
            job()
        finally:
            running.remove(job)

    try:
        with ThreadPool(at_once) as threads:
            threads.map(run, jobs, chunksize=1)
    except KeyboardInterrupt:
        interruptions += 1
        deadline = time.monotonic() + _ENDING_SECONDS
        while running and connection.connected() and time.monotonic() < deadline:
            _kill_train_controllers()
            time.sleep(0.2)
        raise


def _kill_train_controllers() -> None:
    """Ray Train has no public way to abort a `fit` outside the main thread. Its workers die with their controller."""
    import ray
    from ray._private import state, worker
    from ray.exceptions import RayError

    driver: Any = worker.global_worker
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    for actor_id, actor in state.actors(job_id=job).items():
        if actor["ActorClassName"] == "TrainController" and actor["State"] != "DEAD":
            with suppress(RayError, ValueError):  # it belongs to another process of this job
                driver.core_worker.kill_actor(ray.ActorID.from_hex(actor_id), True)
