"""One training on two real nodes and MinIO, which suffers each failure in turn."""

import os
import signal
import time

from omtseg.jobs.train import train
from tests.cluster.comparing import SMALL_BLOCKS, assert_same_training, exact, upload
from tests.cluster.nodes import OMTSEG, two_nodes
from tests.cluster.traps import wait_for
from tests.s3 import s3_bucket, s3_server  # noqa: F401
from tests.tiny import tiny, tiny_arguments

OUTAGE_S = 20


def test_training_survives_an_outage_a_worker_a_node_and_its_driver(phantoms, s3_server, s3_bucket, tmp_path):  # noqa: F811
    data, run = upload(phantoms, f"{s3_bucket}/data"), f"{s3_bucket}/run"
    settings = {**exact(data), "view.phases": 1, "train.epochs": 7, "train.samples_per_case": 3}
    command = [*OMTSEG, "train", data, run, *tiny_arguments(settings | {"train.workers": 2})]

    with two_nodes(s3_server.environment | SMALL_BLOCKS, dashboard=False) as cluster:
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
        cluster.lose_second_node()
        wait_for(lambda: "1 worker(s) will share" in job.log.read_text(), "the loss was noticed", job.alive)
        cluster.traps.set("checkpoints", passing=1)

        cluster.traps.caught(job.alive)
        job.process.kill()
        assert job.output(-signal.SIGKILL).count("A training worker was lost") >= 2
        cluster.traps.clear()
        cluster.start(*command).output()

    train(data, str(tmp_path), tiny(settings))
    assert_same_training(run, str(tmp_path))
