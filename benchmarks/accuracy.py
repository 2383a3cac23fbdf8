"""Accuracy on real scans: `python -m benchmarks.accuracy PART DATA OUT`, where DATA holds `train` and `test`.

preset       train the `cpu` preset with two seeds, and score both on `test`
views        cross-validate four views with one network and one training budget; never reads `test`
batches      cross-validate a batch of 8 at three learning rates, beside one of 2; never reads `test`
fine-tuning  train without the BraTS-Africa cases, fine-tune on them, and score both models on those of `test`
papers       train each paper's preset, shortened, and score it on `test`

Every part resumes, so times are right only in a new OUT.
"""

import argparse
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measuring import omtseg, show
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.infer.clean_up_rules import USUAL_RULE
from omtseg.metrics.statistics import paired_difference
from omtseg.storage.tables import read_csv

AFRICA = "BraTS-SSA-"
# The cpu preset, made cheaper for the parts that train it many times.
SMALLER = ("network.widths=8,16,32,64", "view.copies=2", "augment.missing=0")
ONE_PHASE = ("view.phases=1", "omt.gammas=1,0.5", "omt.predict_gamma=1")
REGIONS = GLIOMA.region_names
PAPERS = {
    "resunet-omt": (
        "omt.size=48 omt.mesh_mm=9 network.widths=8,16,32,64 net0.epochs=30 "
        "train.epochs=8 net0.batch=2 train.batch=2 net0.learning_rate=5e-3 "
        "train.learning_rate=5e-3 net0.schedule=cosine train.schedule=cosine "
    ),
    "res-gated-unet": (
        "view.window=48 network.widths=8,16,32,64 train.epochs=70 train.learning_rate=5e-3 "
        "train.schedule=cosine train.frozen_norm=0.4 train.validations=7 view.overlap=0.25 "
    ),
    "ddb-unet": (
        "view.window=32 network.widths=8,16,32,64 train.epochs=30 train.learning_rate=5e-3 "
        "train.validations=3 view.overlap=0.25 "
    ),
    "dense-unet-2d": (
        "view.window=80 network.widths=8,16,32,64 train.batch=8 train.epochs=12 "
        "train.learning_rate=3e-3 train.schedule=cosine train.validations=4 "
    ),
}


def sets(*settings):
    return [part for setting in settings for part in ("--set", setting)]


def case_dice(model, cases, out):
    """Each case's WT, TC and ET Dice."""
    omtseg("predict", model, cases, out / "masks")
    omtseg("evaluate", out / "masks", cases, out / "scores")
    dice = {}
    for row in read_csv(str(out / "scores/scores.csv")):
        dice.setdefault(row["case"], []).append(float(row["dice"]))
    return dice


def show_dice(name, dice):
    means = np.mean(list(dice.values()), axis=0)
    print(
        f"{name}, {len(dice)} cases: {' / '.join(f'{mean:.3f}' for mean in means)}, mean {means.mean():.3f}", flush=True
    )
    return means


def show_difference(name, one, other):
    found = paired_difference(*([np.mean(dice[case]) for case in sorted(one)] for dice in (one, other)))
    print(f"{name}: {found.mean:+.3f} (95% interval {found.low:+.3f} to {found.high:+.3f})")


def preset(data, out, arguments):
    means = []
    for seed in (0, 1):
        run = out / f"seed-{seed}"
        seconds, gigabytes = omtseg("train", data / "train", run, "--preset", "cpu", *sets(f"train.seed={seed}"))
        show("training, wall minutes", seconds / 60, most=15)
        show("training, peak GB of all processes", gigabytes, most=8)
        means.append(show_dice(f"seed {seed}", case_dice(run / "model", data / "test", out / f"test-{seed}")).mean())
    show("mean Dice of both seeds", np.mean(means), least=0.83)


def compare(data, out, arguments, rivals):
    """Cross-validate each rival's settings on the CPU, and compare the first with the others, patient by patient."""
    os.environ.update(OMTSEG_NO_RAY="1", OMP_NUM_THREADS="1")
    rivals = {name: settings for name, settings in rivals.items() if not arguments.only or name in arguments.only}
    # With one validation, no label chooses a checkpoint. Every rival has the same clean-up.
    shared = (*SMALLER, f"omt.size={arguments.size}", "train.validations=1", "train.keep_best=1", "train.device=cpu")
    shared += ("predict.fit=false", *(f"predict.clean_up.{region}={USUAL_RULE.model_dump()}" for region in REGIONS))
    runs = {name: out / re.sub(r"\W+", "-", name) for name in rivals}

    def train(name, *more):
        omtseg(
            "train", data / "train", runs[name], "--preset", "cpu", "--folds", 3, *sets(*shared, *rivals[name]), *more
        )

    with ThreadPoolExecutor(arguments.jobs) as threads:
        list(threads.map(lambda job: train(job[1], "--fold", job[0]), itertools.product(range(3), rivals)))
        list(threads.map(train, rivals))
    tables = {name: read_csv(str(run / "validation.csv")) for name, run in runs.items()}
    first, *others = tables
    several = {row["case"] for row in tables[first] if int(row["lesions_found_WT"]) + int(row["lesions_missed_WT"]) > 1}
    for title, measure, cases in (
        ("Dice", "dice", None),
        ("Lesion-wise Dice", "lesion_dice", None),
        ("Dice, several lesions", "dice", several),
        ("Lesion-wise Dice, several lesions", "lesion_dice", several),
    ):
        print(title)
        results = {
            name: {row["case"]: by_region(row, measure) for row in rows if cases is None or row["case"] in cases}
            for name, rows in tables.items()
        }
        for name, scores in results.items():
            show_dice(f"  {name}", scores)
        for name in others:
            show_difference(f"  {first} minus {name}", results[first], results[name])
    for name, rows in tables.items():
        missed, false = (sum(int(row[f"lesions_{kind}_WT"]) for row in rows) for kind in ("missed", "false"))
        print(f"{name}: {missed} lesions missed, and {false} false")


def by_region(row, measure):
    return [float(row[f"{measure}_{region}"]) for region in REGIONS]


def views(data, out, arguments):
    """The cost of a step is the same in every view, so equal steps are equal time. Each fold has its own Net0."""
    both = (f"net0.epochs={arguments.epochs * 2 // 5}", f"train.epochs={arguments.epochs * 3 // 5}")
    single = f"train.epochs={arguments.epochs}"
    rivals = {
        "omt, two phases": both,
        "resize, two phases": (*both, "view.name=resize"),
        "omt, one phase": (single, *ONE_PHASE),
        "patches": (single, "view.name=patches", f"view.window={arguments.size}", "view.foreground=0.33"),
    }
    compare(data, out, arguments, rivals)


def batches(data, out, arguments):
    """Every rival sees as many samples."""
    rivals = {
        f"batch {batch}, rate times {factor}": (
            *ONE_PHASE,
            f"train.epochs={arguments.epochs}",
            f"train.batch={batch}",
            f"train.learning_rate={factor * layers.preset('cpu').train.learning_rate}",
        )
        for batch, factor in ((8, 2), (8, 1), (8, 4), (2, 1))
    }
    compare(data, out, arguments, rivals)


def fine_tuning(data, out, arguments):
    for split, name, african in (
        ("train", "elsewhere", False),
        ("train", "africa", True),
        ("test", "africa-test", True),
    ):
        (out / name).mkdir(parents=True, exist_ok=True)
        for case in (data / split).iterdir():
            if case.name.startswith(AFRICA) == african and not (out / name / case.name).exists():
                (out / name / case.name).symlink_to(case)
    omtseg(
        "train",
        out / "elsewhere",
        out / "before/run",
        "--preset",
        "cpu",
        *sets(*SMALLER, "net0.epochs=30", "train.epochs=45"),
    )
    omtseg(
        "train",
        out / "africa",
        out / "after/run",
        "--init",
        out / "before/run/model",
        *sets("net0.epochs=25", "train.epochs=40"),
    )
    dice = {name: case_dice(out / name / "run/model", out / "africa-test", out / name) for name in ("before", "after")}
    for name in dice:
        show_dice(name, dice[name])
    show_difference("after minus before", dice["after"], dice["before"])


def papers(data, out, arguments):
    for name, settings in PAPERS.items():
        if not arguments.only or name in arguments.only:
            seconds, _ = omtseg("train", data / "train", out / name / "run", "--preset", name, *sets(*settings.split()))
            show(f"{name}: training, wall minutes", seconds / 60)
            show(
                f"{name}: Dice WT",
                show_dice(name, case_dice(out / name / "run/model", data / "test", out / name))[0],
                least=0.75,
            )


def main():
    parts = {"preset": preset, "views": views, "batches": batches, "fine-tuning": fine_tuning, "papers": papers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=200, help="of `views` and `batches`, over both phases")
    parser.add_argument("--size", type=int, default=64, help="the side of their cubes and patches")
    parser.add_argument("--jobs", type=int, default=2, help="how many of their folds train at once")
    parser.add_argument("--only", nargs="+", help="some of the views or papers, by name")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.data.resolve(), arguments.out.resolve(), arguments)


if __name__ == "__main__":
    main()
