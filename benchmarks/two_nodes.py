"""Many small phantoms through `train` and `predict`, on two Ray nodes and MinIO: `python -m benchmarks.two_nodes`.

The nodes have one CPU each, and listen on loopback. `minio` must be on PATH. Each command runs in a process of its own,
the driver, whose CPU time and memory are counted from when it has joined the cluster.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.measuring import show
from omtseg.config.process import PROCESS_SETTINGS
from tests.cluster.nodes import ROOT, TwoNodes
from tests.s3 import S3Server

COMMANDS = ("write", "train", "predict", "predict-again")
TARGET_DRIVER_MS = 2.0


def drive(command, bucket, count, sequences):
    from benchmarks import small_phantoms
    from omtseg.cluster import connection, fanout
    from omtseg.jobs.predict import predict
    from omtseg.jobs.train import train

    driver, stream, done = psutil.Process(), fanout.stream, threading.Event()

    def held_mb():
        return driver.memory_info().rss / 1e6

    def watched_stream(steps, items, description, **options):
        held, started = [], time.process_time()
        for number, result in enumerate(stream(steps, items, description, **options), 1):
            if number % max(1, len(items) // 5) == 0:
                held.append(f"{held_mb():.0f}")
            yield result
        each_ms = 1000 * (time.process_time() - started) / len(items)
        print(f"  {description}: the driver took {each_ms:.2f} ms a case, and held {', '.join(held)} MB at each fifth")

    def watch_memory():
        while not done.wait(0.5):
            samples_mb.append(held_mb())

    connection.connect()
    samples_mb = [held_mb()]
    wall_before, cpu_before, own_before = time.perf_counter(), time.process_time(), time.thread_time()
    threading.Thread(target=watch_memory, daemon=True).start()
    data, run = f"{bucket}/data", f"{bucket}/run"
    with patch.object(fanout, "stream", watched_stream):
        if command == "write":
            small_phantoms.write(data, count, sequences)
            return
        if command == "train":
            configuration = small_phantoms.configuration(sequences, {"train.workers": 2})
            outcome = train(data, run, configuration, small_phantoms.READING, skip_bad=True).scores
        else:
            rows = predict(f"{run}/model", data, f"{bucket}/masks", device="cpu")
            outcome = dict(Counter("reused" if row.get("reused") else row["status"] for row in rows))
    done.set()
    print(f"{command}: {outcome}")
    wall = time.perf_counter() - wall_before
    cpu, own = time.process_time() - cpu_before, time.thread_time() - own_before
    show(f"{command}: wall seconds", wall)
    show(f"{command}: the driver's CPU ms a case", 1000 * cpu / count, most=TARGET_DRIVER_MS)
    show(f"{command}: of these, in its main thread", 1000 * own / count)
    show(f"{command}: its other threads, which poll, in % of a core", 100 * (cpu - own) / wall)
    show(f"{command}: the driver's MB at the start", samples_mb[0])
    show(f"{command}: the driver's further kB a case at the peak", 1000 * (max(samples_mb) - samples_mb[0]) / count)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--sequences", nargs="+", default=["flair"], help="of flair, t1, t1ce and t2")
    parser.add_argument("--drive", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        drive(*arguments.drive, arguments.cases, arguments.sequences)
        return
    with tempfile.TemporaryDirectory() as scratch:
        server = S3Server(Path(scratch))
        cluster = TwoNodes(server.environment)
        cluster.environment |= PROCESS_SETTINGS | {"PYTHONPATH": str(ROOT)}  # without the tests' traps
        try:
            server.start()
            cluster.boot(dashboard=False)
            bucket = server.make_bucket()
            for command in COMMANDS:
                driver = [sys.executable, "-m", "benchmarks.two_nodes", *sys.argv[1:], "--drive", command, bucket]
                subprocess.run(driver, env=cluster.environment, cwd=ROOT, check=True)
        finally:
            cluster.close()
            server.stop()


if __name__ == "__main__":
    main()
