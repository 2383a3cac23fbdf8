"""Settings as stored results know them. Adding a setting, or changing a default, must rename no stage and no model."""

from collections.abc import Mapping
from typing import Any

from omtseg.config.settings import Section, Settings

# The settings of the first release, with their defaults then. Stored names were hashed from these: never edit them.
_SCHEDULE = {
    "epochs": 300,
    "samples_per_case": 1,
    "batch": 2,
    "optimiser": "adamw",
    "learning_rate": 0.001,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "frozen_norm": 0.0,
    "max_minutes": None,
}
FIRST_RELEASE: dict[str, Any] = {
    "data": {"modalities": ["flair", "t1", "t1ce", "t2"], "scaling": "zscore"},
    "split": {"validation": 0.2, "test": 0.0, "seed": 0},
    "view": {
        "name": "omt",
        "phases": None,
        "copies": 1,
        "rotation_degrees": 0.0,
        "window": 96,
        "spacing_mm": None,
        "overlap": 0.5,
        "foreground": 0.5,
    },
    "omt": {
        "size": 128,
        "solver": "entropic",
        "gammas": [1.0, 1.5, 1.75, 2.0],
        "predict_gamma": 1.75,
        "dilation": 5.0,
        "blur": 5.0,
        "partitions": None,
        "mesh_mm": None,
        "refine": True,
    },
    "network": {"name": "resunet", "widths": None, "options": {}, "outputs": "regions"},
    "loss": {"dice": 1.0, "cross_entropy": 1.0},
    "loss_options": {},
    "net0": {
        **_SCHEDULE,
        "gammas": [1.0],
        "loss": {"dice": 1.0, "cross_entropy": 1.0},
        "loss_options": {},
        "regions": "wt",
        "threshold": 0.5,
    },
    "train": {
        **_SCHEDULE,
        "warm_start": False,
        "fresh_views": False,
        "keep_best": 3,
        "validations": 20,
        "seed": 0,
        "precision": "auto",
        "workers": 1,
        "cpus": None,
        "device": "auto",
    },
    "augment": {"orientations": "all", "intensity": 0.1, "bias_field": 0.0, "noise": 0.0},
    "predict": {
        "checkpoints": 3,
        "orientations": 5,
        "maps": 1,
        "agreement": 0.8,
        "min_et_mm3": 0.0,
        "min_component_mm3": 0.0,
    },
}
# Every later setting, by its dotted key, with the value that gives the behaviour from before it existed.
ADDED: dict[str, Any] = {
    "train.compile": True,
    "train.tracker": "none",
    "view.false_alarms": 0.0,
    "net0.second_lesions": 0.0,
    "train.second_lesions": 0.0,
    "network.mirrored": False,
    "augment.contrast": 0.0,
    "augment.thick_slices": 0.0,
    "augment.missing": 0.0,
    "predict.clean_up": {},
    "predict.spacing_mm": None,
    "predict.subset_cases": 12,
    "predict.fit": False,
}


def stored_settings(values: Mapping[str, Any]) -> Settings:
    """The settings of a run or a model. Those added since it was stored keep their earlier behaviour."""
    tree = {name: dict(value) if isinstance(value, Mapping) else value for name, value in values.items()}
    for key, earlier in ADDED.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree).setdefault(name, earlier)
    return without_tracker(Settings.model_validate(tree))


def without_tracker(settings: Settings) -> Settings:
    """Only a command's own user may have its curves sent anywhere, so no run or model passes that choice on."""
    return settings.model_copy(update={"train": settings.train.model_copy(update={"tracker": "none"})})


def hashed_values(settings: Settings) -> dict[str, Any]:
    """The values that name a stage, by section. A later setting counts only where it changes the behaviour."""
    return _hashed(settings, FIRST_RELEASE, prefix="")


def changed_values(settings: Settings) -> dict[str, Any]:
    """The values that name a model: those of `hashed_values` that differ from the first release's defaults."""
    changed = {}
    for name, value in hashed_values(settings).items():
        first = FIRST_RELEASE.get(name, {})
        if value == first:
            continue
        if isinstance(getattr(settings, name), Section):
            value = {key: inner for key, inner in value.items() if key not in first or inner != first[key]}
        changed[name] = value
    return changed


def _hashed(section: Section, first: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    values = {}
    for name, value in section.model_dump(mode="json").items():
        held = getattr(section, name)
        if isinstance(held, Section):
            if inner := _hashed(held, first.get(name, {}), f"{prefix}{name}."):
                values[name] = inner
        elif name in first:
            values[name] = value
        elif f"{prefix}{name}" in ADDED:
            if value != ADDED[f"{prefix}{name}"]:
                values[name] = value
        elif held != type(section).model_fields[name].default:
            values[name] = value
    return values
