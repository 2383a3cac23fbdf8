"""The channel order and label scheme in a Decathlon or nnU-Net `dataset.json`."""

import re
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.task import Task
from omtseg.data.find import names

FILE_NAME = "dataset.json"

# The depth that a label's name stands for. The first match counts.
_DEPTH_OF_NAME = (
    (r"background|cavity|empty|^rc$", 0),
    (r"edema|whole|flair|^(ed|wt|snfh)$", 1),
    (r"non.?enh|necro|core|cyst|^(ncr|net|netc|tc|cc)$", 2),
    (r"enhanc|^et$", 3),
)


@dataclass(frozen=True)
class DatasetJson:
    channels: tuple[str, ...] | None = None
    scheme: Task | None = None
    lists_labels: bool = False


def read_dataset_json(path: str) -> DatasetJson:
    """Whatever the file states unambiguously. The rest is None, and is left to --channels and --labels."""
    content = storage.read_json(path)
    if not isinstance(content, dict):
        return DatasetJson()
    labels = content.get("labels")
    return DatasetJson(
        _channels(content.get("channel_names") or content.get("modality")), _scheme(labels), bool(labels)
    )


def describe_labels(task: Task) -> dict[str, Any]:
    """The content of a dataset.json that declares `task`."""
    meanings = ("background", *task.class_names)
    return {"labels": {str(value): meanings[index] for value, index in sorted(task.index_of_value.items())}}


def _channels(listed: Any) -> tuple[str, ...] | None:
    if not isinstance(listed, dict):
        return None
    roles = [names.role_of(str(listed.get(str(index)))) for index in range(len(listed))]
    known = [role for role in roles if role in GLIOMA_SEQUENCES]
    if not known or len(set(known)) < len(known):
        return None
    return tuple(role if role in GLIOMA_SEQUENCES else "-" for role in roles)


def _scheme(listed: Any) -> Task | None:
    """Labels come as {value: name}, as {name: value}, or as nested regions {name: [values]}."""
    if not isinstance(listed, dict):
        return None
    table = {"0": 0}
    for key, entry in listed.items():
        name, values = (entry, key) if key.isdigit() else (key, entry)
        depths = [depth for pattern, depth in _DEPTH_OF_NAME if re.search(pattern, str(name), re.IGNORECASE)]
        if not depths:
            return None
        for value in map(str, values if isinstance(values, list) else [values]):
            table[value] = max(depths[0], table.get(value, 0))
    # nnU-Net wants consecutive values, so 2021 labels are often declared with a placeholder 3.
    for candidate in (table, {value: depth for value, depth in table.items() if depth or value == "0"}):
        for scheme in SCHEMES.values():
            if candidate == {str(value): depth % 4 for value, depth in scheme.index_of_value.items()}:
                return scheme
    return None
