"""One training on two real nodes and MinIO, which suffers each failure in turn."""

import os
import signal
import time

from omtseg.jobs.train import train
from tests.cluster.comparing import assert_same_training, exact, upload
from tests.cluster.nodes import OMTSEG, two_nodes
from tests.cluster.traps import wait_for
from tests.s3 import s3_bucket, s3_server  # noqa: F401
from tests.tiny import tiny, tiny_arguments

OUTAGE_S = 5


def test_training_survives_an_outage_a_worker_a_node_and_its_driver(phantoms, s3_server, s3_bucket, tmp_path):  # noqa: F811
    data, run = upload(phantoms, f"{s3_bucket}/data"), f"{s3_bucket}/run"
    settings = {**exact(data), "view.phases": 1, "train.epochs": 7, "train.samples_per_case": 3}
    command = [*OMTSEG, "train", data, run, *tiny_arguments(settings | {"train.workers": 2})]

    with two_nodes(s3_server.environment, dashboard=False) as cluster:
        cluster.traps.set("checkpoints")
        job = cluster.start(*command)
        cluster.traps.caught(job.alive)
        s3_server.stop()
        try:
            cluster.traps.set("checkpoints")
            time.sleep(OUTAGE_S)
        finally:
            s3_server.start()

        os.kill(cluster.traps.caught(job.alive), signal.SIGKILL)
        cluster.traps.set("checkpoints", passing=1)

        cluster.traps.caught(job.alive)
        cluster.change_second_node("removed")
        wait_for(lambda: "1 worker(s) will share" in job.log.read_text(), "the loss was noticed", job.alive)
        cluster.traps.set("checkpoints", passing=1)

        cluster.traps.caught(job.alive)
        job.process.kill()
        assert job.output(-signal.SIGKILL).count("A training worker was lost") >= 2
        cluster.traps.clear()

        # A lost node excuses only the workers that it can have held.
        three = tiny_arguments(settings | {"train.workers": 3, "train.batch": 3})
        assert "can hold only 1" in cluster.start(*OMTSEG, "train", data, f"{run}-3", *three).output(1)

        # Told of an autoscaler, the job waits for the node that it lacks.
        job = cluster.start(*command, OMTSEG_NODE_GROUPS="2x1x0", RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="5")
        wait_for(lambda: "Waiting for the cluster" in job.log.read_text(), "it waited", job.alive)
        cluster.change_second_node("replaced")
        assert "will share" not in job.output()

    train(data, str(tmp_path), tiny(settings))
    assert_same_training(run, str(tmp_path))
