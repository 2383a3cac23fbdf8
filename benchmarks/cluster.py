"""What Ray costs on one machine: `python -m benchmarks.cluster DATA [--parts ...]`, with labelled cases in DATA.

waiting     the share of a `cpu` training, on Ray Train, that is spent waiting for data
throughput  prepare and predict through Ray Data, against a plain pool of as many processes on the same functions
scaling     time per case and peak memory for 100 and 1,000 small phantoms
driver      the driver's CPU and memory in `predict` of small phantoms, on CPUs and on a GPU that is only pretended
pool        `predict` of small phantoms through Ray Data, against a plain pool
costs       one core's seconds before and after a GPU's actor, and the bytes between them. Give it 1 mm cases

All but `driver` and `costs` give wall times, so the machine must be otherwise idle. Starting Ray is left out of them.
"""

import argparse
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from statistics import fmean
from unittest.mock import patch

from omtseg.config.process import PROCESS_SETTINGS

os.environ.update(PROCESS_SETTINGS)  # before PyTorch loads, as the command line does

import psutil
import torch

from benchmarks.measuring import tree_bytes
from omtseg import storage
from omtseg.cluster import connection, fanout, machine
from omtseg.config import layers
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import write_phantoms
from omtseg.jobs.predict import predict
from omtseg.jobs.prepare import prepare
from omtseg.jobs.train import train
from omtseg.models.saved import read_description
from omtseg.runs.configuration import Configuration
from omtseg.runs.segmenting import Segmenting
from omtseg.storage.tables import read_csv

PARTS = ("waiting", "throughput", "scaling", "driver", "pool", "costs")
TARGET_THROUGHPUT, TARGET_WAIT, TARGET_GROWTH, TARGET_DRIVER_MS = 0.90, 0.10, 1.15, 2.0
SMALL = {"omt.size": 16, "network.widths": [8, 8, 16], "view.copies": 1, "predict.orientations": 1, "predict.maps": 1}


def verdict(met):
    return "met" if met else "MISSED"


def seconds_of(job, *arguments):
    started = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - started


def linked(cases, folder):
    """A data set of just these cases."""
    os.makedirs(folder)
    for files in cases:
        os.symlink(storage.parent(files.scan_paths[0]), storage.join(folder, files.name))
    return folder


def waiting(data, run, seconds):
    """Also makes the model that `throughput` uses."""
    train(
        data,
        run,
        Configuration("cpu", overrides={"net0.max_minutes": seconds / 240, "train.max_minutes": seconds / 60}),
    )
    last = read_csv(storage.join(run, "history.csv"))[-1]
    share = float(last["data_wait_seconds"]) / float(last["seconds"])
    print(
        f"Training waited for data {share:.1%} of {float(last['seconds']):.0f} s and {last['step']} steps: "
        f"under {TARGET_WAIT:.0%} {verdict(share < TARGET_WAIT)}"
    )


@contextmanager
def streaming_by(stream):
    """Send every fan-out, however small, through `stream`. Yields the seconds that each takes."""
    spent = []

    def timed(*arguments, **options):
        started = time.perf_counter()
        yield from stream(*arguments, **options)
        spent.append(time.perf_counter() - started)

    with patch.object(fanout, "stream", timed), patch.object(fanout, "uses_ray", return_value=True):
        yield spent


def jobs_of(model, overrides):
    return {
        "prepare": lambda data, out: prepare(data, out, Configuration("cpu", overrides=overrides)),
        "predict": lambda data, out: predict(model, data, out, device="cpu"),
    }


def throughput(jobs, data, few, count, scratch):
    with multiprocessing.get_context("spawn").Pool(connection.slots(1), torch.set_num_threads, [1]) as pool:
        ways = {"plain": lambda steps, items, *_, **__: pool.imap_unordered(steps[0].function, items)}
        ways["Ray"] = fanout.stream
        for name, job in jobs.items():
            rates = {}
            for way, stream in ways.items():
                with streaming_by(stream) as spent:
                    job(few, storage.join(scratch, f"{name}-{way}-{count}-warm"))  # both pay for their imports here
                    spent.clear()
                    job(data, storage.join(scratch, f"{name}-{way}-{count}"))
                rates[way] = count / sum(spent)
            ratio = rates["Ray"] / rates["plain"]
            print(
                f"{name}, {count} cases: {rates['Ray']:.2f} a second through Ray, {rates['plain']:.2f} plain, "
                f"{ratio:.0%}: at least {TARGET_THROUGHPUT:.0%} {verdict(ratio >= TARGET_THROUGHPUT)}"
            )


@contextmanager
def peak_memory():
    """Yields samples of the proportional set size of this process and all that it started, in bytes."""
    samples, done = [], threading.Event()

    def sample():
        while True:
            samples.append(tree_bytes())
            if done.wait(1.0):
                return

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    yield samples
    done.set()
    thread.join()


def small_phantoms(counts, scratch):
    """A model for them, and data sets by their size. The first, of 8, serves to warm the workers."""
    write_phantoms(
        everything := storage.join(scratch, "phantoms"), max(counts), shape=(24, 28, 24), spacing_mm=(6,) * 3
    )
    cases = find_cases(everything).cases
    sets = {count: linked(cases[:count], storage.join(scratch, f"phantoms-{count}")) for count in (8, *counts)}
    with patch.dict(os.environ, {connection.NO_RAY: "1"}):
        short = {"net0.epochs": 10, "train.epochs": 10, "train.keep_best": 1}
        model = train(sets[8], storage.join(scratch, "small"), Configuration("cpu", overrides=SMALL | short)).model
    return model, sets


def scaling(jobs, sets, scratch):
    counts = list(sets)[1:]
    for name, job in jobs.items():
        figures = []
        for count, data in sets.items():  # the first only warms the workers
            with streaming_by(fanout.stream), peak_memory() as samples:
                seconds = seconds_of(job, data, storage.join(scratch, f"{name}-{count}"))
            figures.append((1000 * seconds / count, max(samples) / 1e9))
        for count, (each_ms, peak_gb) in zip(counts, figures[1:], strict=True):
            print(f"{name}, {count} phantoms: {each_ms:.0f} ms a case, {peak_gb:.2f} GB at the peak")
        growth = max(late / early for early, late in zip(figures[1], figures[-1], strict=True))
        print(f"{name}: neither grows by over {TARGET_GROWTH - 1:.0%} {verdict(growth <= TARGET_GROWTH)}")


def driver(model, sets, scratch):
    """Counts all of `predict` in this process: finding the cases, scheduling them, the table and the report."""
    for way in ("CPUs", "a pretended GPU"):
        for count, data in sets.items():
            with streaming_by(fanout.stream), patch.object(connection, "wants_gpu", return_value=way != "CPUs"):
                started = time.process_time()
                predict(model, data, storage.join(scratch, f"driver-{way}-{count}"), device="cpu")
                each_ms = 1000 * (time.process_time() - started) / count
            if count > min(sets):
                held_mb, met = psutil.Process().memory_info().rss / 1e6, verdict(each_ms <= TARGET_DRIVER_MS)
                print(
                    f"{count} phantoms on {way}: the driver holds {held_mb:.0f} MB, "
                    f"and takes {each_ms:.2f} ms a case: at most {TARGET_DRIVER_MS:.0f} {met}"
                )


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

    write_phantoms(phantoms := storage.join(scratch, "costs-phantoms"), 6)
    short = SMALL | {"net0.epochs": 30, "train.epochs": 30, "train.keep_best": 1}
    with patch.dict(os.environ, {connection.NO_RAY: "1"}):
        model = train(phantoms, storage.join(scratch, "costs-run"), Configuration("cpu", overrides=short)).model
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
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--cases", type=int, default=48, help="the most cases of DATA to use")
    parser.add_argument("--seconds", type=float, default=30, help="of training")
    parser.add_argument("--phantoms", type=int, nargs=2, default=(100, 1000))
    arguments = parser.parse_args()
    cases = find_cases(storage.absolute(arguments.data)).cases[: arguments.cases]
    parts = set(arguments.parts)
    with tempfile.TemporaryDirectory() as scratch:
        if parts - {"costs"}:
            pretending = patch.object(machine, "gpus", return_value=(1, {})) if "driver" in parts else nullcontext()
            with pretending:
                print(f"Ray started in {seconds_of(connection.connect):.1f} s, with {connection.slots(1)} CPUs")
        if parts & {"scaling", "driver", "pool"}:  # first, before larger cubes have grown the workers
            model, sets = small_phantoms(arguments.phantoms, scratch)
            jobs = jobs_of(model, SMALL)
        if "driver" in parts:
            driver(model, sets, scratch)
        if "scaling" in parts:
            scaling(jobs, sets, scratch)
        if "pool" in parts:
            throughput({"predict": jobs["predict"]}, sets[max(sets)], sets[min(sets)], max(sets), scratch)
        few, run = linked(cases[:8], storage.join(scratch, "few")), storage.join(scratch, "run")
        data = linked(cases, storage.join(scratch, "data"))
        if parts & {"waiting", "throughput"}:
            waiting(few, run, arguments.seconds)
        if "throughput" in parts:
            throughput(jobs_of(storage.join(run, "model"), {}), data, few, len(cases), scratch)
        if "costs" in parts:
            costs(data, scratch)


if __name__ == "__main__":
    main()
