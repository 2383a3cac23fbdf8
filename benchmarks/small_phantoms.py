"""Cases and a model so small that what a benchmark times is the work around them."""

from functools import cache, partial

import nibabel
import numpy as np

from omtseg import storage
from omtseg.cluster.fanout import fan_out
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.options import ReadOptions
from omtseg.data.labels import to_values
from omtseg.data.phantoms import make_phantom
from omtseg.runs.configuration import Configuration

READING = ReadOptions(labels="brats2023")
_BRAINS = 64
_SETTINGS = {
    "view.name": "resize",
    "view.phases": 1,
    "view.copies": 1,
    "view.rotation_degrees": 0,
    "omt.size": 8,
    "network.widths": [4, 4],
    "split.validation": 0.02,
    "train.epochs": 1,
    "train.batch": 32,
    "train.validations": 1,
    "train.keep_best": 1,
    "train.warm_start": False,
    "train.device": "cpu",
    "predict.orientations": 1,
}


def configuration(sequences=GLIOMA_SEQUENCES, overrides=None):
    return Configuration("cpu", overrides=_SETTINGS | {"data.modalities": list(sequences)} | (overrides or {}))


def write(folder, count, sequences=GLIOMA_SEQUENCES):
    """Labelled cases of 16³ voxels. They share some brains, and each has its own noise."""
    for _ in fan_out(partial(_write_one, folder, sequences), range(count), "Writing phantoms", seconds_each=0.01):
        pass


@cache
def _brain(seed):
    return make_phantom(seed, shape=(16, 16, 16), spacing_mm=(9, 9, 9))


def _write_one(folder, sequences, seed):
    phantom, name = _brain(seed % _BRAINS), f"phantom-{seed:06d}"
    noisy = np.ceil(phantom.image * np.random.default_rng(seed).uniform(0.9, 1.1, phantom.image.shape))
    volumes = dict(zip(GLIOMA_SEQUENCES, noisy.astype(np.int16), strict=True))
    volumes["seg"] = to_values(phantom.labels, SCHEMES[READING.labels])
    for role in (*sequences, "seg"):
        image = nibabel.Nifti1Image(volumes[role], phantom.affine)
        storage.write_bytes(storage.join(folder, name, f"{name}_{role}.nii"), image.to_bytes())
