"""3D Slicer's segmentations (.seg.nrrd), whose header lists named segments in layers that may overlap."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.labels import from_depth
from omtseg.errors import InputError

_SCHEME = "brats2023"
# The depth that a name stands for. The first match counts, so "non-enhancing tumour core" is not enhancing.
_NAMES = (
    (r"cavity|\brc\b", 0),
    (r"o?edema|\b(ed|snfh|wt)\b|whole tumou?r|flair hyperintens", 1),
    (r"necro|non ?enhanc|\b(ncr|net|netc)\b", 2),
    (r"\benhanc|\bet\b", 3),
    (r"\b(core|tc)\b", 2),
)
_REMEDY = "In Slicer, name the segments oedema, necrosis and enhancing, or WT, TC and ET, and delete any others."


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int

    @property
    def depth(self) -> int | None:
        words = re.sub("[^a-z]+", " ", self.name.lower())
        return next((depth for pattern, depth in _NAMES if re.search(pattern, words)), None)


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


def merge(layers: NDArray[Any], segments: list[Segment], path: str) -> tuple[NDArray[Any], str | None]:
    """One label map (I, J, K) from `layers` (I, J, K, L), and its scheme if the segments' names settle it.

    Slicer numbers segments in the order in which they were made, so names count for more than values.
    """
    if layers.shape[3] == 1:
        segments = [Segment(segment.name, 0, segment.value) for segment in segments]
    if any(segment.layer >= layers.shape[3] for segment in segments):
        raise InputError(f"{path} lists a segment in a layer that it lacks. Save it again in Slicer.")
    drawn = [segment for segment in segments if _voxels(layers, segment).any()]
    if all(segment.depth is None for segment in drawn):
        return _by_value(layers, drawn, path), None
    if unknown := [segment.name for segment in drawn if segment.depth is None]:
        raise InputError(f"{path} has a segment named {unknown[0]!r}, which is no known part of a tumour. {_REMEDY}")
    depth = np.zeros(layers.shape[:3], np.uint8, order="F")
    for segment in drawn:
        np.maximum(depth, segment.depth or 0, out=depth, where=_voxels(layers, segment))
    return from_depth(depth.T, _SCHEME).T, _SCHEME


def _by_value(layers: NDArray[Any], drawn: list[Segment], path: str) -> NDArray[Any]:
    if layers.shape[3] == 1:
        return layers[..., 0]
    if len({segment.value for segment in drawn}) < len(drawn) or np.count_nonzero(layers, axis=3).max() > 1:
        raise InputError(
            f"{path} has segments that overlap or share a label value, and their names do not say which is which. "
            f"{_REMEDY}"
        )
    return layers.max(axis=3)  # type: ignore[no-any-return]


def _voxels(layers: NDArray[Any], segment: Segment) -> NDArray[np.bool_]:
    return layers[..., segment.layer] == segment.value  # type: ignore[no-any-return]
