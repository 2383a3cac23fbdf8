"""Settings come in layers: a preset, then a config file, then `KEY=VALUE` overrides."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from itertools import accumulate
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from omtseg.config.limits import MAX_YAML_DEPTH
from omtseg.config.settings import Settings
from omtseg.config.yaml_text import load_mapping
from omtseg.errors import InputError

_PRESETS = resources.files("omtseg.config") / "presets"
_SECTIONS = [name for name, field in Settings.model_fields.items() if isinstance(field.default, BaseModel)]


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _PRESETS.iterdir())


def preset(name: str) -> Settings:
    if name not in preset_names():
        raise InputError(f"Unknown preset {name!r}. Choose from {', '.join(preset_names())}.")
    return apply(Settings(), parse_yaml((_PRESETS / f"{name}.yaml").read_bytes(), f"The preset {name}"))


def parse_yaml(text: bytes, source: str) -> dict[str, Any]:
    values = load_mapping(text, source)
    check_distinct(values, source)
    return values


def check_distinct(values: Mapping[str, Any], source: str) -> None:
    """Refuse a key that would replace what an earlier one has set, however the two are spelt."""
    earlier: dict[str, str] = {}  # each setting so far, and each group that holds one, with that setting
    for key, value in _dotted(values):
        if key in earlier:
            clash = "is written twice" if earlier[key] == key else f"would replace the earlier {earlier[key]}"
            raise InputError(f"In {source}, {key} {clash}. Join the two, or remove one.")
        for leaf in _leaves(key, value):
            earlier.update(dict.fromkeys(accumulate(leaf.split(".", MAX_YAML_DEPTH), "{}.{}".format), leaf))


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` strings, whose values are YAML."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not text.strip():
            raise InputError(f"--set {pair} gives no value. Write it as KEY=VALUE, such as omt.size=64.")
        values[key.strip()] = parse_yaml(f"value: {text}".encode(), f"--set {pair}")["value"]
    return values


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell sections with dots. A setting that is itself a mapping, such as `loss`, stays whole."""
    return dict(_dotted(values))


def _dotted(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key in _SECTIONS and isinstance(value, Mapping | None):  # None is a section with no lines under it
            yield from ((f"{key}.{name}", inner) for name, inner in (value or {}).items())
        else:
            yield key, value


def apply(settings: Settings, *layers: Mapping[str, Any]) -> Settings:
    """Return `settings` with each layer's values in place. Keys may be dotted or nested."""
    tree = settings.model_dump(mode="json")
    known = list(flatten(tree))
    for layer in map(flatten, layers):
        for section in ("net0", "train"):
            # Whoever asks for a number of epochs should get it, not an earlier layer's time limit.
            if f"{section}.epochs" in layer:
                tree[section]["max_minutes"] = None
        if layer.get("omt.solver") == "entropic":
            tree["omt"].update(partitions=None, mesh_mm=None)
        for key, value in layer.items():
            if not any(key == name or key.startswith(f"{name}.") for name in known):
                nearest = difflib.get_close_matches(key, known, n=1)
                hint = f"Did you mean {nearest[0]}?" if nearest else f"The groups of settings are {', '.join(tree)}."
                raise InputError(f"There is no setting {key}. {hint}")
            *path, last = key.split(".", MAX_YAML_DEPTH)
            branch = tree
            for part in path:
                branch = branch.setdefault(part, {})
                if not isinstance(branch, dict):
                    raise InputError(f"There is no setting {key}: {part} is a single value.")
            branch[last] = json.loads(json.dumps(value, default=str))  # a copy, so later keys leave the layer alone
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError(" ".join(map(_explain, error.errors()))) from None


def _explain(fault: Any) -> str:
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return f"The setting {'.'.join(map(str, fault['loc']))} cannot be {fault['input']!r}: {fault['msg']}."


def differences(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    before, after = (flatten(settings.model_dump(mode="json")) for settings in (old, new))
    return {key: (before[key], after[key]) for key in before if before[key] != after[key]}


def to_yaml(values: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(dict(values), sort_keys=False, default_flow_style=None).encode()
