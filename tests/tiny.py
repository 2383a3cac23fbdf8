"""Settings under which a whole run takes about a second."""

import json

from omtseg.runs.configuration import Configuration

SMALL = {
    "omt.size": 16,
    "omt.gammas": [1.75, 1.0],
    "view.copies": 1,
    "network.widths": [8, 8, 16],
    "net0.gammas": [1.0],
    "net0.epochs": 2,
    "train.epochs": 3,
    "train.device": "cpu",
    "predict.orientations": 2,
    "predict.maps": 1,
}
# These parts of the presets would double the time of every run. tests/jobs/test_subsets.py keeps them.
PLAIN = {
    "data.scaling": "robust",
    "network.mirrored": False,
    "view.false_alarms": 0,
    "augment.missing": 0,
    "augment.thick_slices": 0,
    "augment.contrast": 0,
    "train.second_lesions": 0,
    "predict.fit": False,
}
TINY = SMALL | PLAIN


def tiny(overrides=None, preset="cpu"):
    return Configuration(preset, overrides={**TINY, **(overrides or {})})


def tiny_arguments(overrides=None):
    """The same, for the command line."""
    pairs = {**TINY, **(overrides or {})}.items()
    return ["--preset", "cpu", *(part for key, value in pairs for part in ("--set", f"{key}={json.dumps(value)}"))]
