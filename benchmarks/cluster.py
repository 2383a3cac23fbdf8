"""What Ray costs on one machine: `python -m benchmarks.cluster DATA [--parts ...]`, with labelled cases in DATA.

waiting     the share of a `cpu` training, on Ray Train, that is spent waiting for data
throughput  prepare and predict through Ray Data, against a plain pool of as many processes on the same functions
scaling     time per case and peak memory for 100 and 1,000 small phantoms
costs       one core's seconds for each step of the `gpu` preset, without Ray. Give it 1 mm cases, and run it alone

These are wall times, so the machine must be otherwise idle. Starting Ray is timed once, and left out of the rest.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import fmean
from unittest.mock import patch

from omtseg.config.process import PROCESS_SETTINGS
from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.models.phase import phases_of

os.environ.update(PROCESS_SETTINGS)  # before PyTorch loads, as the command line does

import torch

from benchmarks.measuring import tree_bytes
from omtseg import storage
from omtseg.cluster import connection, fanout
from omtseg.config import layers
from omtseg.data.case import read_case, relabelled
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import write_phantoms
from omtseg.data.scan import Scan
from omtseg.jobs.predict import predict
from omtseg.jobs.prepare import prepare
from omtseg.jobs.train import train
from omtseg.models.assembly import Network
from omtseg.report.figures import case_figure
from omtseg.runs.configuration import Configuration
from omtseg.storage.tables import read_csv
from omtseg.training import shards
from omtseg.training.samples import training_sample, variants

PARTS = ("waiting", "throughput", "scaling", "costs")
TARGET_THROUGHPUT, TARGET_WAIT, TARGET_GROWTH = 0.85, 0.10, 1.15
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


def throughput(data, few, count, model, scratch):
    jobs = {
        "prepare": lambda cases, out: prepare(cases, out, Configuration("cpu")),
        "predict": lambda cases, out: predict(model, cases, out, device="cpu"),
    }
    with multiprocessing.get_context("spawn").Pool(connection.slots(1), torch.set_num_threads, [1]) as pool:
        ways = {"plain": lambda steps, items, *_, **__: pool.imap_unordered(steps[0].function, items)}
        ways["Ray"] = fanout.stream
        for name, job in jobs.items():
            rates = {}
            for way, stream in ways.items():
                with streaming_by(stream) as spent:
                    job(few, storage.join(scratch, f"{name}-{way}-warm"))  # both pay for their imports here
                    spent.clear()
                    job(data, storage.join(scratch, f"{name}-{way}"))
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


def scaling(counts, scratch):
    write_phantoms(
        everything := storage.join(scratch, "phantoms"), max(counts), shape=(24, 28, 24), spacing_mm=(6,) * 3
    )
    cases = find_cases(everything).cases
    sets = {count: linked(cases[:count], storage.join(scratch, f"phantoms-{count}")) for count in (8, *counts)}
    with patch.dict(os.environ, {connection.NO_RAY: "1"}):
        short = {"net0.epochs": 10, "train.epochs": 10, "train.keep_best": 1}
        model = train(sets[8], storage.join(scratch, "small"), Configuration("cpu", overrides=SMALL | short)).model
    jobs = {
        "prepare": lambda data, out: prepare(data, out, Configuration("cpu", overrides=SMALL)),
        "predict": lambda data, out: predict(model, data, out, device="cpu"),
    }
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


def costs(cases, scratch):
    """The expert's mask stands in for Net0's, and the network's weights are random. Neither changes the work."""
    torch.set_num_threads(1)
    settings = layers.preset("gpu")
    net0, last = phases_of(settings, GLIOMA.with_sequences(GLIOMA_SEQUENCES))
    network = Network(last).eval()
    shard, spent = storage.join(scratch, "shard.parquet"), defaultdict(list)

    @contextmanager
    def timed(name):
        started = time.process_time()
        yield
        spent[name].append(time.process_time() - started)

    for files in [cases[0], *cases]:  # the first only warms up
        with timed("read a case"):
            case = relabelled(read_case(files, with_labels=True), last.task)
            scan = Scan.of(case, settings.data.scaling, "cpu")
        labels = torch.from_numpy(case.labels)
        with timed("phase I cube"):
            training_sample(net0, scan, labels, None, settings.net0.gammas[0], None)
        with timed("phase II cube"):
            sample = training_sample(last, scan, labels, (labels > 0).float(), settings.omt.predict_gamma, None)
        with timed("store a cube"):
            shards.write_shard(shard, [(1.0, sample)])
        with timed("load a cube"):
            shards.read_sample(shard, 0)
        with timed("network pass"):
            probabilities = network.probabilities(sample["image"].movedim(-1, 0)[None])[0]
        placement = last.view.place(scan, labels > 0, settings.omt.predict_gamma)
        with timed("carry back"):
            placement.to_brain(probabilities)
        with timed("mask and picture"):
            case.frame.encode(case.labels, {})
            case_figure(case.image[0], case.spacing_mm, last.task, case.labels)
        spent["MB a cube"].append(os.path.getsize(shard) / 1e6)
    unit = {name: fmean(values[1:]) for name, values in spent.items()}
    for name, value in unit.items():
        print(f"{name:20}{value:8.2f}")

    first, second = len(variants(net0)), len(variants(last))
    locate = unit["phase I cube"] + unit["carry back"]
    preparing = 3 * unit["read a case"] + first * unit["phase I cube"] + locate + unit["network pass"]
    preparing += second * unit["phase II cube"] + (first + second) * unit["store a cube"]
    predicting = unit["read a case"] + locate + unit["mask and picture"]
    predicting += settings.predict.maps * (unit["phase II cube"] + unit["carry back"])
    passes = 1 + settings.predict.checkpoints * settings.predict.orientations * settings.predict.maps
    print(f"Training: {preparing:.1f} core-seconds and {(first + second) * unit['MB a cube']:.0f} MB of shards a case")
    print(f"Prediction: {predicting:.1f} core-seconds and {passes} network passes a case")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--cases", type=int, default=48, help="the most cases of DATA to use")
    parser.add_argument("--seconds", type=float, default=30, help="of training")
    parser.add_argument("--phantoms", type=int, nargs=2, default=(100, 1000))
    arguments = parser.parse_args()
    cases = find_cases(storage.absolute(arguments.data)).cases[: arguments.cases]
    with tempfile.TemporaryDirectory() as scratch:
        if set(arguments.parts) - {"costs"}:
            print(f"Ray started in {seconds_of(connection.connect):.1f} s, with {connection.slots(1)} CPUs")
        if "scaling" in arguments.parts:  # first, before larger cubes have grown the workers
            scaling(arguments.phantoms, scratch)
        few, run = linked(cases[:8], storage.join(scratch, "few")), storage.join(scratch, "run")
        if {"waiting", "throughput"} & set(arguments.parts):
            waiting(few, run, arguments.seconds)
        if "throughput" in arguments.parts:
            data = linked(cases, storage.join(scratch, "data"))
            throughput(data, few, len(cases), storage.join(run, "model"), scratch)
        if "costs" in arguments.parts:
            costs(cases, scratch)


if __name__ == "__main__":
    main()
