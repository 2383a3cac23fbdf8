"""The channels and the task in a Decathlon or nnU-Net `dataset.json`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.config.schemes import CUSTOM, SCHEMES, build_task, glioma_with
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_named
from omtseg.config.task import (
    CAVITY,
    CYST,
    ENHANCING,
    MAX_CLASSES,
    MAX_VALUE,
    NECROSIS,
    OEDEMA,
    Task,
    glioma_tissue_named,
)
from omtseg.data.find import names
from omtseg.errors import InputError

FILE_NAME = "dataset.json"
MAX_NAME_CHARACTERS = 40  # a task's name goes into the 80 bytes of a NIfTI header's description

_BACKGROUND = re.compile(r"(background|bg|empty|unused|placeholder)([-_ ]?(label|class|\d+))?", re.IGNORECASE)
_OUTER_TO_INNER = (OEDEMA, NECROSIS, CYST, ENHANCING, CAVITY)

Labels = dict[str, list[int]]  # the stored values under each name


@dataclass(frozen=True)
class DatasetJson:
    channels: tuple[str, ...] | None = None
    scheme: Task | None = None
    lists_labels: bool = False
    labels_problem: str | None = None  # kept for whoever reads labels, because prediction needs only the channels


def read_dataset_json(path: str) -> DatasetJson:
    """Whatever the file states unambiguously. The rest is None, and is left to --channels and --labels."""
    return parse_dataset_json(storage.read_json(path), path)


def parse_dataset_json(content: Any, path: str) -> DatasetJson:
    if not isinstance(content, dict):
        return DatasetJson()
    channels, labels = _channels(content.get("channel_names") or content.get("modality")), content.get("labels")
    if not labels or not isinstance(labels, dict):
        return DatasetJson(channels, lists_labels=bool(labels))
    try:
        return DatasetJson(channels, _task(content), lists_labels=True)
    except ValueError as error:
        problem = f"In {path}, {error}. Correct its labels, or describe them in a file for --labels."
        return DatasetJson(channels, lists_labels=True, labels_problem=problem)


def describe_labels(task: Task) -> dict[str, Any]:
    """The content of a dataset.json that declares the classes of `task`."""
    meanings = ("background", *task.class_names)
    return {"labels": {str(value): meanings[index] for value, index in sorted(task.index_of_value.items())}}


def listed_labels(listed: Mapping[str, Any]) -> Labels:
    """From {value: name}, {name: value} or {name: [values]}. Raises ValueError."""
    labels: Labels = defaultdict(list)
    for key, entry in listed.items():
        name, values = (entry, key) if key.strip().isdecimal() else (key, entry)
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"the value {key} has {name!r:.40} for a name, which must be a word in quotes")
        labels[name.strip()] += stored_values(values, name.strip())
    return dict(labels)


def stored_values(entry: Any, owner: str) -> list[int]:
    """From a number, a list of numbers, or a text such as "1, 2". Raises ValueError."""
    items = entry if isinstance(entry, list) else str(entry).split(",")
    matches = [re.fullmatch(r"(\d{1,9})(\.0*)?", str(item).strip()) for item in items]
    values = [int(match[1]) for match in matches if match]
    if not values or len(values) < len(items) or max(values) > MAX_VALUE:
        given = "no value" if entry is None else f"the value {entry!r:.40}"
        raise ValueError(f"{owner:.80} has {given}, and needs a whole number up to {MAX_VALUE:,}, or a list of them")
    return list(dict.fromkeys(values))


def is_background(name: str) -> bool:
    return bool(_BACKGROUND.fullmatch(name))


def check_count(count: int, what: str) -> None:
    if not 0 < count <= MAX_CLASSES:
        raise ValueError(f"there are {count} {what}, and a task has from 1 to {MAX_CLASSES}")


def safe_task_name(text: str) -> str:
    """`text` as a name that a mask's header can hold."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:MAX_NAME_CHARACTERS].strip("-") or CUSTOM


def _channels(listed: Any) -> tuple[str, ...] | None:
    """nnU-Net lets channels share a name, such as MRI or zscore, so those get their numbers."""
    if not isinstance(listed, dict):
        return None
    given = [listed.get(str(index)) for index in range(sum(map(str.isdecimal, listed)))]
    channels = [sequence_named(name) for name in given if isinstance(name, str)]
    shared = {name for name, count in Counter(channels).items() if count > 1} - {names.SKIPPED, *GLIOMA_SEQUENCES}
    if len(channels) < len(given):
        return None
    try:
        return names.parse_channels([f"{name}_{at}" if name in shared else name for at, name in enumerate(channels)])
    except InputError:
        return None


def _task(content: Mapping[str, Any]) -> Task:
    listed = listed_labels(content["labels"])
    if any(name.lower() == "ignore" for name in listed):
        raise ValueError(
            "there is an ignore label, which marks voxels that nobody annotated, and omtseg needs every voxel labelled"
        )
    above_zero = {name: [value for value in values if value] for name, values in listed.items()}
    background = tuple(value for name, values in above_zero.items() if is_background(name) for value in values)
    labels = {name: values for name, values in above_zero.items() if values and not is_background(name)}
    check_count(len(labels), "labels beside the background")
    name = safe_task_name(str(content.get("name") or ""))
    if name.lower() in SCHEMES:
        name = CUSTOM
    if glioma := _glioma_task(name, labels, background):
        return glioma
    has_regions = any(isinstance(entry, list) and len(entry) > 1 for entry in content["labels"].values())
    if has_regions:
        classes = _classes_of_regions(labels, content.get("regions_class_order"))
        regions = {region: [kind for kind in classes if classes[kind][0] in held] for region, held in labels.items()}
        return build_task(name, classes, regions, background=background)
    task = build_task(name, dict(sorted(labels.items(), key=lambda label: label[1])), background=background)
    alike = (scheme for scheme in SCHEMES.values() if scheme.tissue_of_value == task.tissue_of_value)
    return task if background else next(alike, task)


def _glioma_task(name: str, labels: Labels, background: tuple[int, ...]) -> Task | None:
    """The task with BraTS's regions, if the labels are all three of its tissues, with at most a cavity and a cyst."""
    tissues: dict[int, str] = {}
    for label, values in labels.items():
        tissue = glioma_tissue_named(label)
        if tissue is None:
            return None
        for value in values:
            tissues[value] = max(tissue, tissues.get(value, tissue), key=_OUTER_TO_INNER.index)
    paediatric = SCHEMES["brats2024-ped"].tissue_of_value
    if tissues == paediatric | {3: NECROSIS} and any({2, 3} <= set(values) for values in labels.values()):
        tissues = paediatric  # WT, TC and ET do not tell the cyst from the rest of the core
    # nnU-Net wants consecutive values, so 2021 labels are often declared with a placeholder 3, which no file holds.
    for scheme in SCHEMES.values():
        if tissues == scheme.tissue_of_value and all(value < max(tissues) for value in background):
            return scheme
    value_of = {tissue: value for value, tissue in tissues.items()}
    if len(value_of) < len(tissues) or not {OEDEMA, NECROSIS, ENHANCING} <= value_of.keys():
        return None
    template = glioma_with(value_of)
    regions = {region.name: region.classes for region in template.regions}
    return build_task(name, {kind: value_of[kind] for kind in template.class_names}, regions, background=background)


def _classes_of_regions(regions: Labels, class_order: Any) -> Labels:
    """One class for the values that lie in the same regions. nnU-Net writes the one in `regions_class_order`."""
    written = stored_values(class_order, "regions_class_order") if class_order else []
    values_within: dict[tuple[str, ...], list[int]] = defaultdict(list)
    members = {name: set(values) for name, values in regions.items()}
    for value in sorted(set().union(*members.values())):
        values_within[tuple(name for name in regions if value in members[name])].append(value)
    check_count(len(values_within), "classes in its regions")
    classes: Labels = {}
    for within, values in values_within.items():
        smallest = min(within, key=lambda name: len(regions[name]))
        name = smallest if len(regions[smallest]) == len(values) else f"rest of {smallest}"
        classes[f"label {values[0]}" if name in classes else name] = sorted(values, key=lambda one: one not in written)
    return classes
