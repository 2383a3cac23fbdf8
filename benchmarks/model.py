"""A model's accuracy and speed: `python -m benchmarks.model 2MM/test 1MM [--model MODEL]`.

Without `--model` it measures the included one. Everything is from files to files, with the model's own voting.
"""

import argparse
import os
import tempfile
import time

import numpy as np

from benchmarks.measuring import best_seconds, omtseg, show
from omtseg.config.process import PROCESS_SETTINGS

os.environ.update(PROCESS_SETTINGS | dict(os.environ), OMTSEG_NO_RAY="1")

from omtseg.config.schemes import GLIOMA
from omtseg.data.find.discovery import find_cases
from omtseg.infer import Segmenter
from omtseg.jobs.evaluate import evaluate
from omtseg.jobs.predict import predict
from omtseg.storage.tables import read_csv


def accuracy(name, model, data, folder, least_dice=None):
    rows = predict(model, data, f"{folder}/masks")
    evaluate(f"{folder}/masks", data, f"{folder}/scores")
    scores = read_csv(f"{folder}/scores/scores.csv")
    for title, column, least in (("Dice", "dice", least_dice), ("lesion-wise Dice", "lesion_dice", 0.82)):
        means = [np.mean([float(row[column]) for row in scores if row["region"] == r]) for r in GLIOMA.region_names]
        show(f"{name}, {title}: {' / '.join(f'{mean:.3f}' for mean in means)}", np.mean(means), least=least)
    by_case = [np.mean([float(score["dice"]) for score in scores if score["case"] == row["case"]]) for row in rows]
    poor, flagged = np.array(by_case) < 0.7, np.array([row["review"] for row in rows])
    print(
        f"  flagged: {flagged[poor].sum()} of {poor.sum()} under 0.7, {flagged[~poor].sum()} of {(~poor).sum()} others"
    )


def subsets(model):
    """From the validation cases, as on the model's card."""
    task, means = model.task, {scores.sequences: np.mean(list(scores.dice.values())) for scores in model.subsets}
    show("all four sequences minus FLAIR with T1CE", means[task.sequences] - means["flair", "t1ce"], most=0.02)
    show("mean of the 15 subsets over all four", np.mean(list(means.values())) / means[task.sequences], least=0.87)


def speed(model, segmenter, data, folder):
    cases = [os.path.dirname(files.scan_paths[0]) for files in find_cases(data).cases]
    seconds = [
        best_seconds(lambda case=case: segmenter.segment(case).save(f"{folder}/mask.nii.gz"), 2, time.perf_counter)
        for case in cases
    ]
    show("a 1 mm case, files to mask, mean wall s", np.mean(seconds))
    show("a 1 mm case, files to mask, worst wall s", max(seconds), most=1.5)
    cold = min(omtseg("predict", model, cases[0], f"{folder}/cold-{number}.nii.gz")[0] for number in range(2))
    show("the same from a cold start, wall s", cold, most=4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test")
    parser.add_argument("full_size")
    parser.add_argument("--model", default="included")
    arguments = parser.parse_args()
    segmenter = Segmenter.load(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        accuracy("2 mm", arguments.model, arguments.test, f"{folder}/2mm", least_dice=0.85)
        accuracy("1 mm", arguments.model, arguments.full_size, f"{folder}/1mm")
        speed(arguments.model, segmenter, arguments.full_size, folder)
    if segmenter.description.subsets:
        subsets(segmenter.description)


if __name__ == "__main__":
    main()
