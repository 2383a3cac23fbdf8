"""What Ray costs on one machine: `python -m benchmarks.cluster PART [DATA]`.

pool     `predict` through Ray Data, against a plain pool of as many processes on the same function
gpu      the driver's CPU time in `predict` of small phantoms, on a GPU that is only pretended
waiting  the share of a `cpu` training, on Ray Train, that is spent waiting for data. DATA needs labels
costs    one core's seconds before and after a GPU's actor, and the bytes between them. Give it 1 mm cases

`pool` repeats DATA's cases, or else phantoms, until the job lasts --seconds. It and `waiting` give wall times, for
which the machine must be otherwise idle. Starting Ray and its workers is left out. benchmarks.two_nodes has large jobs.
"""

import argparse
import itertools
import multiprocessing
import os
import pickle
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

from omtseg.config.process import PROCESS_SETTINGS

os.environ.update(PROCESS_SETTINGS)  # before PyTorch loads, as the command line does

import psutil
import torch

from benchmarks import small_phantoms
from benchmarks.measuring import show
from benchmarks.two_nodes import TARGET_DRIVER_MS
from omtseg import storage
from omtseg.cluster import connection, fanout, machine
from omtseg.config import layers
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import write_phantoms
from omtseg.jobs.predict import predict
from omtseg.jobs.train import train
from omtseg.models.saved import read_description
from omtseg.runs.configuration import Configuration
from omtseg.runs.segmenting import Segmenting
from omtseg.storage.tables import read_csv

TARGET_THROUGHPUT, TARGET_WAIT = 0.90, 0.10
WARMING_CASES = 8  # for each CPU
SMALL = {"omt.size": 16, "network.widths": [8, 8, 16], "view.copies": 1, "predict.orientations": 1, "predict.maps": 1}


def repeated(data, count, scratch):
    """A data set of `count` cases, which are links to the scans in `data`."""
    folder = tempfile.mkdtemp(dir=scratch)
    for number, files in zip(range(count), itertools.cycle(find_cases(data).cases)):
        for sequence, path in files.scans.items():
            os.symlink(path, f"{folder}/case-{number}_{sequence}.{storage.name(path).partition('.')[2]}")
    return folder


def phantoms_and_model(scratch):
    """Six phantoms of 3 mm voxels, and a narrow model of both phases that finds their tumours."""
    write_phantoms(phantoms := storage.join(scratch, "phantoms"), 6)
    short = SMALL | {"net0.epochs": 30, "train.epochs": 30, "train.keep_best": 1}
    with patch.dict(os.environ, {connection.NO_RAY: "1"}):
        return phantoms, train(phantoms, storage.join(scratch, "run"), Configuration("cpu", overrides=short)).model


def family_cpu_seconds():
    """Of this process and all that it started."""
    seconds = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # with those of its children that have ended
    return seconds


@contextmanager
def timing():
    spent = SimpleNamespace()
    clocks = {"wall": time.perf_counter, "cpu": family_cpu_seconds, "driver": time.process_time}
    before = {name: clock() for name, clock in clocks.items()}
    yield spent
    vars(spent).update({name: clock() - before[name] for name, clock in clocks.items()})


def timed_predict(model, data, scratch):
    """All of the command, on workers however few the cases are."""
    with (
        patch.object(fanout, "uses_ray", return_value=True),
        patch("omtseg.runs.segmenting.uses_ray", return_value=True),
        timing() as spent,
    ):
        rows = predict(model, data, tempfile.mkdtemp(dir=scratch), device="cpu")
    assert all(row["status"] != "failed" for row in rows), rows[0]
    return spent


def pool(data, model, seconds, scratch):
    cpus = machine.cpus()
    few = repeated(data, WARMING_CASES * cpus, scratch)
    with (
        multiprocessing.get_context("spawn").Pool(cpus, torch.set_num_threads, [1]) as workers,
        patch.object(fanout, "stream", lambda steps, items, *_, **__: workers.imap_unordered(steps[0].function, items)),
        patch.object(connection, "connect"),  # so that no idle Ray process counts against the pool
        patch.object(connection, "wants_gpu", return_value=False),
    ):
        timed_predict(model, few, scratch)  # pays for the imports
        warm = timed_predict(model, few, scratch)
        count = round(seconds * cpus * WARMING_CASES * cpus / (warm.cpu - warm.driver))
        many = repeated(data, count, scratch)
        plain = timed_predict(model, many, scratch)
    with timing() as starting:
        connection.connect()
    show("Starting Ray, seconds", starting.wall)
    timed_predict(model, few, scratch)
    through_ray = timed_predict(model, many, scratch)
    for way, spent in (("A plain pool", plain), ("Ray", through_ray)):
        print(f"{way}: {count} cases on {cpus} CPUs in {spent.wall:.1f} s, and {spent.cpu:.1f} CPU seconds")
    show("Ray's speed over the pool's, by wall time", plain.wall / through_ray.wall, least=TARGET_THROUGHPUT)
    show("The same by the CPU time of all processes", plain.cpu / through_ray.cpu, least=TARGET_THROUGHPUT)
    show("The driver's CPU ms a case, through Ray", 1000 * through_ray.driver / count, most=TARGET_DRIVER_MS)


def gpu(count, scratch):
    """Ray schedules for a GPU that is only a number, and the networks run on the CPU."""
    data, run = storage.join(scratch, "phantoms"), storage.join(scratch, "run")
    with patch.dict(os.environ, {connection.NO_RAY: "1"}):
        small_phantoms.write(data, 64)
        model = train(data, run, small_phantoms.configuration(), small_phantoms.READING).model
    with patch.object(machine, "gpus", return_value=(1, {})), patch.object(connection, "wants_gpu", return_value=True):
        timed_predict(model, repeated(data, WARMING_CASES, scratch), scratch)
        spent = timed_predict(model, repeated(data, count, scratch), scratch)
    show(
        f"The driver's CPU ms a case, over {spent.wall:.0f} s",
        1000 * spent.driver / count,
        most=TARGET_DRIVER_MS,
    )


def waiting(data, run, seconds):
    train(
        data,
        run,
        Configuration("cpu", overrides={"net0.max_minutes": seconds / 240, "train.max_minutes": seconds / 60}),
    )
    last = read_csv(storage.join(run, "history.csv"))[-1]
    share = float(last["data_wait_seconds"]) / float(last["seconds"])
    show(f"Share of {float(last['seconds']):.0f} s of training spent waiting for data", share, most=TARGET_WAIT)


def costs(data, scratch):
    """A briefly trained, narrow network with the `gpu` preset's cube stands in. Only the actor's work depends on it."""
    torch.set_num_threads(1)
    spent = defaultdict(list)

    def in_this_process(steps, items, *_, **__):
        for value in [items[0], *items]:  # the first only warms up
            sent, first = pickle.dumps(value), not spent
            for name, step in zip(("read", "actor", "write"), steps, strict=True):
                started = time.process_time()
                sent = pickle.dumps(step.function(pickle.loads(sent)), pickle.HIGHEST_PROTOCOL)
                spent[f"{name}, CPU seconds"].append(time.process_time() - started)
                spent[f"{name}, MB to the store"].append(len(sent) / 1e6)
                if first and name == "actor":
                    break  # or its mask would be found, and the case not done again
            if not first:
                yield pickle.loads(sent)

    _, model = phantoms_and_model(scratch)
    description = read_description(model)
    settings = layers.apply(description.settings, {"omt.size": layers.preset("gpu").omt.size})
    with (
        patch("omtseg.jobs.predict.describe", return_value=description.model_copy(update={"settings": settings})),
        patch.object(Segmenting, "rows", lambda job, cases, _: in_this_process(job.gpu_steps(), cases)),
    ):
        count = len(predict(model, data, storage.join(scratch, "costs"), device="cpu"))
    for name, values in spent.items():
        print(f"{name:28}{fmean(values[-count:]):8.2f}, at most {max(values[-count:]):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("pool", "gpu", "waiting", "costs"))
    parser.add_argument("data", nargs="?", type=storage.absolute)
    parser.add_argument("--model", help="for `pool` with DATA")
    parser.add_argument("--seconds", type=float, default=60, help="of the job, for `pool` and `waiting`")
    parser.add_argument("--cases", type=int, default=1000, help="for `gpu`")
    arguments = parser.parse_args()
    part, data = arguments.part, arguments.data
    if part in ("waiting", "costs") and not data:
        parser.error(f"{part} needs DATA")
    if part == "pool" and bool(data) != bool(arguments.model):
        parser.error("give both DATA and --model, or neither")
    with tempfile.TemporaryDirectory() as scratch:
        if part == "pool":
            data, model = (data, arguments.model) if data else phantoms_and_model(scratch)
            pool(data, model, arguments.seconds, scratch)
        elif part == "gpu":
            gpu(arguments.cases, scratch)
        elif part == "waiting":
            waiting(data, storage.join(scratch, "run"), arguments.seconds)
        else:
            costs(data, scratch)


if __name__ == "__main__":
    main()
