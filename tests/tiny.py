"""Settings under which a whole run takes about a second."""

import json

from omtseg.runs.configuration import Configuration

TINY = {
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
    # The tests of these two switch them on. They add 16 predictions of every validation case.
    "predict.fit": False,
    "augment.missing": 0,
}


def tiny(overrides=None, preset="cpu"):
    return Configuration(preset, overrides={**TINY, **(overrides or {})})


def tiny_arguments(overrides=None):
    """The same, for the command line."""
    pairs = {**TINY, **(overrides or {})}.items()
    return ["--preset", "cpu", *(part for key, value in pairs for part in ("--set", f"{key}={json.dumps(value)}"))]
