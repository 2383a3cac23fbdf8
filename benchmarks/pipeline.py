"""Speed and quality of the map, and what surrounds the networks: `python -m benchmarks.pipeline DATA [--model MODEL]`.

DATA holds labelled 1 mm cases. Everything runs on one thread at 128³. In place of Net0, the expert's whole tumour
shapes the phase II density: that is right for timing and for the map's quality, and would be wrong for accuracy.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks.hard_masks import HARD_DENSITIES
from benchmarks.measuring import best_seconds, omtseg, show
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.case import read_case, relabelled
from omtseg.data.find.discovery import find_cases
from omtseg.data.labels import in_region
from omtseg.data.scan import Scan
from omtseg.infer.inference import Inference
from omtseg.infer.result import finish
from omtseg.models.saved import ModelDescription, Training
from omtseg.omt import solve
from omtseg.omt.quality import count_folds
from omtseg.training.samples import training_rows, variants
from omtseg.training.shards import write_shard

SETTINGS = layers.apply(layers.preset("gpu"), {"predict.maps": 1})
MODEL = ModelDescription(
    weights="",
    settings=SETTINGS,
    task=GLIOMA.with_sequences(GLIOMA_SEQUENCES),
    members=1,
    checkpoints=1,
    training=Training(cases=0, patients=0, fingerprints=[]),
)
PHASES = MODEL.phases()


def phase_two_map(case):
    scan = Scan.of(case, SETTINGS.data.scaling)
    return PHASES[-1].view.place(scan, torch.from_numpy(case.labels > 0), SETTINGS.omt.predict_gamma)


def prepare_case(files, folder):
    case = relabelled(read_case(files, with_labels=True), MODEL.task)
    scan, located = Inference.start(case, PHASES, members=1).scan, torch.from_numpy(case.labels > 0).float()
    write_shard(f"{folder}/shard", training_rows(PHASES[-1], scan, case, located, 0, dict.fromkeys(range(4), located)))


def predict_case(files, labels, folder):
    """From files to mask, with the label in place of the networks' output. Returns the seconds spent outside that."""
    start, excluded = time.process_time(), 0.0
    case = read_case(files)
    inference = Inference.start(case, PHASES, members=1)
    for phase in PHASES:
        inference.project()
        paused = time.process_time()
        (cube,) = inference.cubes
        voxels = cube.placement.points.round().long()  # not `to_cube`, whose cache would flatter the way back
        in_cube = labels[*(axis.clamp(0, side - 1) for axis, side in zip(voxels, labels.shape, strict=True))]
        cube.values = torch.stack([in_region(in_cube, indices) for indices in phase.region_classes]).float()
        excluded += time.process_time() - paused
    finish(case, inference, MODEL, MODEL.task).save(f"{folder}/mask.nii.gz")
    return time.process_time() - start - excluded


def measure(files, folder):
    case = relabelled(read_case(files, with_labels=True), MODEL.task)
    labels, cube_map = torch.from_numpy(case.labels), phase_two_map(case)
    return {
        "nibabel": best_seconds(lambda: [nibabel.load(path).get_fdata() for path in files.scan_paths]),
        "map": best_seconds(lambda: solve(cube_map.density, case.spacing_mm, 128)),
        "folds": count_folds(cube_map.points),
        "mass error": cube_map.mass_error(),
        "enlarged": cube_map.enlarged_ratio(labels > 0),
        **{name: cube_map.round_trip_dice(in_region(labels, GLIOMA.indices(name))) for name in GLIOMA.region_names},
        "prepare": best_seconds(lambda: prepare_case(files, folder), 2),
        "shard bytes": Path(folder, "shard").stat().st_size,
        "predict": min(predict_case(files, labels, folder) for _ in range(2)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", help="also time a cold `omtseg predict` of one case with this model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = find_cases(arguments.data).cases
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(files, folder) for files in cases]
        column = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        show("nibabel reads four scans (get_fdata), mean CPU s", column["nibabel"].mean())
        show("map, mean CPU s", column["map"].mean())
        show("map / nibabel", column["map"].mean() / column["nibabel"].mean(), most=0.5)
        show("folds, worst", column["folds"].max(), most=0)
        show("mass error, worst", column["mass error"].max(), most=0.035)
        show("enlarged ratio, mean", column["enlarged"].mean())
        for name in GLIOMA.region_names:
            show(f"round-trip Dice {name}, mean", column[name].mean(), least=0.995)
        show("maps in a phase II shard", len(variants(PHASES[-1])), least=32)
        show("files to that shard, mean CPU s", column["prepare"].mean())
        show("files to that shard, worst CPU s", column["prepare"].max(), most=4)
        show("its size, worst MB", column["shard bytes"].max() / 1e6, most=30)
        show("prediction outside the networks, files to mask, worst CPU s", column["predict"].max(), most=1.5)
        show("peak memory of all that, GB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)

        hard = []
        for make in HARD_DENSITIES.values():
            density, start = make(1.0), time.process_time()
            cube_map = solve(density)
            hard.append((time.process_time() - start, count_folds(cube_map.points), cube_map.mass_error()))
        for name, worst, most in zip(("CPU s", "folds", "mass error"), np.max(hard, axis=0), (5, 0, 0.15), strict=True):
            show(f"{len(hard)} awkward masks, worst {name}", worst, most=most)

        show("omtseg --help, wall s", omtseg("--help")[0], most=0.5)
        if arguments.model:
            one_case = cases[0].scan_paths[0].rpartition("/")[0]
            show(
                "cold omtseg predict of one case, wall s",
                omtseg("predict", arguments.model, one_case, f"{folder}/out")[0],
                most=8,
            )


if __name__ == "__main__":
    main()
