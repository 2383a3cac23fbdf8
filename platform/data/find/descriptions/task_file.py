"""What `--labels` names: a built-in scheme, or a file that describes the task."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from omtseg import storage
from omtseg.config.schemes import CUSTOM, SCHEMES, build_task
from omtseg.config.sequences import sequence_named, sequence_order
from omtseg.config.task import Colour, Task, tissue_named
from omtseg.data.find import names
from omtseg.data.find.descriptions import dataset_json
from omtseg.data.find.descriptions.dataset_json import (
    Labels,
    check_count,
    is_background,
    stored_values,
)
from omtseg.errors import InputError

_KEYS = ("name", "sequences", "classes", "regions", "magnify", "background")
_CLASS_KEYS = ("name", "value", "values", "colour", "color")


def task_named(labels: str | Task) -> Task:
    """The task that a scheme's name, a label file or a dataset.json stands for.

    Example:
        >>> task_named("brats2024").region_names
        ('WT', 'TC', 'ET', 'RC')
    """
    if isinstance(labels, Task):
        if fault := _fault_of_name(labels):
            raise InputError(f"In the task given as labels, {fault}.")
        return labels
    text = str(labels).strip()
    if text.lower() in SCHEMES:
        return SCHEMES[text.lower()]
    if is_path(text):
        return _read_task(storage.absolute(text))
    raise InputError(
        f"'{text}' is not a label scheme.{_suggestion(text, SCHEMES)} --labels takes one of {', '.join(SCHEMES)}, "
        "or the path of a label file, such as labels.yaml."
    )


def is_path(labels: str) -> bool:
    """Whether `labels` is meant as a file. No scheme has a dot or a slash in its name."""
    return bool(re.search(r"[./\\]", labels))


def _read_task(path: str) -> Task:
    try:
        content = storage.read_json(path) if path.lower().endswith(".json") else storage.read_yaml(path)
    except FileNotFoundError:
        raise InputError(f"The label file {path} does not exist. Check the path.") from None
    if isinstance(content, dict) and "labels" in content and content.keys().isdisjoint(set(_KEYS) - {"name"}):
        return _task_of_dataset_json(content, path)
    try:
        return _task(_keyed(content, _KEYS, "the top level"))
    except ValueError as error:
        raise InputError(f"In {path}, {error}. Correct the file.") from None


def _task_of_dataset_json(content: Mapping[str, Any], path: str) -> Task:
    described = dataset_json.parse_dataset_json(content, path)
    if described.scheme is None:
        raise InputError(
            described.labels_problem or f'{path} names no labels. List them as in "labels": {{"tumour": 1}}.'
        )
    return described.scheme.with_sequences(sorted(set(described.channels or ()) - {names.SKIPPED}, key=sequence_order))


def _task(content: Mapping[str, Any]) -> Task:
    labels, colours = _classes(content.get("classes"))
    classes = {name: values for name, values in labels.items() if not is_background(name)}
    if zero := [name for name, values in classes.items() if 0 in values]:
        raise ValueError(f"{zero[0]} has the value 0, which is always the background")
    check_count(len(classes), "classes")
    background = {value for name in labels.keys() - classes.keys() for value in labels[name]}
    if content.get("background"):
        background.update(stored_values(content["background"], "background"))
    regions = _regions(content.get("regions"), classes)
    task = build_task(
        str(content.get("name") or CUSTOM),
        classes,
        regions,
        colours=colours,
        background=tuple(sorted(background - {0})),
        sequences=_sequences(content.get("sequences")),
    )
    if content.get("magnify") is not None:
        task = task.model_copy(update={"magnified": _region_to_magnify(str(content["magnify"]), task)})
    task = _like_built_in(task, keep_colours=bool(colours))
    if fault := _fault_of_name(task):
        raise ValueError(fault)
    return task


def _keyed(content: Any, known: tuple[str, ...], place: str) -> dict[str, Any]:
    """`content` under lower-case keys, all of them `known`."""
    if not isinstance(content, dict):
        raise ValueError(f"{place} must hold lines of the form `key: value`")
    keyed = {key.strip().lower(): value for key, value in content.items()}
    if len(keyed) < len(content):
        raise ValueError(f"{place} has a key twice, in different letter case")
    if unknown := [key for key in keyed if key not in known]:
        raise ValueError(
            f"{place} has the unknown key {unknown[0]!r:.80}.{_suggestion(unknown[0], known)} "
            f"The keys are {', '.join(known)}"
        )
    return keyed


def _classes(listed: Any) -> tuple[Labels, dict[str, Colour]]:
    if not listed or not isinstance(listed, dict):
        raise ValueError("`classes` must give each class's name and stored value, as in `classes: {tumour: 1}`")
    plain, colours = {}, {}
    for key, entry in listed.items():
        plain[key] = entry
        if not isinstance(entry, dict):
            continue
        fields = _keyed(entry, _CLASS_KEYS, f"the class {key}")
        by_value = key.strip().isdecimal()
        plain[key] = fields.get("name") if by_value else fields.get("value", fields.get("values"))
        name = str(plain[key] if by_value else key).strip()
        for spelling in fields.keys() & {"colour", "color"}:
            colours[name] = _colour(fields[spelling], name)
    return dataset_json.listed_labels(plain), colours


def _colour(text: Any, owner: str) -> Colour:
    if not isinstance(text, str) or not re.fullmatch(r"#?[0-9a-fA-F]{6}", text.strip()):
        raise ValueError(f'the colour of {owner} must be like "#ff8000", in quotes, because # starts a comment in YAML')
    red, green, blue = bytes.fromhex(text.strip().removeprefix("#"))
    return red, green, blue


def _regions(listed: Any, classes: Labels) -> dict[str, list[str]] | None:
    """Each region's classes, which may be given under any spelling of their names, or by their values."""
    if not listed:
        return None
    if not isinstance(listed, dict):
        raise ValueError("`regions` must give each region's name and classes, as in `regions: {WT: [oedema, core]}`")
    check_count(len(listed), "regions")
    class_of = {str(value): name for name, values in classes.items() for value in values}
    class_of |= {tissue_named(name): name for name in classes}
    regions = {}
    for region, entry in listed.items():
        members = [entry] if isinstance(entry, str) and entry in classes else _words(entry)
        if not members:
            raise ValueError(f"the region {region} holds no class")
        if unknown := [member for member in members if tissue_named(member) not in class_of]:
            raise ValueError(
                f"the region {region} holds {unknown[0]:.80}, which is not among the classes."
                f"{_suggestion(unknown[0], classes)} They are {', '.join(classes)}"
            )
        held = {class_of[tissue_named(member)] for member in members}
        regions[region.strip()] = [name for name in classes if name in held]
    return regions


def _region_to_magnify(text: str, task: Task) -> str:
    for region in task.region_names:
        if tissue_named(region) == tissue_named(text):
            return region
    raise ValueError(f"`magnify` names {text:.80}, which is not among the regions, {', '.join(task.region_names)}")


def _sequences(listed: Any) -> tuple[str, ...]:
    sequences = tuple(map(sequence_named, _words(listed)))
    if not all(map(names.is_sequence_name, sequences)):
        raise ValueError("`sequences` must be a list of names, as in `sequences: [flair, t1ce, adc]`")
    return sequences


def _words(entry: Any) -> list[str]:
    """From a list, or from a text with commas."""
    if entry is None:
        return []
    return [str(word).strip() for word in (entry if isinstance(entry, list) else str(entry).split(","))]


def _like_built_in(task: Task, *, keep_colours: bool) -> Task:
    """The built-in scheme that `task` equals. If it differs from one in values alone, it takes that one's order."""
    alike = [scheme for scheme in SCHEMES.values() if _meaning(scheme) == _meaning(task) and not scheme.any_value]
    if not alike:
        return task
    for scheme in alike:
        if scheme.tissue_of_value == task.tissue_of_value and not task.background and not keep_colours:
            return scheme.with_sequences(task.sequences)
    tissues = [kind.tissue for kind in alike[0].classes]
    classes = sorted(task.classes, key=lambda kind: tissues.index(kind.tissue))
    regions = sorted(task.regions, key=lambda region: alike[0].region_names.index(region.name))
    return task.model_copy(update={"classes": tuple(classes), "regions": tuple(regions)})


def _meaning(task: Task) -> tuple[str, dict[str, set[str]]]:
    return task.magnified, task.tissues_of_region


def _fault_of_name(task: Task) -> str | None:
    """Masks state their task's name, so it must fit their header and must not pass for another scheme."""
    if (safe := dataset_json.safe_task_name(task.name)) != task.name:
        return (
            f"the name {task.name!r} does not fit a mask's header. Use up to {dataset_json.MAX_NAME_CHARACTERS} "
            f"English letters, digits, hyphens and underscores, as in {safe}"
        )
    scheme = SCHEMES.get(task.name.lower())
    # A model's task may lack some of its scheme's classes and regions.
    if scheme and not (
        task.name == scheme.name
        and not task.background
        and set(task.regions) <= set(scheme.regions) | set(SCHEMES["brats2023"].regions)
        and task.tissue_of_value.items() <= scheme.tissue_of_value.items()
    ):
        return f"the name {task.name} belongs to a built-in scheme with other classes or regions. Choose another name"
    return None


def _suggestion(text: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(text.lower()[:80], list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
