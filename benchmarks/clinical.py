"""Accuracy, time and memory on raw scans: `python -m benchmarks.clinical DATA [--model MODEL]`.

DATA holds `layouts/with-skull`, `layouts/not-coregistered`, `clinical/with-skull-reference`, `clinical/low-grade` and
`clinical/dicom-study`. Every run starts with an empty cache. Times are those of a new process, on two cores.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import nibabel
import numpy as np
import SimpleITK
from deepbet import BrainExtraction

from benchmarks.measuring import best_seconds, show
from omtseg.data import images
from omtseg.data.case import read_case
from omtseg.data.clinical import cache
from omtseg.data.clinical.brain import find_brain, solid
from omtseg.data.clinical.raw_scan import RawScan
from omtseg.data.clinical.registration import Registration, distance_mm
from omtseg.data.clinical.volume import Volume, mapped
from omtseg.data.find.discovery import find_cases
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict
from omtseg.metrics.overlap import Overlap

ANTS_NAMES = {"flair": "fla", "t1ce": "t1c", "t2": "t2"}
LPS = np.diag([-1.0, -1, 1, 1])


def pose_of(transform):
    """From the fixed scan's RAS millimetres to the moving scan's. ITK's are LPS."""
    origin, *ends = (np.array(transform.TransformPoint(point.tolist())) for point in np.eye(4, 3, -1))
    pose = np.eye(4)
    pose[:3] = np.column_stack([*(end - origin for end in ends), origin])
    return LPS @ pose @ LPS


def simpleitk_pose(fixed_path, moving_path):
    """The usual recipe: Mattes mutual information at 2 mm, on three levels, by regular-step descent."""
    fixed, moving = (_at_2_mm(SimpleITK.ReadImage(path, SimpleITK.sitkFloat32)) for path in (fixed_path, moving_path))
    method = SimpleITK.ImageRegistrationMethod()
    method.SetInitialTransform(SimpleITK.CenteredTransformInitializer(fixed, moving, SimpleITK.Euler3DTransform()))
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([0.5, 0.25, 0.1], 1)
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([4, 2, 0])
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 100, 0.6)
    method.SetOptimizerScalesFromPhysicalShift()
    return pose_of(method.Execute(fixed, moving))


def _at_2_mm(image):
    size = [round(count * mm / 2) for count, mm in zip(image.GetSize(), image.GetSpacing(), strict=True)]
    linear, origin = SimpleITK.sitkLinear, image.GetOrigin()
    return SimpleITK.Resample(image, size, SimpleITK.Transform(), linear, origin, [2] * 3, image.GetDirection())


def registration(data, model, work):
    references = data / "clinical/with-skull-reference"
    (files,) = find_cases(str(data / "layouts/with-skull")).cases
    case = read_case(files)
    poses = case.preparation.poses
    t1_points_mm = mapped(np.linalg.solve(poses["t1"], case.frame.affine), np.argwhere(case.brain)[::100].T)
    scans = {name: RawScan.of(images.read(path), 0, 1.0).volume for name, path in files.scans.items()}
    outline = Volume(case.brain, case.frame.affine).moved(np.linalg.inv(poses["t1"]))
    for name, theirs in ANTS_NAMES.items():
        ants = pose_of(SimpleITK.ReadTransform(references / f"{theirs}_to_t1_0GenericAffine.mat"))
        ours = np.linalg.solve(poses[name], poses["t1"])
        show(f"{name} to t1: mm from ANTs, RMS over the brain", distance_mm(ours, ants, t1_points_mm), most=1)
        show("  by the headers alone", distance_mm(np.eye(4), ants, t1_points_mm))
        started = time.process_time()
        peer = simpleitk_pose(files.scans["t1"], files.scans[name])
        peer_seconds = time.process_time() - started
        show("  by SimpleITK", distance_mm(peer, ants, t1_points_mm))
        seconds = best_seconds(lambda name=name: Registration(scans["t1"], None, outline).pose_of(scans[name], None), 1)
        show("  CPU seconds", seconds, most=round(peer_seconds / 2, 2))
        show("  CPU seconds of SimpleITK", peer_seconds)


def brain(data, model, work):
    """On the T1CE, since HD-BET's mask lies on its grid."""
    (files,) = find_cases(str(data / "layouts/with-skull")).cases
    head = RawScan.of(images.read(files.scans["t1ce"]), 0, 1.0).volume
    hd_bet = nibabel.as_closest_canonical(nibabel.load(data / "clinical/with-skull-reference/brain-on-t1ce.nii.gz"))
    ways = {
        "omtseg": lambda: find_brain(head).resampled(head.affine, head.voxels.shape),
        "deepbet's own code": lambda: BrainExtraction(no_gpu=True).run_model(head.voxels),
    }
    for name, find in ways.items():
        started = time.process_time()
        found = solid(find() > 0.5)
        show(f"brain by {name}: CPU seconds", time.process_time() - started)
        show("  Dice with HD-BET", Overlap.of(found, hd_bet.get_fdata() > 0).dice)


def with_skull(data, model, work):
    labelled = work / "labelled/with-skull"
    labelled.mkdir(parents=True)
    (files,) = find_cases(str(data / "layouts/with-skull")).cases
    for name, path in {**files.scans, "seg": data / "clinical/with-skull-reference/tumour-on-t1ce.nii.gz"}.items():
        shutil.copy(path, labelled / f"{name}.nii.gz")
    dice = scored(model, labelled, work, "brats2021")
    for region, by_case in dice.items():
        show(f"with-skull: {region} Dice", by_case[0], least=0.87 if region == "WT" else None)


def not_coregistered(data, model, work):
    (row,) = predicted(model, data / "layouts/not-coregistered", work)
    show("not-coregistered: whole tumour, mL", row["wt_ml"], least=1)


def low_grade(data, model, work):
    (dice,) = scored(model, data / "clinical/low-grade", work, "binary").values()
    print("  ", *(f"{value:.2f}" for value in dice))
    show(f"low-grade: mean WT Dice of {len(dice)} cases", fmean(dice), least=0.8)


def cold_start(data, model, work):
    runs = []
    for number in range(3):
        out, environment = work / f"out-{number}", os.environ | {cache.CACHE: str(work / f"cache-{number}")}
        environment.pop("OMP_NUM_THREADS", None)
        command = [sys.executable, "-m", "omtseg", "predict", model, data / "clinical/dicom-study", out]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, preexec_fn=_on_two_cores)
        _, status, usage = os.wait4(process.pid, 0)
        if status or not list(out.glob("dicom/*.dcm")):
            sys.exit("The DICOM study gave no DICOM-SEG.")
        runs.append((time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9))
    seconds, cpu_seconds, peak_gb = np.median(runs, axis=0)
    (row,) = csv.DictReader((out / "cases.csv").read_text().splitlines())
    show("dicom-study: whole tumour, mL (about 70)", float(row["wt_ml"]))
    show("dicom-study: seconds from a cold start to DICOM-SEG, median of 3", seconds, most=15)
    show("  CPU seconds", cpu_seconds)
    show("  peak GB", peak_gb, most=3)


def _on_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def predicted(model, scans, work):
    rows = predict(model, str(scans), str(work / "masks"))
    for row in rows:
        if row["status"] == "failed" or row["review"]:
            print(f"   {row['case']}: {row.get('message') or row['review_reason']}")
    return rows


def scored(model, labelled, work, scheme):
    """Each region's Dice in each case, as `omtseg evaluate` gives it. A case that failed scores 0."""
    predicted(model, labelled, work)
    evaluate(str(work / "masks"), str(labelled), str(work / "scores"), labels=scheme)
    dice = {}
    for row in csv.DictReader((work / "scores/scores.csv").read_text().splitlines()):
        dice.setdefault(row["region"], []).append(float(row["dice"]))
    return dice


PARTS = {part.__name__: part for part in (registration, brain, with_skull, not_coregistered, low_grade, cold_start)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="included")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ |= {cache.CACHE: f"{temporary}/cache", "OMTSEG_NO_RAY": "1"}
        for name in options.only:
            (folder := Path(temporary, name)).mkdir()
            PARTS[name](options.data, options.model, folder)
