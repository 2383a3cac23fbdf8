"""Train the included model: `python -m benchmarks.included_model DATA OUT`, where DATA is the 91 training patients.

Cross-validation fits the clean-up and gives the card's scores. The model itself then learns from every patient, and
replaces the one in the package. The command resumes.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from benchmarks.measuring import show
from omtseg.config.schemes import GLIOMA
from omtseg.infer.review import REVIEW_DOUBT
from omtseg.jobs.train import Configuration, Folds, train
from omtseg.models import included, saved, weights
from omtseg.models.card import model_card
from omtseg.storage.tables import read_csv

FOLDS = 3
SETTINGS = {
    "omt.size": 64,
    "network.widths": [16, 32, 64, 128, 160],
    "view.copies": 5,
    "net0.gammas": [1.0],
    "net0.epochs": 250,
    "train.epochs": 800,
    **{f"{section}.batch": 4 for section in ("net0", "train")},
    **{f"{section}.learning_rate": 0.008 for section in ("net0", "train")},
    **{f"{section}.weight_decay": 0.05 for section in ("net0", "train")},
    **{f"{section}.frozen_norm": 0.2 for section in ("net0", "train")},
    "net0.second_lesions": 0.2,
    "train.validations": 1,  # so that no validation label chooses a checkpoint
    "train.keep_best": 1,
    "train.compile": False,
    "augment.missing": 0.5,
    "augment.thick_slices": 0.25,
    "augment.intensity": 0.25,
    "augment.bias_field": 0.2,
    "augment.contrast": 0.3,
    "predict.checkpoints": 1,
    "predict.subset_cases": 91,
}
ABOUT = """\
This is the model that comes with omtseg, for adult gliomas before treatment. `omtseg predict SCANS OUT` uses it.

## Data and limits

It learned from only 91 patients, whose scans were averaged to 2 mm and 8 bits. It therefore draws no detail finer than
2 mm, and can miss a lesion of a few millimetres. It has seen no healthy brain, metastasis, meningioma, child or
operated patient. It was scored on patients of the same collections, and scores elsewhere will be lower.

The scans and their experts' labels are from BraTS 2018, 2019 and 2021 (Menze et al. 2015; Bakas et al. 2017 and 2018;
Baid et al. 2021) and BraTS-Africa (Adewole et al. 2023). Their terms differ by release, and some allow research only,
so **these weights are for research only**. Cite those papers when you use them.

The scores below are of a cross-validation with the same settings, whose networks each learned from two thirds of the
patients. `python -m benchmarks.included_model DATA OUT` trains all of them.
"""


def configuration(minutes, **more):
    limits = {"net0.max_minutes": minutes / 4, "train.max_minutes": minutes * 3 / 4} if minutes else {}
    return Configuration("cpu", overrides=SETTINGS | limits | more)


def cross_validate(data, out, minutes, only=None):
    return train(data, f"{out}/folds", configuration(minutes), folds=Folds(FOLDS, only)).model


def train_on_everyone(data, out, minutes):
    return train(data, f"{out}/everyone", configuration(minutes, **{"split.validation": 0})).model


def package(model_folder, validated_folder, target):
    """Write the model in float16, with the clean-up and the scores of the cross-validated one."""
    model, validated = map(saved.read_description, (model_folder, validated_folder))
    groups = weights.read(f"{model_folder}/{model.weights}")
    halved = {
        group: {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
        for group, tensors in groups.items()
    }
    data = weights.encode(halved)
    settings = model.settings.model_copy(update={"predict": validated.settings.predict})
    measured = {"scores": validated.scores, "subsets": validated.subsets}
    model = model.model_copy(update={"weights": weights.file_name(data), "settings": settings, **measured})
    shutil.rmtree(target, ignore_errors=True)
    saved.write_model(target, model, data)
    Path(target, saved.CARD).write_text(model_card(model, ABOUT))
    show("the weights, MB", len(data) / 1e6, most=20)
    return model


def show_validation(out, model):
    rows = read_csv(f"{out}/folds/validation.csv")
    dice, lesion_wise = (
        np.array([[float(row[f"{measure}_{region}"]) for region in GLIOMA.region_names] for row in rows]).mean(1)
        for measure in ("dice", "lesion_dice")
    )
    show(f"mean Dice of {len(rows)} cases, out of fold", dice.mean())
    show("mean lesion-wise Dice", lesion_wise.mean())
    flagged = np.array([float(row["doubt"]) > REVIEW_DOUBT for row in rows])
    show(f"share of the {(dice < 0.7).sum()} cases under 0.7 that doubt flags", flagged[dice < 0.7].mean(), least=0.8)
    show("share of the others that it flags", flagged[dice >= 0.7].mean())
    means = {scores.sequences: np.mean(list(scores.dice.values())) for scores in model.subsets}
    full = means[model.task.sequences]
    show("all four sequences minus FLAIR with T1CE", full - means["flair", "t1ce"], most=0.02)
    show("mean of the 15 subsets over all four", np.mean(list(means.values())) / full, least=0.87)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--minutes", type=float, help="shorten each model's schedule to this")
    data, out, minutes = vars(parser.parse_args()).values()
    validated = cross_validate(data, out, minutes)
    show_validation(out, package(train_on_everyone(data, out, minutes), validated, included.FOLDER))


if __name__ == "__main__":
    main()
