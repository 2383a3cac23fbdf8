"""3D Slicer's segmentations (.seg.nrrd), whose header lists named segments in layers that may overlap."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.schemes import SCHEMES, glioma_with, is_glioma
from omtseg.config.task import (
    CAVITY,
    CYST,
    ENHANCING,
    NECROSIS,
    OEDEMA,
    Task,
    glioma_tissue_named,
    mentions_glioma_tissue,
    tissue_named,
)
from omtseg.data.labels import to_values
from omtseg.errors import InputError

_OUTER_TO_INNER = (OEDEMA, NECROSIS, CYST, CAVITY, ENHANCING)
_REMEDY = (
    "In Slicer, name the segments oedema, necrosis and enhancing, or WT, TC and ET, and delete any others. "
    "Or name their classes in a file for --labels."
)


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int

    @property
    def glioma_tissue(self) -> str | None:
        return glioma_tissue_named(self.name)


def listed(fields: Mapping[str, str], path: str) -> list[Segment]:
    """The segments in a header. Before Slicer 4.11, each had a layer of its own and the value 1."""
    found = []
    for number in itertools.count():
        prefix = f"Segment{number}_"
        if not any(prefix + key in fields for key in ("ID", "Name", "LabelValue")):
            break
        layer, value = fields.get(prefix + "Layer", str(number)), fields.get(prefix + "LabelValue", "1")
        if not (layer.strip().isdecimal() and value.strip().isdecimal() and 0 < int(value) < 1 << 16):
            raise InputError(f"{path} gives segment {number} no valid layer and label value. Save it again in Slicer.")
        found.append(Segment(fields.get(prefix + "Name", ""), int(layer), int(value)))
    return found


def merge(
    layers: NDArray[Any], segments: list[Segment], path: str, task: Task | None = None
) -> tuple[NDArray[Any], Task | None]:
    """One label map (I, J, K) from `layers` (I, J, K, L), and its scheme if the segments' names settle it.

    Slicer numbers segments in the order in which they were made, so names count for more than values. Where segments
    overlap, the inner tissue of a glioma wins, and in any other task the smaller segment.
    """
    if layers.shape[3] == 1:
        segments = [Segment(segment.name, 0, segment.value) for segment in segments]
    if any(segment.layer >= layers.shape[3] for segment in segments):
        raise InputError(f"{path} lists a segment in a layer that it lacks. Save it again in Slicer.")
    drawn = [segment for segment in segments if _voxels(layers, segment).any()]
    if task and task.any_value:
        return _painted(layers, [(segment, 1) for segment in drawn], task), task
    if task and not (task.name in SCHEMES and is_glioma(task)):
        return _merge_classes(layers, drawn, path, task)
    return _merge_glioma(layers, drawn, path)


def _merge_glioma(layers: NDArray[Any], drawn: list[Segment], path: str) -> tuple[NDArray[Any], Task | None]:
    tissues = {segment: segment.glioma_tissue for segment in drawn if segment.glioma_tissue}
    if not _mention_tissues(drawn):
        if len(drawn) == 1:
            return _painted(layers, [(drawn[0], 1)], SCHEMES["binary"]), SCHEMES["binary"]
        return _by_value(layers, drawn, path, _REMEDY), None
    if unknown := [segment.name for segment in drawn if segment not in tissues]:
        raise InputError(f"{path} has a segment named {unknown[0]!r}, which is no known part of a tumour. {_REMEDY}")
    task = glioma_with(tissues.values())
    drawn = sorted(drawn, key=lambda segment: _OUTER_TO_INNER.index(tissues[segment]))
    return _painted(layers, [(segment, task.index_of_tissue(tissues[segment]) or 0) for segment in drawn], task), task


def _merge_classes(
    layers: NDArray[Any], drawn: list[Segment], path: str, task: Task
) -> tuple[NDArray[Any], Task | None]:
    remedy = f"In Slicer, name the segments {', '.join(task.class_names)}, and delete any others."
    indices = {segment: index for segment in drawn if (index := _class_index(segment, task))}
    if not indices and len(drawn) == len(task.classes) == 1:
        indices = {drawn[0]: 1}
    if not indices and not _mention_tissues(drawn):
        return _by_value(layers, drawn, path, remedy), None
    if unknown := [segment.name for segment in drawn if segment not in indices]:
        raise InputError(f"{path} has a segment named {unknown[0]!r}, which is no class of {task.name}. {remedy}")
    drawn = sorted(drawn, key=lambda segment: -np.count_nonzero(_voxels(layers, segment)))
    return _painted(layers, [(segment, indices[segment]) for segment in drawn], task), task


def _mention_tissues(drawn: list[Segment]) -> bool:
    """If so, the names carry the meaning, and reading the values in their place would be a guess."""
    return any(mentions_glioma_tissue(segment.name) for segment in drawn)


def _class_index(segment: Segment, task: Task) -> int | None:
    by_name = task.index_of_tissue(tissue_named(segment.name))
    if by_name is None and segment.glioma_tissue and is_glioma(task):
        return task.index_of_tissue(segment.glioma_tissue)
    return by_name


def _painted(layers: NDArray[Any], classes: list[tuple[Segment, int]], task: Task) -> NDArray[Any]:
    """The task's values, from each segment and its class index. A later segment covers an earlier one."""
    labels = np.zeros(layers.shape[:3], np.uint8, order="F")
    for segment, index in classes:
        labels[_voxels(layers, segment)] = index
    return to_values(labels.T, task).T


def _by_value(layers: NDArray[Any], drawn: list[Segment], path: str, remedy: str) -> NDArray[Any]:
    if layers.shape[3] == 1:
        return layers[..., 0]
    if len({segment.value for segment in drawn}) < len(drawn) or np.count_nonzero(layers, axis=3).max() > 1:
        raise InputError(
            f"{path} has segments that overlap or share a label value, and their names do not say which is which. "
            f"{remedy}"
        )
    return layers.max(axis=3)


def _voxels(layers: NDArray[Any], segment: Segment) -> NDArray[np.bool_]:
    return layers[..., segment.layer] == segment.value  # type: ignore[no-any-return]
