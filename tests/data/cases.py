"""Small cases written with plain nibabel, so that the reader is checked against another writer."""

import functools
from pathlib import Path

import nibabel
import numpy as np

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import make_phantom

# The stored value of background, oedema, necrosis and ET, from the releases' own descriptions.
VALUES = {
    "brats2021": (0, 2, 1, 4),
    "brats2023": (0, 2, 1, 3),
    "brats2024": (0, 2, 1, 3),
    "brats2024-ped": (0, 4, 2, 1),
    "lumiere": (0, 3, 2, 1),
    "msd": (0, 1, 2, 3),
}


@functools.cache
def phantom(seed=0):
    return make_phantom(seed, (30, 34, 28), (5.0, 5.5, 5.25))


def labels(scheme="brats2021", seed=0):
    return np.array(VALUES[scheme], np.uint8)[phantom(seed).labels]


def save(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, phantom().affine if affine is None else affine, dtype=voxels.dtype).to_filename(path)
    return str(path)


def write_case(folder, name="BraTS2021_00001", *, seed=0, affine=None, **replaced):
    """A case in the 2021 layout. Keywords replace its volumes, and None leaves one out."""
    volumes = dict(zip(GLIOMA_SEQUENCES, phantom(seed).image, strict=True)) | {"seg": labels(seed=seed)} | replaced
    return {
        role: save(folder / name / f"{name}_{role}.nii.gz", volume, affine)
        for role, volume in volumes.items()
        if volume is not None
    }


def only_files(data, **options):
    found = find_cases(str(data), **options)
    assert found.problems == []
    (files,) = found.cases
    return files


def read_only(data, with_labels=True, **options):
    return read_case(only_files(data, **options), options.get("modalities", GLIOMA_SEQUENCES), with_labels=with_labels)


def assert_is_phantom(case, seed=0):
    assert np.array_equal(case.image, phantom(seed).image[:, *case.frame.box])
    assert case.image.sum(dtype=float) == phantom(seed).image.sum(dtype=float)
    assert np.array_equal(case.labels, phantom(seed).labels[case.frame.box])
