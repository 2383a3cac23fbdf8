"""Labelled glioma cases as an nnU-Net data set, and the plans that nnU-Net makes for it. Needs the `peers` extra."""

import json
import os
import shutil

from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.case import read_case, relabelled
from omtseg.data.labels import to_values

NUMBER, NAME, CONFIGURATION = 1, "Dataset001_Glioma", "3d_fullres"
# As in nnU-Net's own conversion of BraTS, it learns the three nested regions. The values are those of BraTS 2023.
REGIONS = {
    "labels": {"background": 0, "whole tumour": [1, 2, 3], "tumour core": [1, 3], "enhancing tumour": 3},
    "regions_class_order": [2, 1, 3],
}


def use_folder(folder):
    """nnU-Net reads its folders from the environment."""
    os.environ.update({f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")})


def scan_paths(files):
    """In the order of the data set's channels."""
    return [files.scans[sequence] for sequence in GLIOMA_SEQUENCES]


def plan(cases, folder, memory_gb=None):
    """Convert the cases and plan with nnU-Net's defaults. Returns the contents of the plans and of dataset.json.

    The scans are linked as they are. The labels are rewritten, since their schemes may differ from case to case.
    """
    use_folder(folder)
    from nnunetv2.experiment_planning.plan_and_preprocess_api import (
        extract_fingerprint_dataset,
        plan_experiment_dataset,
    )

    root = folder / "raw" / NAME
    shutil.rmtree(root, ignore_errors=True)
    for name in ("imagesTr", "labelsTr"):
        (root / name).mkdir(parents=True)
    for files in cases:
        for channel, path in enumerate(scan_paths(files)):
            (root / f"imagesTr/{files.name}_{channel:04d}.nii.gz").symlink_to(path)
        case = relabelled(read_case(files, with_labels=True, working_mm=0), GLIOMA)
        (root / f"labelsTr/{files.name}.nii.gz").write_bytes(case.frame.encode(to_values(case.labels, GLIOMA)))
    dataset = {"channel_names": dict(enumerate(GLIOMA_SEQUENCES)), "numTraining": len(cases), "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(dataset | REGIONS))
    extract_fingerprint_dataset(NUMBER, num_processes=1, verbose=False, show_progress_bar=False)
    plans, _ = plan_experiment_dataset(NUMBER, gpu_memory_target_in_gb=memory_gb)
    return plans, dataset | REGIONS
