"""Train the included model: `python -m benchmarks.included_model 2MM/train RUN`.

It is the `cpu` preset with a fixed number of epochs in place of its time limits. The command resumes, and ends by
replacing the model in the package.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks.measuring import show
from omtseg.jobs.train import Configuration, train
from omtseg.models import included, saved, weights
from omtseg.models.card import model_card

SETTINGS = Configuration("cpu", overrides={"net0.epochs": 80, "train.epochs": 240})
ABOUT = """\
This is the model that comes with omtseg, for adult gliomas before treatment. `omtseg predict SCANS OUT` uses it.

## Data and limits

It learned from only {patients} patients, whose scans were averaged to 2 mm and 8 bits. It therefore draws no detail
finer than 2 mm, and can miss a second lesion of several millilitres. It has seen no healthy brain, metastasis,
meningioma, child or operated patient. It was scored on a few patients of the same collections, and scores elsewhere
will be lower.

The scans and their experts' labels are from BraTS 2018 to 2021 (Menze et al. 2015; Bakas et al. 2017 and 2018; Baid et
al. 2021) and BraTS-Africa (Adewole et al. 2023). Their terms differ by release, and some allow research only, so
**these weights are for research only**. Cite those papers when you use them.
"""


def package(folder, target):
    """Copy a model with its kernels in float16, which halves its size."""
    model = saved.read_description(folder)
    halved = {
        group: {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
        for group, tensors in weights.read(f"{folder}/{model.weights}").items()
    }
    data = weights.encode(halved)
    model = model.model_copy(update={"weights": weights.file_name(data)})
    shutil.rmtree(target, ignore_errors=True)
    saved.write_model(target, model, data)
    Path(target, saved.CARD).write_text(model_card(model, ABOUT.format(patients=model.training.patients)))
    show("the weights, MB", len(data) / 1e6, most=20)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("run")
    arguments = parser.parse_args()
    package(train(arguments.data, arguments.run, SETTINGS).model, included.FOLDER)


if __name__ == "__main__":
    main()
